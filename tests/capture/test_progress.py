"""The total is read from unchanged loops. It may rise, but it is never too high and never falls."""

import functools
import io
import itertools
from types import SimpleNamespace

import pytest
import torch
from torch.utils.data import DataLoader
from tqdm import auto, tqdm, trange

import nbtrain
from nbtrain.errors import ArgumentError
from tests.loops import Net, Points, loader, mse, quiet

BATCH = Points(2)[:]
HIDDEN = {"file": io.StringIO()}


class Training:
    """Notes the total that is on show after each update. Each batch takes 30 ms."""

    def __init__(self, run, clock):
        self.run, self.clock, self.totals, self.epochs = run, clock, [], []
        self.restart()

    def restart(self):
        self.model = Net()
        self.optimizer = torch.optim.SGD(self.model.parameters(), lr=0.01)

    def backward(self, batch=BATCH):
        self.clock.wait(30)
        mse(self.model, *batch).backward()

    def step(self):
        self.optimizer.step()
        self.optimizer.zero_grad()
        self.totals.append(self.run.total_steps)
        self.epochs.append(self.run.meta["ranks"][0].get("total_epochs"))

    def __call__(self, batch=BATCH):
        self.backward(batch)
        self.step()

    def validate(self):
        with torch.no_grad():
            for x, _ in loader(3):
                self.model(x)


def epochs(t):
    batches = loader(5)
    for _epoch in range(6):
        for batch in batches:
            t(batch)
        t.validate()


def helper_and_config(t):
    config, batches = SimpleNamespace(epochs=3, sizes={"n": 2}), loader(4)

    def one_epoch(data):
        for _i, batch in enumerate(tqdm(data, **HIDDEN), 1):
            t(batch)

    t.validate()
    for _epoch in trange(1, config.epochs * config.sizes["n"] + 1, **HIDDEN):
        one_epoch(batches)


def bar_in_a_variable(t):
    for _ in range(3):
        bar = tqdm(loader(4), **HIDDEN)
        for batch in bar:
            t(batch)


def bar_assigned_in_the_header(t):
    batches = loader(4)
    for _ in range(3):
        for _i, batch in enumerate(bar := tqdm(batches, **HIDDEN)):
            t(batch)
            bar.set_description("training")


def automatic_bar(t):
    batches = loader(4)
    for _ in range(7):
        for batch in auto.tqdm(batches, **HIDDEN):
            t(batch)
        t.validate()


def bars_by_other_names(t):
    batches, counted, shown = loader(4), auto.trange, functools.partial(auto.tqdm, **HIDDEN)
    for _ in counted(5, **HIDDEN):
        for _i, batch in enumerate(shown(batches)):
            t(batch)


def loader_in_the_header(t):
    for _ in range(3):
        for batch in DataLoader(Points(9), 2):
            t(batch)


def slices(t):
    x = torch.zeros(50, 1)
    for _ in range(2):
        for _start in range(0, x.shape[0], 8):
            t()


def list_of_batches(t):
    batches = list(loader(6))
    for _ in range(2):
        for x, y in batches:
            t((x, y))


def accumulation(t):
    batches = loader(10)
    for _ in range(3):
        for i, batch in enumerate(batches):
            t.backward(batch)
            if (i + 1) % 4 == 0:
                t.step()


def accumulation_that_flushes(t):
    batches = loader(10)
    for _ in range(3):
        for i, batch in enumerate(batches):
            t.backward(batch)
            if (i + 1) % 4 == 0 or i + 1 == len(batches):
                t.step()


def micro_batches(t):
    for _ in range(7):
        for _ in range(4):
            t.backward()
        t.step()


def folds(t):
    batches = loader(4)
    for _fold in "abc":
        t.restart()
        for _epoch in range(2):
            for batch in batches:
                t(batch)


