"""The step detector on random loops. The clock is fake, so every figure is exact."""

import io
from dataclasses import dataclass

import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from pytest import approx  # noqa: PT013

from nbtrain.capture.log import Kind
from nbtrain.capture.steps.segmenter import Segmenter
from tests.loops import FakeClock, Net, SlowSGD, loader, mse, quiet

DATA_MS, FORWARD_MS, BACKWARD_MS, UPDATE_MS, SAVE_MS, PAUSE_MS = 2, 3, 5, 7, 11, 13


@dataclass
class Loop:
    epochs: int
    batches: int
    accumulate: int
    optimizers: int
    fetching: bool
    validate_first: bool
    validation_batches: int
    saves: bool
    stop_after: int | None  # batches
    stops_by: str


loops = st.builds(
    Loop,
    epochs=st.integers(1, 3),
    batches=st.integers(1, 7),
    accumulate=st.integers(1, 3),
    optimizers=st.integers(1, 2),
    fetching=st.booleans(),
    validate_first=st.booleans(),
    validation_batches=st.integers(0, 3),
    saves=st.booleans(),
    stop_after=st.none() | st.integers(1, 12),
    stops_by=st.sampled_from(["return", "error", "interrupt in forward"]),
)


class SlowFile(io.BytesIO):
    def __init__(self, wait):
        super().__init__()
        self.wait = wait

    def write(self, data):
        if not self.tell():
            self.wait(SAVE_MS)
        return super().write(data)


class Program:
    """Runs a loop, and keeps its own count of what it did."""

    def __init__(self, loop, wait):
        self.loop, self.wait = loop, wait
        self.model = Net(wait, FORWARD_MS, BACKWARD_MS)
        parts = [self.model] if loop.optimizers == 1 else [self.model.hidden, self.model.out]
        self.optimizers = [SlowSGD(part.parameters(), wait, UPDATE_MS, lr=1e-3) for part in parts]
        sources = loader(loop.batches, wait, DATA_MS), loader(loop.validation_batches, wait, DATA_MS)
        self.training, self.held_out = sources if loop.fetching else map(list, sources)
        self.updates = self.trained = self.validation_ms = self.saving_ms = 0
        self.losses = []

    def validate(self):
        self.model.eval()
        with torch.no_grad():
            for x, _ in self.held_out:
                self.model(x)
                self.validation_ms += FORWARD_MS + DATA_MS * self.loop.fetching
        self.model.train()

    def run(self):
        loop, total = self.loop, 0.0
        if loop.validate_first:
            self.validate()
        for _ in range(loop.epochs):
            for x, y in self.training:
                if self.trained == loop.stop_after:
                    return self.stop(x)
                loss = mse(self.model, x, y)
                loss.backward()
                self.trained, total = self.trained + 1, total + loss.item()
                if self.trained % loop.accumulate == 0:
                    for optimizer in self.optimizers:
                        optimizer.step()
                    self.model.zero_grad()
                    self.updates += 1
                    self.losses.append(total)
                    total = 0.0
            self.validate()
            self.wait(PAUSE_MS)
            if loop.saves:
                torch.save({}, SlowFile(self.wait))
                self.saving_ms += SAVE_MS
        return None

    def stop(self, x):
        if self.loop.stops_by == "error":
            raise ValueError
        if self.loop.stops_by == "interrupt in forward":
            self.model.wait = lambda ms: (self.wait(ms), (_ for _ in ()).throw(KeyboardInterrupt))
            self.model(x)


@pytest.mark.slow
@settings(max_examples=200, derandomize=True, deadline=None, database=None)
@given(loops)
def test_random_loops_have_their_steps_and_the_parts_sum_to_the_whole(loop):
    clock = FakeClock()
    program = Program(loop, clock.wait)
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr("nbtrain.devices.clock.now", clock)
        try:
            with quiet(memory=False) as run:
                program.run()
        except (ValueError, KeyboardInterrupt):
            pass
    steps, state = run.steps, run.meta["ranks"][0]
    assert len(steps) == (program.updates or program.trained)
    assert steps[run.phases].sum(axis=1).tolist() == approx(steps.step_ms.tolist())
    assert state["before_ms"] + steps.step_ms.sum() + state["after_ms"] == approx(run.wall_ms)
    parts = run.breakdown.groupby("part").total_ms.sum()
    assert parts.sum() == approx(run.wall_ms)
    assert parts.get("checkpoint", 0) == approx(program.saving_ms)
    assert parts.get("eval", 0) == approx(program.validation_ms, abs=1e-6)
    if program.updates:
        assert steps.loss.tolist() == approx(program.losses)
        assert steps.backward_ms.tolist() == approx([BACKWARD_MS * loop.accumulate] * len(steps))
        assert steps.optimizer_ms.tolist() == approx([UPDATE_MS * loop.optimizers] * len(steps))
        assert steps.samples.tolist() == [2 * loop.accumulate] * len(steps)


def test_each_kind_of_event_has_a_number_and_a_handler_of_its_own():
    kinds = [
        number for name, number in vars(Kind).items() if name.isupper() and name not in ("SWITCH", "LATER")
    ]
    assert sorted(kinds) == sorted(Segmenter._HANDLERS)
