"""Steps and phases are found in every shape of loop. The clock is fake, so times are exact."""

import numpy as np
import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from pytest import approx  # noqa: PT013
from torch import nn

import nbtrain
from tests.loops import FakeClock, Net, SlowSGD, loader, mse, norm_of, quiet, train


@pytest.fixture
def parts(ticking):
    model = Net(ticking.wait, forward_ms=20, backward_ms=30)
    return ticking.wait, model, SlowSGD(model.parameters(), ticking.wait, 5)


def column(run, name):
    return approx(run.steps[name].tolist(), abs=1e-5, rel=1e-5, nan_ok=True)


def adds_up(run):
    steps, state = run.steps, run.meta["ranks"][0]
    assert steps[run.phases].sum(axis=1).tolist() == approx(steps.step_ms.tolist())
    assert steps.step.tolist() == list(range(len(steps)))
    assert np.diff(steps.start_s * 1e3).tolist() == approx(steps.step_ms.tolist()[:-1], abs=1e-5)
    assert state["before_ms"] + steps.step_ms.sum() + state["after_ms"] == approx(run.wall_ms)


def test_plain_loop(parts):
    wait, model, optimizer = parts
    with quiet() as run:
        wait(100)
        losses, norms = train(model, loader(4, wait, 10), optimizer)
        wait(200)
    expected = {"data": 10, "forward": 20, "backward": 30, "optimizer": 5, "other": 0, "eval": 0, "step": 65}
    for name, ms in expected.items():
        assert column(run, f"{name}_ms") == [ms] * 4, name
    assert column(run, "loss") == losses
    assert column(run, "grad_norm") == norms
    assert column(run, "lr") == [0.05] * 4
    assert column(run, "samples") == [2] * 4
    assert run.steps.comm_ms.isna().all()
    state = run.meta["ranks"][0]
    assert (state["before_ms"], state["after_ms"]) == approx((100, 200))
    adds_up(run)


def test_accumulation_is_one_step(parts):
    wait, model, optimizer = parts
    losses, norms = [], []
    with quiet() as run:
        for index, (x, y) in enumerate(loader(9, wait, 10)):
            loss = mse(model, x, y) / 3
            loss.backward()
            losses.append(loss.item())
            nbtrain.log(index=index)
            if index % 3 == 2:
                norms.append(norm_of(model))
                optimizer.step()
                optimizer.zero_grad()
    assert column(run, "step_ms") == [185] * 3
    assert column(run, "loss") == np.reshape(losses, (3, 3)).sum(1).tolist()
    assert column(run, "grad_norm") == norms
    assert column(run, "index") == [1, 4, 7]
    assert column(run, "samples") == [6] * 3
    adds_up(run)


@pytest.mark.parametrize("fetching", [True, False])
def test_a_gans_two_optimizers_are_one_step(fetching):
    generator, critic = Net(outputs=4), Net()
    optimizers = [
        torch.optim.SGD(critic.parameters(), lr=0.1),
        torch.optim.Adam(generator.parameters(), lr=0.01),
    ]
    seen = {name: [] for name in ("loss", "loss/1", "grad_norm", "grad_norm/1")}
    batches = loader(5) if fetching else list(loader(5))
    with quiet() as run:
        for x, _ in batches:
            with torch.no_grad():
                fake = generator(x)
            optimizers[0].zero_grad()
            real_loss, fake_loss = -critic(x).mean(), None
            real_loss.backward()
            fake_loss = critic(fake).mean()
            fake_loss.backward()
            seen["loss"].append(real_loss.item() + fake_loss.item())
            seen["grad_norm"].append(norm_of(critic))
            optimizers[0].step()
            optimizers[1].zero_grad()
            loss = -critic(generator(x)).mean()
            loss.backward()
            seen["loss/1"].append(loss.item())
            seen["grad_norm/1"].append(norm_of(generator))
            optimizers[1].step()
    for name, values in seen.items():
        assert column(run, name) == values, name
    assert column(run, "lr/1") == [0.01] * 5
    assert column(run, "eval_ms") == [0] * 5
    adds_up(run)


def test_lbfgs_is_one_step_however_often_its_closure_runs(parts):
    _, model, _ = parts
    optimizer = torch.optim.LBFGS(model.parameters(), lr=0.1, max_iter=4)
    x, y = next(iter(loader(1)))
    evaluations = []

    def closure():
        optimizer.zero_grad()
        loss = mse(model, x, y)
        loss.backward()
        evaluations[-1].append((loss.item(), norm_of(model)))
        return loss

    with quiet() as run:
        for _ in range(3):
            evaluations.append([])
            optimizer.step(closure)
    assert min(map(len, evaluations)) > 1
    assert column(run, "forward_ms") == [20 * len(step) for step in evaluations]
    assert column(run, "backward_ms") == [30 * len(step) for step in evaluations]
    assert column(run, "loss") == [step[0][0] for step in evaluations]
    assert column(run, "grad_norm") == [step[0][1] for step in evaluations]
    adds_up(run)