def phases(t):
    loaders = {"train": loader(4), "val": loader(2)}
    for _ in range(3):
        for phase in ["train", "val"]:
            for batch in loaders[phase]:
                if phase == "train":
                    t(batch)


def while_below_a_limit(t):
    step, limit = 0, 13
    while step < limit:
        t()
        step += 1


def break_at_a_limit(t):
    step, batches = 0, loader(5)
    for _ in range(10**6):
        for batch in batches:
            t(batch)
            step += 1
            if step >= 17:
                return


def first_batches_only(t):
    batches = loader(50)
    for _ in range(3):
        for i, batch in enumerate(batches):
            if i == 4:
                break
            t(batch)


def after_a_buffer_has_filled(t):
    for i in range(40):
        if i >= 10 and i % 3 == 0:
            t()


def bar_updated_by_hand(t):
    with tqdm(total=12 * 2, **HIDDEN) as bar:
        for batch in (batch for _ in range(3) for batch in loader(4)):
            t(batch)
            bar.update(2)


def bar_for_each_epoch(t):
    for _ in range(3):
        with tqdm(total=4, **HIDDEN) as bar:
            for batch in iter(loader(4)):
                t(batch)
                bar.update()


def one_batch_an_epoch(t):
    batches = loader(1)
    for _ in range(9):
        for batch in batches:
            t(batch)


def steps_in_each_epoch(t):
    for _ in range(3):
        for batch in nbtrain.steps(loader(4)):
            t(batch)


def steps_with_the_whole_total(t):
    for _ in range(3):
        for batch in nbtrain.steps(loader(4), total=12):
            t(batch)


def steps_of_a_generator_with_the_whole_total(t):
    for _ in range(3):
        for batch in nbtrain.steps(iter(loader(4)), total=12):
            t(batch)


@pytest.mark.parametrize(
    "loop",
    [
        epochs,
        helper_and_config,
        bar_in_a_variable,
        bar_assigned_in_the_header,
        automatic_bar,
        bars_by_other_names,
        loader_in_the_header,
        slices,
        list_of_batches,
        accumulation,
        accumulation_that_flushes,
        micro_batches,
        folds,
        phases,
        while_below_a_limit,
        break_at_a_limit,
        first_batches_only,
        after_a_buffer_has_filled,
        bar_updated_by_hand,
        bar_for_each_epoch,
        one_batch_an_epoch,
        steps_in_each_epoch,
        steps_with_the_whole_total,
        steps_of_a_generator_with_the_whole_total,
    ],
)
def test_the_total_is_right_from_the_second_step(ticking, loop):
    with quiet(first_step=100) as run:
        loop(t := Training(run, ticking))
    assert set(t.totals[1:]) == {len(run.steps)} == {len(t.totals)} == {run.total_steps}


def carried_over(t):
    batches, count = loader(10), 0
    for _ in range(5):
        for batch in batches:
            t.backward(batch)
            count += 1
            if count % 4 == 0:
                t.step()


def two_loops(t):
    for _ in range(9):
        t()
    for _ in range(20):
        t()


def two_calls(t):
    epochs(t)
    t.restart()
    epochs(t)


def two_loops_in_an_epoch(t):
    first, second = loader(3), loader(4)
    for _ in range(3):
        for batch in first:
            t(batch)
        for batch in second:
            t(batch)


def steps_with_one_epochs_total(t):
    for _ in range(3):
        for batch in nbtrain.steps(iter(loader(4)), total=4):
            t(batch)


@pytest.mark.parametrize(
    "loop", [carried_over, two_loops, two_calls, two_loops_in_an_epoch, steps_with_one_epochs_total]
)
def test_a_total_that_shows_only_later_rises_to_the_truth(ticking, loop):
    with quiet() as run:
        loop(t := Training(run, ticking))
    shown = [total for total in t.totals if total is not None]
    assert shown == sorted(shown)
    assert shown[-1] == len(run.steps) == run.total_steps


