"""The report's section for `--data`: where a DataLoader's time goes, and its slowest samples."""

from __future__ import annotations

import math

from nbtrain.analysis.findings.phrases import name_line
from nbtrain.analysis.loading import Loading, loadings
from nbtrain.analysis.window import largest
from nbtrain.units import format_bytes, format_count, format_ms
from nbtrain.views.report.blocks import Bar, Block, Cell, Code, Column, Facts, Grid, Part, Prose, Section
from nbtrain.views.report.subject import Subject
from nbtrain.views.report.wording import clip, format_share, joined, ratio

MAX_LOADERS, MAX_FUNCTIONS, MAX_LINES, MAX_SAMPLES = 3, 10, 3, 5
MIN_SHARE = 0.01


def loading(subject: Subject) -> Section | None:
    found = subject.window.derive(loadings)
    if not found:
        return None
    blocks: list[Block] = []
    for each in found[:MAX_LOADERS]:
        blocks += filter(None, (_facts(each), _functions(each), _samples(each), _basis(each)))
    if len(found) > MAX_LOADERS:
        blocks.append(Prose(f"{format_count(len(found) - MAX_LOADERS, 'more loader')} are in run.data."))
    slowest = [
        f"{format_share(ms, found[0].info['load_ms'])} is in {clip(function, 50)}"
        for function, ms in found[0].functions[:1]
    ]
    return Section("Inside the loader", blocks, joined(subject.which, *slowest, "host clock"))


def _facts(loading: Loading) -> Facts:
    info, loader, whole = loading.info, loading.info["loader"], loading.info["load_ms"]
    workers = format_count(loading.workers, "worker") if loading.workers else "no workers"
    sample = f"median sample {format_ms(info['sample_ms'])}" if "sample_ms" in info else ""
    split = [f"{format_share(loading.compute_ms, whole)} computing"]
    if "core_wait_ms" in info:
        split.append(f"{format_share(min(info['wait_ms'], whole), whole)} waiting (disk, network, locks)")
        split.append(f"{format_share(min(info['core_wait_ms'], whole), whole)} waiting for a free core")
    else:
        split.append(f"{format_share(min(info['wait_ms'], whole), whole)} waiting (disk, network, a core)")
    facts = [
        (
            "Training data" if loader.get("training") else "Data",
            joined(clip(loader.get("dataset", ""), 50), workers, clip(loader.get("location", ""), 60)),
        ),
        (
            "One batch",
            joined(
                format_ms(whole / info["batches"]),
                f"collating {format_ms(info['collate_ms'] / info['batches'])}",
                sample,
                f"{info['batches']:,} measured",
            ),
        ),
        ("Its time", joined(*split)),
    ]
    if needed := loading.needed:
        cores = loading.window.state.get("device", {}).get("cores")
        busy = format_count(needed.cores, "busy core") + (f" ({cores} usable)" if cores else "")
        pace = f"the loop uses a batch in {format_ms(needed.loop_ms)}"
        facts.append(("To keep up", joined(f"{format_count(needed.workers, 'worker')} on {busy}", pace)))
    private = largest(loading.window.rank["system"].columns()["workers_private_bytes"])
    if loading.workers and private:
        facts.append(("Workers' memory", f"up to {format_bytes(private)} private, all workers together"))
    return Facts(facts)


def _functions(loading: Loading) -> Grid | None:
    lines, whole, batches = loading.lines, loading.info["load_ms"], loading.info["batches"]
    shown = [each for each in loading.functions[:MAX_FUNCTIONS] if each[1] >= MIN_SHARE * whole]

    def row(name: Cell, where: str, ms: float, colour: str) -> list[Cell]:
        bar = Bar([Part("", colour, ratio(ms, shown[0][1]))])
        return [name, where, bar, format_share(ms, whole), format_ms(ms / batches)]

    rows = []
    for function, total in shown:
        own = [at for at, name in enumerate(lines["function"]) if name == function]
        has_lines = any(lines["line"][at] for at in own)
        by_line = [at for at in own if has_lines and lines["self_ms"][at] >= MIN_SHARE * whole]
        rows.append(row(clip(function, 50), clip(lines["label"][own[0]], 40), total, "data"))
        for at in by_line[:MAX_LINES]:
            line = lines["line"][at]
            code = Code(clip(lines["code"][at], 60) if line else "(not traced by line)", 1)
            rows.append(row(code, name_line(None, line) if line else "", lines["self_ms"][at], "border"))
    columns = [Column("Function", True), Column("Where", True), Column("", True)]
    return Grid([*columns, Column("Share"), Column("A batch")], rows) if rows else None


def _samples(loading: Loading) -> Grid | None:
    samples, usual = loading.samples, loading.info.get("sample_ms")
    rows: list[list[Cell]] = [
        [
            joined(
                clip(samples["index"][at], 40),
                "" if math.isnan(samples["worker"][at]) else f"worker {samples['worker'][at]:.0f}",
                "first to be loaded" if samples["first"][at] else "",
            ),
            format_ms(samples["ms"][at]),
            f"{samples['ms'][at] / usual:,.1f}×" if usual else "",
            f"{samples['calls'][at]:,}",
            format_ms(samples["min_ms"][at]),
        ]
        for at in range(min(len(samples["ms"]), MAX_SAMPLES))
    ]
    title = "position" if loading.info["style"] == "iterable" else "index"
    columns = [
        Column(f"Slowest samples, by {title}", True),
        *map(Column, ("Time", "Of median", "Loads", "Fastest")),
    ]
    return Grid(columns, rows) if rows else None


def _basis(loading: Loading) -> Prose:
    info = loading.info
    traced, loads = info["traced_loads"], info["loads"]
    sentences = ["A function's time leaves out the other rows that it calls. All of them are in run.data."]
    if not traced:
        sentences.append("No sample was traced, since a debugger or another tracer was running.")
    elif traced < loads:
        sentences.append(
            f"To keep the cost low, {traced:,} of {loads:,} loads were traced, and the rows are scaled up "
            "from those. Unusually slow loads among the rest are in the row (not traced)."
        )
    if info["style"] == "batched":
        sentences.append(
            "The dataset loads whole batches with __getitems__, so no sample has a time of its own."
        )
    sentences.append(
        f"Cost: tracing added about {format_share(info['tracing_ms'], info['load_ms'])} to loading."
    )
    return Prose(" ".join(sentences))
