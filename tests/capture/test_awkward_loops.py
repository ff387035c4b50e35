"""Loops that throw work away, change course or are interrupted still give the right steps and values."""

import contextlib
import copy
import itertools
import linecache
import math
import random
import sys

import cloudpickle
import pytest
import torch
from pytest import approx  # noqa: PT013
from torch import nn
from torch.utils.data import DataLoader

import nbtrain
from tests.loops import Net, Points, loader, mse, norm_of, quiet, train


@pytest.fixture
def parts(ticking):
    model = Net(ticking.wait, forward_ms=10)
    return model, torch.optim.SGD(model.parameters(), lr=0.01)


def test_a_sampler_that_shuffles_to_count_is_not_asked():
    class Buckets:
        def __iter__(self):
            return iter([[index] for index in random.sample(range(4), 4)])

        def __len__(self):
            return sum(1 for _ in self)

    def order():
        random.seed(0)
        return [x.tolist() for _ in range(3) for x, _ in DataLoader(Points(4), batch_sampler=Buckets())]

    with quiet():
        inside = order()
    assert inside == order()


@pytest.mark.parametrize("zeroing", ["optimizer", "model"])
def test_a_loss_whose_gradients_were_thrown_away_does_not_count(parts, zeroing):
    model, optimizer = parts
    losses = []
    with quiet() as run:
        for index, batch in enumerate(loader(4)):
            (model if zeroing == "model" else optimizer).zero_grad()
            loss = mse(model, *batch) * (math.nan if index == 1 else 1)
            loss.backward()
            if index != 1:
                losses.append(loss.item())
                optimizer.step()
    assert run.steps.loss.tolist() == losses


def test_zeroing_another_optimizer_keeps_the_loss(parts):
    model, optimizer = parts
    other = torch.optim.SGD(Net().parameters(), lr=0.1)
    with quiet() as run:
        loss = mse(model, torch.ones(4), 0)
        loss.backward()
        other.zero_grad()
        optimizer.step()
    assert run.steps.loss.tolist() == [loss.item()]


def test_a_backward_that_failed_does_not_count(parts):
    model, optimizer = parts
    with quiet() as run:
        doomed = mse(model, torch.ones(4), 0)
        doomed.register_hook(lambda grad: 1 / 0)
        with pytest.raises(ZeroDivisionError):
            doomed.backward()
        loss = mse(model, torch.ones(4), 1)
        loss.backward()
        optimizer.step()
    assert run.steps.loss.tolist() == [loss.item()]


def test_gradients_from_autograd_grad(parts):
    model, optimizer = parts
    losses, norms = [], []
    with quiet() as run:
        for batch in loader(8):
            loss = mse(model, *batch)
            for parameter, grad in zip(
                model.parameters(), torch.autograd.grad(loss, model.parameters()), strict=True
            ):
                parameter.grad = grad
            losses.append(loss.item())
            norms.append(norm_of(model))
            nn.utils.clip_grad_norm_(model.parameters(), 0.01)
            optimizer.step()
    assert run.steps.loss.tolist() == losses
    assert run.steps.grad_norm.tolist() == approx(norms, rel=1e-5)


def test_the_gradient_passed_to_backward_weighs_the_loss(parts):
    model, optimizer = parts
    with quiet() as run:
        real, fake = model(torch.ones(4)).mean(), model(torch.zeros(4)).mean()
        real.backward(torch.tensor(-1.0))
        fake.backward(torch.tensor(1.0))
        optimizer.step()
    assert run.steps.loss.tolist() == approx([(fake - real).item()])


@pytest.mark.parametrize("sharded", [False, True])
def test_several_scaled_losses(parts, sharded):
    from torch.distributed.fsdp.sharded_grad_scaler import ShardedGradScaler

    model, optimizer = parts
    scaler = (ShardedGradScaler if sharded else torch.amp.GradScaler)(device="cpu")
    with quiet() as run:
        losses = [mse(model, *batch) for batch in list(loader(2))]
        for scaled in [scaler.scale(loss) for loss in losses]:
            scaled.backward()
        optimizer.step()
    assert run.steps.loss.tolist() == approx([sum(losses).item()])


