import math
import pickle

import numpy as np
import pytest
import torch
from omegaconf import OmegaConf
from torch.optim import lr_scheduler

import nbtrain
from nbtrain import NbtrainError, Schedule
from tests.loops import quiet

PIECES = [100, 7, 5, 150, 10, 200]


def sgd(*groups):
    return torch.optim.SGD([{"params": [torch.nn.Parameter(torch.ones(1))], **one} for one in groups], lr=1.0)


@pytest.mark.parametrize(
    "spec",
    [
        PIECES,
        tuple(PIECES),
        np.array(PIECES),
        OmegaConf.create(PIECES),
        {100: 7, 150: 5, 200: 10},
        {"200": 10, "100": "7e0", "150": 5},
        OmegaConf.create({100: 7, 150: 5, 200: 10}),
    ],
)
def test_every_way_to_write_a_piecewise_schedule(spec):
    schedule = Schedule(spec)
    assert [schedule(step) for step in (0, 100, 125, 150, 175, 200, 999)] == [7, 7, 6, 5, 7.5, 10, 10]


def test_a_constant_and_the_two_ramps():
    assert Schedule(0.5)(10**9) == Schedule(0.5, unit="epoch")(3) == 0.5
    assert [Schedule([1, 3, 10])(step) for step in (0, 5, 10, 11)] == [1, 2, 3, 3]
    assert [Schedule([10, 1, 3, 20])(step) for step in (0, 15, 99)] == [1, 2, 3]


@pytest.mark.parametrize(
    ("interpolation", "quarter", "half"),
    [
        ("linear", 25.75, 50.5),
        ("exp", 10**0.5, 10),
        ("cosine", 1 + 49.5 * (1 - 0.5**0.5), 50.5),
        ("step", 1, 1),
    ],
)
def test_interpolations(interpolation, quarter, half):
    schedule = Schedule([1, 100, 100], interpolation=interpolation)
    assert [schedule(step) for step in (0, 25, 50, 100)] == pytest.approx([1, quarter, half, 100])


def test_equal_start_and_end_is_a_jump():
    assert [Schedule([5, 0, 1, 5])(step) for step in (4, 5, 6)] == [0, 1, 1]


def test_a_float_end_counts_epochs_unless_unit_says_otherwise():
    assert Schedule([0, 1, 4.0])(1000, epoch=1) == 0.25
    assert Schedule([0, 1, 4], unit="epoch")(1000, 2) == 0.5
    assert Schedule([0, 1, 1e4], unit="step")(5000) == Schedule({0: 0, 1e4: 1})(5000) == 0.5
    with pytest.raises(NbtrainError, match=r'1e4 is a float.*write 10000 or pass unit="step"'):
        Schedule([0, 1, 1e4])(5)


@pytest.mark.parametrize(
    ("spec", "cause"),
    [
        ([], "length is 0"),
        ([1, 2], "length is 2"),
        ([0, 1, 2, 3, 4], "length is 5"),
        ([10, 1, 2, 5], "out of order"),
        ([0, 1, 2, 10, 3, 9], "out of order"),
        ([0, math.nan, 10], "not finite"),
        (math.nan, "not finite"),
        ({}, "empty"),
        ("fast", "not a number"),
        (None, "not a number"),
        ([0, 1, 2, 0.5, 3, 10], "mix ints"),
    ],
)
def test_a_wrong_spec_shows_the_cause_and_the_accepted_forms(spec, cause):
    with pytest.raises(NbtrainError, match=rf"{cause}.*\[start, value0, value1, end\]"):
        Schedule(spec)


@pytest.mark.parametrize(
    "options", [{"interpolation": "exp"}, {"interpolation": "cubic"}, {"unit": "day"}, {"name": "step"}]
)
def test_a_wrong_option_is_named(options):
    with pytest.raises(NbtrainError, match=next(iter(options.values()))):
        Schedule([0, 1, 10], **options)


def test_apply_honours_lr_scale_and_keeps_a_tensor_rate():
    rate = torch.tensor(1.0)
    optimizer = sgd({}, {"lr_scale": 0.5}, {"lr": rate})
    for _ in range(2):
        assert Schedule([0, 1, 4]).apply(optimizer, 2) == 0.5
    assert [group["lr"] for group in optimizer.param_groups] == [0.5, 0.25, 0.5]
    assert optimizer.param_groups[2]["lr"] is rate