def until_converged(t):
    for _ in range(10**6):
        for batch in (batches := loader(4)):
            t(batch)
        if t.totals.count(None) > 2 * len(batches):
            break
        assert len(t.totals) < 100


def until_interrupted(t):
    for i in range(10**12):
        t()
        if i > 5:
            raise KeyboardInterrupt


def endless_epochs(t):
    batches = loader(4)
    for _ in itertools.takewhile(lambda i: i < 3, itertools.count()):
        for batch in nbtrain.steps(batches):
            t(batch)


def some_folds_only(t):
    batches = loader(4)
    for fold in range(5):
        if fold % 4:
            continue
        for batch in batches:
            t(batch)


def episodes(t):
    for _ in range(3):
        for i in range(10_000):
            t()
            done = i > 3
            if done:
                break


def own_length(t):
    class Batches:
        def __len__(self):
            raise AssertionError

        def __iter__(self):
            return iter(loader(5))

    batches = Batches()
    for batch in batches:
        t(batch)


@pytest.mark.parametrize(
    "loop", [until_converged, until_interrupted, endless_epochs, some_folds_only, episodes, own_length]
)
def test_no_total_is_better_than_a_wrong_one(ticking, loop):
    try:
        with quiet() as run:
            loop(t := Training(run, ticking))
    except KeyboardInterrupt:
        pass
    assert set(t.totals) == {None}


def test_a_total_that_proves_too_high_is_withdrawn(ticking):
    with quiet() as run:
        t = Training(run, ticking)
        for count in (10, 3, 3):
            for batch in DataLoader(Points(2 * count), 2):
                t(batch)
    assert t.totals == [None] + [30] * 9 + [None] * 6


@pytest.mark.parametrize(
    ("loop", "expected"), [(epochs, 6), (folds, 2), (phases, 3), (loader_in_the_header, 3), (slices, None)]
)
def test_total_epochs(ticking, loop, expected):
    with quiet() as run:
        loop(t := Training(run, ticking))
    assert t.epochs[-1] == expected
    assert set(t.epochs) <= {None, expected}


def test_loops_around_the_profile_do_not_count(ticking):
    for _ in range(2):
        with quiet() as run:
            epochs(Training(run, ticking))
        assert run.total_steps == 30


def test_an_inference_run_has_a_total():
    model, batches = Net(), loader(7)
    with quiet() as run, torch.no_grad():
        for x, _ in batches:
            model(x)
    assert run.total_steps == 7


def test_a_given_total_stands(ticking):
    with quiet(total=50) as run:
        assert run.total_steps == 50
        epochs(t := Training(run, ticking))
        steps_in_each_epoch(t)
    assert set(t.totals) == {50}
    assert t.epochs[5] == 6


@pytest.mark.parametrize("total", [0, -1, 2.5, "10", True])
def test_total_counts_steps(total):
    with pytest.raises(ArgumentError, match="whole number"):
        quiet(total=total)


def test_a_steady_step_calls_no_listener(ticking):
    from nbtrain.capture import active
    from nbtrain.capture.integrations.total_steps import ProgressProbe

    with quiet() as run:
        t, probe = (
            Training(run, SimpleNamespace(wait=lambda ms: None)),
            active.recorders[0].probes[ProgressProbe],
        )
        for _ in range(5):
            t()
        assert run.total_steps == 5
        assert not any(listener in getattr(owner, name) for owner, name, listener in probe._listeners)


@pytest.mark.parametrize(("code", "total"), [("epoch()", 4), ("for _ in range(3): epoch()", None)])
def test_a_loop_with_no_source_hides_the_total_of_the_loops_inside_it(ticking, code, total):
    def epoch():
        for batch in loader(4):
            training(batch)

    with quiet() as run:
        training = Training(run, ticking)
        exec(compile(code, "<timed exec>", "exec"), {"epoch": epoch})
    assert {*training.totals, None} == {total, None}