@pytest.mark.parametrize("shape", ["trains in eval mode", "an averaged copy"])
def test_validation_with_no_loader_to_tell(parts, shape):
    model, optimizer = parts
    judged = model.eval() if shape == "trains in eval mode" else copy.deepcopy(model).eval()
    judged.wait, batches = model.wait, list(loader(4))
    with quiet() as run:
        for epoch in range(2):
            train(model, batches, optimizer)
            with torch.no_grad():
                for x, _ in batches:
                    judged(x)
            nbtrain.log(score=epoch)
    assert run.steps.eval_ms.tolist() == approx([0, 0, 0, 40] * 2)
    assert run.metrics.step.tolist() == [3, 7]


def test_full_batch_training_that_validates_at_every_step(parts):
    model, optimizer = parts
    batches = list(loader(1))
    with quiet() as run:
        for epoch in range(5):
            train(model, batches, optimizer)
            with torch.no_grad():
                model(batches[0][0])
            nbtrain.log(score=epoch)
    assert run.steps.score.tolist() == [0, 1, 2, 3, 4]
    assert run.steps.eval_ms.tolist() == approx([10] * 5)


def test_validation_that_differentiates_its_input(parts):
    model, optimizer = parts
    with quiet() as run:
        for _ in range(2):
            train(model, loader(2), optimizer)
            for x, _ in loader(3):
                torch.autograd.grad(model(x.requires_grad_()).sum(), x)
    assert run.steps.eval_ms.tolist() == approx([0, 30, 0, 30])
    assert run.steps.samples.tolist() == [2] * 4


def test_a_torch_func_loop(parts):
    model, _ = parts
    weights = {name: parameter.detach() for name, parameter in model.named_parameters()}

    def loss_of(weights, x):
        loss = torch.func.functional_call(model, weights, (x,)).sum()
        nbtrain.log(inside=loss)
        return loss

    with quiet() as run:
        for x, _ in loader(4):
            torch.func.grad(loss_of)(weights, x)
        with torch.no_grad():
            for x, _ in loader(3):
                torch.vmap(loss_of, (None, 0))(weights, x)
    assert run.steps.eval_ms.tolist() == approx([0, 0, 0, 30])
    assert "torch.func" in run.meta["ranks"][0]["notes"][0]


def test_an_optimizer_that_takes_over_keeps_the_columns(parts):
    model, optimizer = parts
    batches, second = list(loader(3)), torch.optim.Adam(model.parameters())
    with quiet() as run:
        losses = train(model, batches, optimizer)[0] + train(model, batches, second)[0]
    assert run.steps.loss.tolist() == losses
    assert run.steps.lr.tolist() == [0.01] * 3 + [0.001] * 3


def test_a_training_loop_inside_a_module(parts):
    model, optimizer = parts

    class Trainer(nn.Module):
        def __init__(self):
            super().__init__()
            self.model = model

        def forward(self):
            return train(model, loader(5), optimizer)[0]

    with quiet() as run:
        losses = Trainer()()
    assert run.steps.loss.tolist() == losses
    assert run.steps.forward_ms.tolist()[2:] == approx([10] * 3)


def test_samples_of_unstacked_batches_and_of_two_loaders(parts):
    model, optimizer = parts
    unstacked = DataLoader(Points(11), batch_size=8, collate_fn=lambda items: tuple(zip(*items, strict=True)))
    with quiet() as run:
        train(model, ((torch.stack(x), torch.stack(y)) for x, y in unstacked), optimizer)
    assert run.steps.samples.tolist() == [8, 3]
    with quiet() as run:
        pairs = zip(loader(2), DataLoader(Points(28), batch_size=14), strict=False)
        train(model, (first for first, _ in pairs), optimizer)
    assert run.steps.samples.tolist() == [16, 16]


