"""Steps that repeat are written in bulk. That gives the same run as the rules do, step by step."""

import contextlib
import math

import pandas as pd
import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from torch import nn

import nbtrain
from nbtrain.capture.steps import repeats
from tests.loops import FakeClock, Net, SlowSGD, loader, mse, quiet
from tests.simulated import simulated_card

SURPRISES = [
    "clip",
    "log",
    "region",
    "skip",
    "twice",
    "nan",
    "raise",
    "validate",
    "rate",
    "zero",
    "module",
    "step",
]
STEPS = 70


def loop(wait, device, habits, surprises):
    """A habit happens in every step, and a surprise in one."""
    torch.manual_seed(0)
    model, critic = Net(wait, forward_ms=0.3, backward_ms=0.5).to(device), Net(wait, 0.1).to(device)
    optimizer = SlowSGD(model.parameters(), wait, 0.2, lr=1e-3)
    second = torch.optim.SGD(critic.parameters(), lr=1e-3)
    for index, (x, y) in enumerate(loader(STEPS, wait, 0.1)):
        x, y, now = x.to(device), y.to(device), {*habits, surprises.get(index)}
        optimizer.zero_grad()
        with nbtrain.region("part") if "region" in now else contextlib.nullcontext():
            loss = nn.MSELoss()(model(x), y) if "module" in now else mse(model, x, y)
        if "skip" in now:
            continue
        (loss + (math.nan if "nan" in now else 0)).backward()
        wait(0.05 + index / 1000)
        if "twice" in now:
            mse(model, x, y).backward()
        if "clip" in now:
            nn.utils.clip_grad_norm_(model.parameters(), 0.01)
        if "zero" in now:
            optimizer.zero_grad()
        optimizer.param_groups[0]["lr"] = torch.tensor(0.002) if "rate" in now else 1e-3 / (index + 1)
        optimizer.wait = (lambda ms: 1 / 0) if "raise" in now else wait
        with contextlib.suppress(ZeroDivisionError):
            optimizer.step()
        if "critic" in now:
            second.zero_grad()
            mse(critic, x, y).backward()
            second.step()
        if "log" in now:
            nbtrain.log(seen=index)
        if "step" in now:
            nbtrain.step()
        if "validate" in now:
            with torch.no_grad():
                for x, _ in loader(2, wait, 0.1):
                    model(x.to(device))


def profiled(device, habits, surprises, *, in_bulk):
    """The run, and how many of its steps were written in bulk."""
    written, write = [], repeats.Repeats._write
    with pytest.MonkeyPatch.context() as patch, contextlib.ExitStack() as stack:
        if device == "cuda":
            wait = stack.enter_context(simulated_card()).kernel
        else:
            patch.setattr("nbtrain.devices.clock.now", clock := FakeClock())
            wait = clock.wait
        patch.setattr(repeats.Repeats, "_write", lambda *args: written.append(write(*args)) or written[-1])
        if not in_bulk:
            patch.setattr(repeats, "SIGHTINGS", math.inf)
        with quiet() as run:
            loop(wait, device, habits, surprises)
    return run, sum(written)


@pytest.mark.parametrize("device", ["cpu", "cuda"])
@pytest.mark.parametrize("habit", [None, "clip", "log", "twice", "module", "critic", "step", "rate"])
def test_most_steps_of_a_regular_loop_need_no_rules(device, habit):
    assert profiled(device, [habit], {}, in_bulk=True)[1] > STEPS / 2


@pytest.mark.slow
@settings(max_examples=30, derandomize=True, deadline=None, database=None)
@given(
    st.sampled_from(["cpu", "cuda"]),
    st.sets(st.sampled_from(["clip", "log", "twice", "module", "critic", "step", "region"]), max_size=3),
    st.dictionaries(st.integers(15, STEPS - 1), st.sampled_from(SURPRISES), min_size=1, max_size=6),
)
def test_they_change_no_figure_whatever_interrupts_them(device, habits, surprises):
    (quick, _), (plain, written) = (
        profiled(device, habits, surprises, in_bulk=each) for each in (True, False)
    )
    assert not written
    varying = ["gc_ms", "peak_bytes", "eval_peak_bytes", "end_bytes"]
    pd.testing.assert_frame_equal(quick.steps.drop(columns=varying), plain.steps.drop(columns=varying))
    assert quick.steps.peak_bytes.notna().equals(plain.steps.peak_bytes.notna())
    if device == "cuda":  # a block or two may wait for the garbage collector
        pd.testing.assert_series_equal(quick.steps.peak_bytes, plain.steps.peak_bytes, atol=1024)
    for table in ("gaps", "metrics", "grad_norms", "breakdown"):
        pd.testing.assert_frame_equal(getattr(quick, table), getattr(plain, table))
