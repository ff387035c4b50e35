"""How often `compare` claims a difference that is not there, finds one of 10%, and holds the true ratio.

Every run is really timed, one after another. A step that the CPU computes follows the machine's own speed,
which on a shared machine drifts by more than 10%: there only repeats in turns can show the slowdown. A step
that mostly waits, as for a GPU, is steady enough for one pair.
"""

from __future__ import annotations

import random
import time
from collections import Counter
from collections.abc import Callable

import torch
from torch import nn

import nbtrain
from benchmarks.harness import Result

PAIRS = 100
SLOWDOWN = 0.10
REPEATS = 30
# Runs of this many steps, each of which has this chance to take this much longer.
STEPS, SLOW_CHANCE, SLOW_S = 60, 0.1, 0.03

Step = Callable[[], None]


def training_step(width: int, wait_s: float = 0.0) -> Step:
    model = nn.Sequential(nn.Linear(width, width), nn.ReLU(), nn.Linear(width, 10))
    optimizer = torch.optim.SGD(model.parameters(), 1e-5)
    x, y = torch.randn(64, width), torch.randint(10, (64,))

    def step() -> None:
        # As on a GPU, the work began with the step, and the host's own part hides behind it.
        done = time.perf_counter() + wait_s
        optimizer.zero_grad()
        nn.functional.cross_entropy(model(x), y).backward()
        optimizer.step()
        if wait_s:
            time.sleep(max(done - time.perf_counter(), 0))

    return step


def slowed(step: Step, share: float) -> Step:
    def slower() -> None:
        began = time.perf_counter()
        step()
        until = began + (time.perf_counter() - began) * (1 + share)
        while time.perf_counter() < until:
            pass

    return slower


def profiled(step: Step, steps: int) -> nbtrain.Run:
    with nbtrain.profile(live=False, report=False) as run:
        for _ in range(steps):
            step()
    return run


def verdicts(step: Step, measure_one: Callable[[Step], object], repeats: int = 1) -> tuple[Counter, Counter]:
    """Of identical pairs, and of pairs whose second is slower.

    Whatever is measured first in a turn can really be slower, so the identical two swap places in each.
    """
    sides = slowed(step, 0.0), slowed(step, 0.0), slowed(step, SLOWDOWN)
    identical, planted = Counter(), Counter()
    for _ in range(PAIRS):
        turns = [[measure_one(side) for side in sides] for _ in range(repeats)]
        for turn in turns[1::2]:
            turn[0], turn[1] = turn[1], turn[0]
        twin, baseline, slower = zip(*turns, strict=True)
        identical[nbtrain.compare(baseline, twin).verdict] += 1
        planted[nbtrain.compare(baseline, slower).verdict] += 1
    return identical, planted


def with_slow_steps(wait_s: float, chance: random.Random) -> nbtrain.Run:
    step = training_step(16, wait_s)

    def sometimes_slow() -> None:
        step()
        if chance.random() < SLOW_CHANCE:
            time.sleep(SLOW_S)

    return profiled(sometimes_slow, STEPS)


def rare_slow_steps() -> list[Result]:
    """The slow steps fall at random, so the true ratio is that of all the runs together, by their clocks."""
    chance = random.Random(0)
    identical, intervals, before_ms, after_ms = Counter(), [], 0.0, 0.0
    for _ in range(PAIRS):
        twin, before, after = (with_slow_steps(wait_s, chance) for wait_s in (0.006, 0.006, 0.003))
        identical[nbtrain.compare(before, twin).verdict] += 1
        intervals.append(nbtrain.compare(before, after).interval)
        before_ms += before.wall_ms
        after_ms += after.wall_ms
    truth = before_ms / after_ms
    held = sum(low <= truth <= high for low, high in intervals)
    name = f"`compare`: intervals that hold the true ratio in {PAIRS} pairs, with rare slow steps"
    return [
        _false_claims("with rare slow steps", identical),
        Result(name, held, 90, "", f"the true ratio is {truth:.2f}×", at_least=True),
    ]


def _listed(counts: Counter) -> str:
    return ", ".join(f"{verdict} {count}" for verdict, count in counts.most_common())


def _false_claims(case: str, counts: Counter) -> Result:
    name = f"`compare`: differences claimed in {PAIRS} identical pairs, {case}"
    return Result(name, counts["faster"] + counts["slower"], 5, "", _listed(counts))


def _found(case: str, counts: Counter) -> Result:
    name = f"`compare`: a 10% slowdown found in {PAIRS} pairs, {case}"
    return Result(name, counts["slower"], 90, "", _listed(counts), at_least=True)


def measure() -> list[Result]:
    waiting = verdicts(training_step(16, wait_s=0.006), lambda step: profiled(step, 30))
    computing = verdicts(training_step(128), lambda step: profiled(step, 100))
    repeated = verdicts(training_step(128), lambda step: nbtrain.bench(step, warmup=0, repeat=7), REPEATS)
    in_turns = f"CPU-bound, {REPEATS} repeats in turns"
    return [
        _false_claims("a step that mostly waits", waiting[0]),
        _found("a step that mostly waits", waiting[1]),
        _false_claims("CPU-bound", computing[0]),
        _false_claims(in_turns, repeated[0]),
        _found(in_turns, repeated[1]),
        *rare_slow_steps(),
    ]