def test_a_lazy_model_is_described_once_it_has_parameters():
    model = nn.LazyLinear(1)
    with quiet() as run:
        train(model, loader(3))
    assert [info["parameters"] for info in run.meta["ranks"][0]["models"]] == [5]


def test_an_earlier_error_does_not_lend_its_phase(parts):
    model, _ = parts
    with pytest.raises(RuntimeError), quiet() as run:  # noqa: PT012
        with contextlib.suppress(RuntimeError):
            model(torch.ones(9))
        raise RuntimeError
    assert run.meta["ranks"][0]["error"]["phase"] == "other"


@pytest.mark.slow
def test_a_caught_interrupt_at_any_line_of_ours_loses_no_later_step(parts):
    model, optimizer = parts
    home = nbtrain.__path__[0]

    def interrupted_at(count):
        lines = itertools.count()

        def trace(frame, event, argument):
            if not frame.f_code.co_filename.startswith(home):
                return None
            # A bare `try:` runs no instruction, so no signal arrives there.
            runs = linecache.getline(frame.f_code.co_filename, frame.f_lineno).strip() != "try:"
            if event == "line" and runs and next(lines) == count:
                raise KeyboardInterrupt
            return trace

        with quiet(memory=False) as run:
            train(model, loader(2), optimizer)
            previous, hit = sys.gettrace(), True
            with contextlib.suppress(KeyboardInterrupt):
                sys.settrace(trace)
                train(model, loader(1), optimizer)
                hit = False
            sys.settrace(previous)
            losses, _ = train(model, loader(4), optimizer)
        assert run.steps.loss.tolist()[-3:] == losses[1:], count
        assert run.steps.forward_ms.tolist()[-3:] == approx([10] * 3), count
        return hit

    assert sum(itertools.takewhile(bool, map(interrupted_at, range(0, 10_000, 13)))) > 50


@pytest.mark.parametrize(("file", "function"), [("updates.py", "close"), ("wrappers.py", "_end_with_error")])
def test_an_interrupt_just_as_an_update_or_an_epoch_ends_loses_no_later_step(parts, file, function):
    model, optimizer = parts

    def interrupt(frame, event, argument):
        if frame.f_code.co_name == function and frame.f_code.co_filename.endswith(file):
            raise KeyboardInterrupt

    with quiet() as run:
        train(model, loader(2), optimizer)
        previous = sys.gettrace()
        sys.settrace(interrupt)
        with pytest.raises(KeyboardInterrupt):
            train(model, loader(1), optimizer)
        sys.settrace(previous)
        losses, _ = train(model, loader(4), optimizer)
    assert run.steps.loss.tolist()[-3:] == losses[1:]


def test_an_optimizer_whose_class_was_pickled_by_value_has_its_steps():
    """As a notebook's own class reaches a rank: with a copy of torch's wrapper around its `step`."""

    class Own(torch.optim.Optimizer):
        def step(self):
            pass

    model = nn.Linear(4, 1)
    model, optimizer = cloudpickle.loads(cloudpickle.dumps((model, Own(model.parameters(), {"lr": 0.5}))))
    with quiet() as run:
        for _ in range(3):
            for _ in range(2):
                model(torch.ones(4)).sum().backward()
            optimizer.step()
    assert run.steps.lr.tolist() == [0.5] * 3


@pytest.mark.parametrize(
    ("at", "where"), [(1, "in step 1, between phases"), (9, "outside the training steps")]
)
def test_an_error_after_the_loop_is_blamed_on_no_step(parts, at, where):
    model, optimizer = parts

    def fit():
        for step, (x, _) in enumerate(loader(3)):
            loss = model(x).sum()
            if step == at:
                break
            loss.backward()
            optimizer.step()
        raise KeyError

    with pytest.raises(KeyError), quiet() as run:
        fit()
    assert f"The run failed {where}." in str(run)