def test_with_no_optimizer_each_backward_is_a_step(parts):
    _, model, _ = parts
    losses, norms, batches = [], [], list(loader(4))
    with quiet() as run:
        for x, y in batches:
            model.zero_grad()
            loss = mse(model, x, y)
            loss.backward()
            losses.append(loss.item())
            norms.append(norm_of(model))
    assert column(run, "step_ms") == [50] * 4
    assert column(run, "loss") == losses
    assert column(run, "grad_norm") == norms
    assert run.steps.lr.isna().all()


@pytest.mark.parametrize("stepping", [True, False])
def test_a_loop_with_no_modules(stepping):
    weight = torch.ones(3, requires_grad=True)
    optimizer = torch.optim.SGD([weight], lr=1.0)
    with quiet() as run:
        for _ in range(3):
            weight.sum().backward()
            if stepping:
                optimizer.step()
                optimizer.zero_grad()
    assert column(run, "loss") == ([3, 0, -3] if stepping else [3, 3, 3])


def test_other_is_booked_to_the_lines_around_it(parts):
    wait, model, optimizer = parts
    x, y = next(iter(loader(1)))
    with quiet() as run:
        for _ in range(4):
            wait(40)  # a hand-written get_batch()
            prediction = model(x)
            (prediction - y).square().mean().backward()
            optimizer.step()
    assert column(run, "other_ms") == [40, 40, 40, 0]
    top = run.gaps.iloc[0]
    assert (top.from_code, top.to_code) == ("optimizer.step()", "prediction = model(x)")
    assert (top.from_label, top.to_line - top.from_line) == ("test_steps.py", -2)
    assert (top.calls, top.total_ms) == approx((3, 120))
    assert run.gaps.total_ms.sum() == approx(run.steps.other_ms.sum())
    adds_up(run)


@pytest.mark.parametrize("no_grad", [True, False])
@pytest.mark.parametrize("eval_mode", [True, False])
def test_validation_between_epochs_starts_no_step(parts, no_grad, eval_mode):
    wait, model, optimizer = parts

    def validate():
        model.train(not eval_mode)
        with torch.set_grad_enabled(not no_grad):
            for x, y in loader(2, wait, 7):
                mse(model, x, y)
                wait(1)
        model.train()

    with quiet() as run:
        validate()
        for epoch in range(2):
            train(model, loader(3, wait, 10), optimizer)
            validate()
            nbtrain.log(score=epoch)
            wait(9)
    assert column(run, "eval_ms") == [0, 0, 56, 0, 0, 56]
    assert column(run, "forward_ms") == [20] * 6
    assert column(run, "data_ms") == [10] * 6
    assert column(run, "other_ms") == [0, 0, 9, 0, 0, 0]
    assert column(run, "score") == [np.nan, np.nan, 0, np.nan, np.nan, 1]
    assert run.meta["ranks"][0]["before_ms"] == approx(56)
    assert [info["training"] for info in run.meta["ranks"][0]["loaders"]] == [False, True]
    adds_up(run)


def test_validation_without_a_loader(parts):
    _, model, optimizer = parts
    batches = list(loader(3))
    with quiet() as run:
        for _ in range(2):
            model.eval()
            with torch.no_grad():
                for x, _ in batches[:2]:
                    model(x)
            model.train()
            train(model, batches, optimizer)
    assert column(run, "eval_ms") == [0, 0, 40, 0, 0, 0]
    assert column(run, "forward_ms") == [20] * 6


def test_acting_before_learning_is_part_of_the_step(parts):
    _, model, optimizer = parts
    batches = list(loader(5))
    with quiet() as run:
        for batch in batches:
            with torch.no_grad():
                model(batch[0])
            train(model, [batch], optimizer)
    assert run.steps.forward_ms.tolist()[2:] == approx([40] * 3)


@pytest.mark.parametrize("fetching", [True, False])
def test_a_frozen_teacher_is_forward(parts, fetching):
    wait, model, optimizer = parts
    teacher = Net(wait, forward_ms=50).eval().requires_grad_(False)
    batches = loader(3) if fetching else list(loader(3))
    with quiet() as run:
        for x, _ in batches:
            with torch.no_grad():
                target = teacher(x)
            train(model, [(x, target)], optimizer)
    assert column(run, "forward_ms") == [70] * 3
    assert column(run, "eval_ms") == [0] * 3


def one_ahead(batches):
    iterator = iter(batches)
    current = next(iterator)
    for following in iterator:
        yield current
        current = following
    yield current


