"""The rules that turn a run into findings, and the order in which they are said."""

from __future__ import annotations

import logging
from collections import defaultdict
from collections.abc import Callable, Iterable, Sequence
from dataclasses import replace
from typing import Any

from nbtrain.analysis.finding import Finding
from nbtrain.analysis.findings import footprint, gpu, gradients, launching, peers, shares, stalls, waiting
from nbtrain.analysis.findings.phrases import name_ranks
from nbtrain.analysis.window import Window
from nbtrain.record.model import Record
from nbtrain.record.state import Meta

# A rule about one process, and a rule about all the ranks of a job.
RankRule = Callable[[Window, Meta], Finding | None]
JobRule = Callable[[Sequence[Window], Meta], Finding | None]

RANK_RULES: tuple[RankRule, ...] = (
    waiting.data_bound,
    waiting.other_heavy,
    stalls.slow_steps,
    stalls.recompiles,
    launching.launch_bound,
    launching.host_sync,
    footprint.memory_leak,
    footprint.memory_pressure,
    footprint.fragmentation,
    gradients.non_finite,
    gradients.grad_spike,
    gradients.no_gradient,
    gpu.throttled,
    gpu.precision,
    shares.not_enough_steps,
)
JOB_RULES: tuple[JobRule, ...] = (
    peers.no_gradient_sync,
    peers.unsharded_data,
    peers.shared_device,
    peers.straggler,
)

_SEVERITIES = ("critical", "warning", "info")
_log = logging.getLogger(__name__)


def find(record: Record, *, recent: int | None = None) -> list[Finding]:
    """A run's findings: the gravest first, and among equals the largest cost first.

    With `recent`, only that many of the last steps are read, at a cost that does not grow with the run.
    """
    ranks = list(record.ranks)
    hosts = [rank.state.get("device", {}).get("host") for rank in ranks]
    windows = [Window(rank, recent, hosts.count(host)) for rank, host in zip(ranks, hosts, strict=True)]
    by_kind: dict[str, list[Finding]] = defaultdict(list)
    for rule in RANK_RULES:
        for window in windows:
            if finding := _apply(rule, window, record.meta):
                by_kind[finding.kind].append(replace(finding, rank=window.rank.rank))
    found = [_merge(same, len(windows)) for same in by_kind.values()]
    if len(windows) > 1:
        found += filter(None, (_apply(rule, windows, record.meta) for rule in JOB_RULES))
    return sorted(found, key=_order)


def _apply(rule: Callable[[Any, Meta], Finding | None], subject: Any, meta: Meta) -> Finding | None:
    try:
        return rule(subject, meta)
    except Exception as error:
        # A run from another version may hold anything; one rule's trouble must not cost the report.
        _log.debug("the rule %s was left out", rule.__name__, exc_info=True)
        message = f"The check for {rule.__name__} could not be made, after {error!r}."
        return Finding(
            "not_checked", "info", message, {"rule": rule.__name__}, "The other findings still hold."
        )


def _order(finding: Finding) -> tuple[int, float]:
    cost = finding.gain or 0.0
    if finding.gain is None and finding.severity != "info":
        # A wrong result, or a run that will die, costs all of its time.
        cost = 1.0
    elif finding.kind == "straggler":
        # The late rank's own finding has the same cost, and reads better after this one.
        cost = min(2 * cost, 0.99)
    return _SEVERITIES.index(finding.severity), -cost


def _merge(same: Iterable[Finding], ranks: int) -> Finding:
    """Say once what several ranks found, in the words of the worst."""
    worst, *others = sorted(same, key=_order)
    if ranks == 1:
        return worst
    if not others:
        return replace(worst, message=f"Rank {worst.rank}: {worst.message}")
    seen = sorted(finding.rank or 0 for finding in (worst, *others))
    where = f"All {ranks} ranks" if len(seen) == ranks else name_ranks(seen).capitalize()
    return replace(
        worst,
        message=f"{where} (figures from rank {worst.rank}): {worst.message}",
        evidence={**worst.evidence, "ranks": seen, "worst_rank": worst.rank},
        rank=None,
    )
