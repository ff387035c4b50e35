"""The dashboard's header: a run's progress, its notes and its findings so far."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass

from nbtrain.analysis.finding import Finding
from nbtrain.analysis.findings.phrases import split_advice
from nbtrain.record.model import Record
from nbtrain.units import MISSING, format_count
from nbtrain.views.charts.baseline import speed_against_baseline
from nbtrain.views.charts.progress import Progress
from nbtrain.views.charts.thumbnails import Thumbnail

MAX_FINDINGS = 3
MAX_NOTES = 3


@dataclass
class Banner:
    """A note or a finding, shown above the charts."""

    kind: str
    severity: str
    message: str
    advice: str | None = None
    location: str | None = None
    edit: str | None = None


@dataclass
class Heartbeat:
    """What the page needs to keep the clock itself, and to notice that updates have stopped."""

    sent: float  # Unix time
    idle_ms: float  # how long the run had shown no change by then
    timeout_ms: float  # a longer wait than this is unusual for the run
    elapsed_ms: float | None


@dataclass
class Status:
    """Everything is already text, so that the browser and the report word it alike."""

    name: str
    status: str
    detail: str
    figures: list[tuple[str, str, str]]  # a label, a value, and what follows it in small type
    done: float | None  # from 0 to 1
    banners: list[Banner]
    activity: str | None = None
    heartbeat: Heartbeat | None = None
    started: float | None = None  # Unix time
    images: Sequence[Thumbnail] = ()


def status_of(record: Record, progress: Progress, findings: Sequence[Finding] = ()) -> Status:
    figures = [("step", f"{progress.steps:,}", f" / {progress.total:,}" if progress.total else "")]
    if progress.epoch:
        epochs = f" / {progress.total_epochs:,}" if progress.total_epochs else ""
        figures.append(("epoch", f"{progress.epoch:,}", epochs))
    texts = {
        "rate": progress.rate_text(),
        "elapsed": _clock(progress.elapsed_ms),
        "left": _clock(progress.left_ms),
    }
    outdated = {"rate": progress.pause, "left": progress.long_pause}
    for label, text in texts.items():
        if text and outdated.get(label):
            figures.append((label, MISSING, ""))
        elif text:
            value, space, unit = text.partition(" ")
            figures.append((label, value, space + unit))
    if speed := speed_against_baseline(record):
        figures.append(("speed", speed.text, f" vs {speed.name[:24]}"))
    banners = [Banner("note", "note", note) for note in notes_of(record)[:MAX_NOTES]]
    banners += [
        Banner(f.kind, f.severity, f.message, split_advice(f.advice)[0] or None, f.location, f.edit)
        for f in findings[:MAX_FINDINGS]
    ]
    return Status(
        name=str(record.meta.get("name") or "nbtrain"),
        status=record.status,
        detail=" · ".join(_details(record, progress)),
        figures=figures,
        done=progress.steps / progress.total if progress.total else None,
        banners=banners,
        activity=progress.activity,
        started=record.meta.get("created"),
    )


def notes_of(record: Record) -> list[str]:
    """The job's notes, then its ranks', each once."""
    notes = [note for rank in record.ranks for note in rank.state.get("notes", ())]
    return list(dict.fromkeys([*record.meta.get("notes", ()), *notes]))


def _details(record: Record, progress: Progress) -> list[str]:
    running = record.status == "running"
    state = "waiting for the first step" if running and not progress.steps else record.status
    details = [progress.pause or state]
    world_size = record.meta.get("world_size", 1)
    if world_size > 1:
        joined = f"{len(record.ranks)} of " if len(record.ranks) < world_size else ""
        details.append(joined + format_count(world_size, "rank"))
    if record.ranks and (device := record.ranks[0].state.get("device")):
        details.append("CPU" if device.get("id") == "cpu" else device.get("name", device.get("id", "")))
    return details


def _clock(ms: float | None) -> str | None:
    if ms is None:
        return None
    minutes, seconds = divmod(round(ms / 1e3), 60)
    return (
        f"{minutes // 60}:{minutes % 60:02d}:{seconds:02d}" if minutes >= 60 else f"{minutes}:{seconds:02d}"
    )