def test_a_prefetching_loader(parts):
    wait, model, optimizer = parts
    with quiet() as run:
        losses = [
            loss for _ in range(2) for loss in train(model, one_ahead(loader(4, wait, 10)), optimizer)[0]
        ]
    assert column(run, "loss") == losses
    assert column(run, "forward_ms") == [20] * 8
    assert column(run, "samples") == [2] * 8
    assert run.steps.data_ms.sum() == approx(80)
    adds_up(run)


@pytest.mark.parametrize("fetching", [True, False])
def test_samples_add_up_over_accumulation_from_the_first_step_on(fetching):
    model = Net()
    optimizer = torch.optim.SGD(model.parameters(), lr=0.01)
    batches = one_ahead(loader(6)) if fetching else list(loader(6))
    with quiet() as run:
        for index, batch in enumerate(batches):
            mse(model, *batch).backward()
            if index % 3 == 2:
                optimizer.step()
    assert column(run, "samples") == [6, 6]


def test_fetching_between_forward_and_backward(parts):
    wait, model, optimizer = parts
    batches = iter(loader(5, wait, 10))
    batch = next(batches)
    with quiet() as run:
        while batch is not None:
            loss = mse(model, *batch)
            batch = next(batches, None)
            loss.backward()
            optimizer.step()
    assert column(run, "step_ms") == [65, 65, 65, 65, 55]
    assert column(run, "eval_ms") == [0] * 5


def test_two_loaders_feeding_one_loss(parts):
    wait, model, optimizer = parts
    with quiet() as run:
        second = iter(loader(3, wait, 4))
        for batch in loader(3, wait, 10):
            (mse(model, *batch) + mse(model, *next(second))).backward()
            optimizer.step()
    assert column(run, "data_ms") == [14] * 3
    assert column(run, "forward_ms") == [40] * 3


def test_a_recurrent_cell_called_many_times_is_one_step(ticking):
    cell = Net(ticking.wait, forward_ms=1, outputs=4)
    optimizer = torch.optim.SGD(cell.parameters(), lr=0.01)
    with quiet() as run:
        for _ in range(3):
            state = torch.ones(1, 4)
            for _ in range(600):
                state = cell(state)
            state.sum().backward()
            optimizer.step()
    assert column(run, "forward_ms") == [600] * 3


def test_a_metric_module_after_the_update_starts_nothing(parts):
    _, model, optimizer = parts
    metric, batches = nn.L1Loss(), list(loader(3))
    with quiet() as run:
        for index, (x, y) in enumerate(batches):
            train(model, [(x, y)], optimizer)
            metric(y, y)
            nbtrain.log(index=index)
    assert column(run, "index") == [0, 1, 2]


def test_data_parallel(parts):
    _, model, optimizer = parts
    with quiet() as run:
        losses, _ = train(nn.DataParallel(model), loader(3), optimizer)
    assert column(run, "loss") == losses
    assert run.meta["ranks"][0]["models"][0]["wrapper"] == "DataParallel"
    assert set(run.grad_norms.layer) == {name for name, _ in model.named_parameters()}


@pytest.mark.parametrize("source", ["loader", "prefetching", "list"])
@pytest.mark.parametrize("no_grad", [True, False])
def test_inference_only(parts, source, no_grad):
    wait, model, _ = parts
    batches = loader(4, wait, 10)
    batches = {"loader": batches, "prefetching": one_ahead(batches), "list": list(batches)}[source]
    with quiet() as run, torch.set_grad_enabled(not no_grad):
        for x, _ in batches:
            model(x)
    assert column(run, "forward_ms") == [20] * 4
    assert run.steps.data_ms.sum() == approx(0 if source == "list" else 40)
    assert column(run, "eval_ms") == [0] * 4
    assert run.steps.loss.isna().all()
    adds_up(run)


def test_only_fetching(ticking):
    with quiet() as run:
        for _ in loader(4, ticking.wait, 10):
            pass
    assert column(run, "data_ms") == [10] * 4


def test_step_overrides_the_automatic_boundaries(parts):
    wait, model, optimizer = parts
    with quiet() as run:
        losses = []
        for index in range(3):
            losses.append(np.mean(train(model, loader(2, wait, 10), optimizer)[0]))
            nbtrain.log(index=index)
            wait(3)
            nbtrain.step()
        nbtrain.log(final=1)
        wait(50)
    assert column(run, "step_ms") == [133] * 3
    assert column(run, "loss") == losses
    assert column(run, "index") == [0, 1, 2]
    assert column(run, "final") == [np.nan, np.nan, 1]
    adds_up(run)


def test_step_with_no_torch_at_all(ticking):
    with quiet(first_step=10) as run:
        for _ in range(3):
            ticking.wait(8)
            nbtrain.step()
    assert run.steps.step.tolist() == [10, 11, 12]
    assert column(run, "other_ms") == [8] * 3


