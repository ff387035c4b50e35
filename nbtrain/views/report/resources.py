"""The report's sections on memory and on the machine's load."""

from __future__ import annotations

from nbtrain.analysis.window import largest, measured, median
from nbtrain.units import format_bytes
from nbtrain.views.report.blocks import Bar, Block, Cell, Column, Facts, Grid, Part, Section
from nbtrain.views.report.subject import Subject
from nbtrain.views.report.wording import format_large, format_share, joined, ratio


def memory(subject: Subject) -> Section | None:
    summary = subject.summary
    if summary.peak_bytes is None or not summary.steps:
        return None
    capacity = subject.state.get("device", {}).get("total_bytes")
    passes = "validation" if summary.breakdown.parts.get("eval") else "inference"
    levels = {
        "At the start": subject.state.get("start_bytes"),
        "Peak of a typical step": summary.step_peak_bytes,
        f"Peak in {passes}": summary.eval_peak_bytes,
        "Peak of the run": summary.peak_bytes,
        "After the last step": summary.end_bytes,
        "Most reserved": summary.reserved_bytes,
    }
    highest = max(size or 0 for size in levels.values())
    rows: list[list[Cell]] = [
        [
            label,
            Bar([Part("", "accent" if label == "Peak of the run" else "muted", ratio(size, highest))]),
            format_bytes(size),
            *([format_share(size, capacity)] if capacity else []),
        ]
        for label, size in levels.items()
        if size is not None
    ]
    columns = [Column("", True), Column("", True), Column("Size")]
    if capacity:
        columns.append(Column(f"Of {format_bytes(capacity)}"))
    retries = "" if summary.alloc_retries is None else f"Allocator retries: {summary.alloc_retries:,}."
    blocks: list[Block] = [Grid(columns, rows, retries)]
    peak = f"peak {format_bytes(summary.peak_bytes)}" + (f" of {format_bytes(capacity)}" if capacity else "")
    return Section("Memory", blocks, joined(subject.which, peak, subject.memory_source), folded=True)


def system(subject: Subject) -> Section | None:
    samples = subject.rank["system"].columns()
    # The first sample's CPU share covers no time at all.
    if len(samples["time_s"]) < 3:
        return None
    facts, hints = [], []
    for label, column, unit in (
        ("GPU use", "gpu_percent", "%"),
        ("Power", "power_w", " W"),
        ("Temperature", "temperature_c", " °C"),
        ("SM clock", "sm_clock_mhz", " MHz"),
        ("CPU use", "cpu_percent", "% of a core"),
        ("Workers' CPU use", "workers_cpu_percent", "% of a core"),
    ):
        usual, most = median(samples[column]), largest(samples[column])
        if usual is not None and most:
            facts.append((label, f"median {usual:,.0f}{unit}, at most {most:,.0f}{unit}"))
            if column in ("gpu_percent", "cpu_percent"):
                hints.append(f"{label} {usual:,.0f}{unit}")
    if len(energy := measured(samples["energy_j"])) > 1:
        facts.append(("GPU energy", f"{format_large((energy[-1] - energy[0]) / 3600)} Wh"))
    for label, column in (
        ("GPU memory in use", "gpu_used_bytes"),
        ("Process RSS", "rss_bytes"),
        ("Workers' RSS", "workers_rss_bytes"),
    ):
        if most := largest(samples[column]):
            facts.append((label, f"at most {format_bytes(most)}"))
    source = "sampled by psutil" + (" and NVML" if largest(samples["gpu_used_bytes"]) else "")
    hint = joined(subject.which, *hints, source)
    return Section("System", [Facts(facts)], hint, folded=True, brief=True) if facts else None