def test_it_displays_as_its_curve_and_pickles():
    schedule = pickle.loads(pickle.dumps(Schedule(PIECES, name="$\\bad{$")))
    steps, values = schedule.plot().axes[0].lines[0].get_data()
    assert list(values) == [schedule(step) for step in steps]
    assert {100, 150, 200} <= set(steps)
    assert schedule._repr_png_().startswith(b"\x89PNG")
    assert repr(Schedule([0, 1, 10], name="kl")) == "<Schedule kl: 0 at 0, 1 at 10; linear, by step>"


@pytest.mark.parametrize(
    "make",
    [
        lambda optimizer: lr_scheduler.OneCycleLR(optimizer, 1.0, total_steps=12),
        lambda optimizer: lr_scheduler.LambdaLR(optimizer, Schedule([0, 1, 5])),
        lambda optimizer: lr_scheduler.SequentialLR(
            optimizer, [lr_scheduler.LinearLR(optimizer), lr_scheduler.CosineAnnealingLR(optimizer, 8)], [3]
        ),
    ],
)
def test_preview_shows_what_the_scheduler_then_does(make):
    optimizer = sgd({}, {"lr": 0.1})
    scheduler = make(optimizer)
    drawn = [list(line.get_ydata()) for line in Schedule.preview(scheduler, 10).axes[0].lines]
    taken = []
    for _ in range(10):
        taken.append([group["lr"] for group in optimizer.param_groups])
        optimizer.step()
        scheduler.step()
    assert drawn == [list(rates) for rates in zip(*taken, strict=True)]


def test_preview_refuses_a_future_that_cannot_be_known():
    with pytest.raises(NbtrainError, match="follows a metric"):
        Schedule.preview(lr_scheduler.ReduceLROnPlateau(sgd({})), 10)
    with pytest.raises(NbtrainError, match="the scheduler ends after"):
        Schedule.preview(lr_scheduler.OneCycleLR(sgd({}), 1.0, total_steps=5), 50)


def plans(run):
    return run._record.ranks[0].state.get("schedules", {})


def test_a_named_schedule_logs_itself_and_gives_each_run_its_plan():
    named, unnamed = Schedule([0, 1, 10_000], name="kl"), Schedule([0, 1, 5])
    for _ in range(2):
        with quiet() as run:
            for step in nbtrain.steps(range(20)):
                named(step), unnamed(step)
        assert run.steps["kl"].tolist() == pytest.approx([step / 10_000 for step in range(20)])
        assert set(run.metrics["name"]) == {"kl"}
        steps, values = plans(run)["kl"]
        assert (steps[0], steps[-1], values[-1]) == (0, 10_000, 1)
        assert 50 < len(steps) < 400


@pytest.mark.parametrize(("first_step", "end"), [(0, 40), (60, 100)])
def test_the_plan_is_in_the_runs_step_numbers(first_step, end):
    schedule = Schedule([0, 1, 100], name="kl")
    with quiet(first_step=first_step) as run:
        for step in nbtrain.steps(range(60, 70)):
            schedule(step)
    steps, values = plans(run)["kl"]
    assert steps[-1] == end
    assert np.interp(first_step, steps, values) == pytest.approx(0.6)


@pytest.mark.parametrize("fetching", [False, True])
def test_wherever_the_loop_asks_the_value_lands_on_its_own_step(fetching):
    places = ("top", "middle", "bottom", "both")
    top, middle, bottom, both = (Schedule([0, 8, 8], name=name) for name in places)
    model = torch.nn.Linear(1, 1)
    optimizer = torch.optim.SGD(model.parameters(), lr=0.1)
    data = torch.ones(5, 1)
    with quiet() as run:
        for step, x in enumerate(torch.utils.data.DataLoader(data) if fetching else data):
            top(step), top(step), both(step)
            (model(x).sum() * middle(step)).backward()
            optimizer.step()
            bottom(step), both(step)
    assert {name: run.steps[name].tolist() for name in places} == {name: [0, 1, 2, 3, 4] for name in places}
    assert {name: steps[-1] for name, (steps, _) in plans(run).items()} == dict.fromkeys(places, 8)


def test_it_causes_no_graph_break():
    schedule = Schedule([0, 1, 4], name="weight")
    weighted = torch.compile(lambda x, step: x * schedule(step), fullgraph=True, backend="eager")
    with quiet():
        assert [weighted(torch.ones(()), step).item() for step in range(6)] == [0, 0.25, 0.5, 0.75, 1, 1]


def test_no_plan_where_the_future_is_unknown():
    by_epoch, by_token = Schedule([0, 1, 5.0], name="a"), Schedule([0, 1, 9000], name="b")
    with quiet() as run:
        for step in nbtrain.steps(range(10)):
            by_epoch(step, step // 5), by_token(step * 64)
    assert set(run.metrics["name"]) == {"a", "b"}
    assert plans(run) == {}