@pytest.mark.parametrize("ending", ["exhausted", "break"])
def test_steps_times_fetches_and_gives_the_total(parts, ending):
    wait, model, optimizer = parts
    batches = list(loader(3))

    def slowly():
        for batch in batches:
            wait(11)
            yield batch

    with quiet() as run:
        train(model, batches, optimizer)  # a warm-up loop, which the explicit steps leave out
        for index, batch in enumerate(nbtrain.steps(slowly(), total=3)):
            train(model, [batch], optimizer)
            wait(2)
            if ending == "break" and index == 2:
                break
        wait(70)
    assert column(run, "data_ms") == [11] * 3
    assert column(run, "step_ms") == [68] * 3
    assert run.meta["ranks"][0]["total_steps"] == 3
    adds_up(run)


def test_validation_between_explicit_epochs(parts):
    wait, model, optimizer = parts
    with quiet() as run:
        for _ in range(2):
            train(model, nbtrain.steps(loader(2, wait, 10)), optimizer)
            with torch.no_grad():
                for x, _ in loader(3, wait, 1):
                    model(x)
    assert column(run, "eval_ms") == [0, 63, 0, 63]
    assert column(run, "data_ms") == [10] * 4
    adds_up(run)


def test_steps_outside_a_profile_is_the_plain_iterable():
    assert list(nbtrain.steps(range(3))) == [0, 1, 2]
    assert len(nbtrain.steps([1, 2])) == 2
    with pytest.raises(nbtrain.NbtrainError, match="total=-1"):
        nbtrain.steps([], total=-1)


def test_training_goes_on_after_an_optimizer_raised(parts):
    _, model, optimizer = parts
    batches = list(loader(4))
    with quiet() as run:
        for index, batch in enumerate(batches):
            optimizer.wait = (lambda ms: 1 / 0) if index == 1 else model.wait
            try:
                train(model, [batch], optimizer)
            except ZeroDivisionError:
                continue
    assert column(run, "forward_ms") == [20] * 4
    assert column(run, "optimizer_ms") == [5, 0, 5, 5]


@settings(max_examples=150, derandomize=True, deadline=None, database=None)
@given(st.lists(st.sampled_from("FFXffebbuuvzlsS"), max_size=30))
def test_any_order_of_events_adds_up_and_loses_no_log(events):
    clock = FakeClock()
    model, other = Net(clock.wait, forward_ms=3), Net()
    optimizers = {
        "u": torch.optim.SGD(model.parameters(), 0.1),
        "v": torch.optim.SGD(other.parameters(), 0.1),
    }
    batches, empty, x = iter(loader(40, clock.wait, 2)), iter(loader(0)), torch.ones(1, 4)
    items, weight = iter(nbtrain.steps(range(99))), torch.ones((), requires_grad=True)
    actions = {
        "F": lambda: next(batches),
        "X": lambda: next(empty, None),
        "f": lambda: model(x),
        "e": torch.no_grad()(lambda: model(x)),
        "b": lambda: (weight * 2).backward(),
        "z": optimizers["u"].zero_grad,
        "l": lambda: nbtrain.log(seen=1),
        "s": nbtrain.step,
        "S": lambda: next(items),
    }
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr("nbtrain.devices.clock.now", clock)
        with quiet(memory=False) as run:
            for event in events:
                (actions.get(event) or optimizers[event].step)()
                clock.wait(1)
    assert (run.metrics.name == "seen").sum() == events.count("l")
    if len(run.steps):
        adds_up(run)
        assert run.metrics.step.isin(run.steps.step).all()
    if "S" not in events and "s" in events:
        assert len(run.steps) == events.count("s")
    if "s" not in events and "S" in events:
        assert len(run.steps) == events.count("S")
    if not {"s", "S", "v"} & set(events) and "u" in events:
        assert len(run.steps) == events.count("u")


def test_with_no_loader_the_samples_are_those_of_the_pass_that_trains():
    model = nn.Linear(4, 1)
    optimizer = torch.optim.SGD(model.parameters(), 0.1)
    with quiet() as run:
        for _ in range(4):
            model(torch.ones(3, 4)).sum().backward()
            optimizer.step()
            with torch.no_grad():
                model(torch.ones(50, 4))
    assert column(run, "samples") == [3] * 4


def test_a_held_out_batch_that_builds_a_graph_is_not_counted_as_samples():
    model = nn.Linear(4, 1)
    optimizer = torch.optim.SGD(model.parameters(), 0.1)
    with quiet() as run:
        for size in (3, 3, 3, 2):
            model(torch.ones(size, 4)).sum().backward()
            optimizer.step()
            model(torch.ones(50, 4))
    assert column(run, "samples") == [3, 3, 3, 2]
