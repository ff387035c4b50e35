"""What a check is, and what all checks use."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any, Literal

from nbtrain.analysis.finding import Finding
from nbtrain.selftest.workloads import Workloads
from nbtrain.session.profiling import profile
from nbtrain.session.run import Run

# It gives whether it passed, and what it saw.
Check = Callable[[Workloads], tuple[bool, str]]


class NotApplicable(Exception):
    """The check means nothing on this device."""


@dataclass(frozen=True)
class Result:
    outcome: Literal["pass", "FAIL", "not applicable"]
    detail: str
    seconds: float = 0.0
    log: str = ""  # the end of what a failed check printed


def quietly(work: Workloads, **options: Any) -> profile:
    return profile(device=work.where, live=False, report=False, **options)


def column(run: Run, name: str, table: str = "steps") -> list[Any]:
    """Read without pandas, which a cluster node may lack."""
    values: list[Any] = run._record.ranks[0][table].columns([name])[name].tolist()
    return values


def finding(run: Run, kind: str) -> Finding | None:
    return next((each for each in run.findings if each.kind == kind), None)


def needs_cuda(work: Workloads, what: str) -> None:
    if work.where.type != "cuda":
        raise NotApplicable(f"only CUDA has {what}")


def needs_true_peaks(work: Workloads) -> None:
    watch = work.device.watch_memory()
    watch.close()
    if "sampled" in watch.source:
        raise NotApplicable(f"this device keeps no peak ({watch.source})")
