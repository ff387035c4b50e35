"""Synthetic runs that look like real ones, for tests that need no training.

    record = make_record(500, cuda=True, ranks=2, phases={"data": 20})
    record = make_record(100, columns={"loss": losses}, state={"status": "failed"})
    record = join_ranks(make_rank(0), make_rank(1, phases={"forward": 30}))

The defaults give a healthy run, with no finding. The same arguments always give the same figures.
"""

import numpy as np

from nbtrain.record.model import RankRecord, Record
from nbtrain.record.schema import PHASES

PHASE_MS = {"data": 1.0, "forward": 6.0, "backward": 10.0, "optimizer": 2.0, "overhead": 0.1, "other": 0.9}
LAYERS = ("embed", "blocks.0", "blocks.1", "head")
STARTED = 1_750_000_000.0
CPU = {"id": "cpu", "name": "Test CPU", "host": "node0", "total_bytes": 16_000_000_000, "cores": 8}
A100 = {**CPU, "name": "NVIDIA A100-SXM4-40GB", "capability": [8, 0], "total_bytes": 40_000_000_000}
ENVIRONMENT = {"python": "3.12.0", "torch": "2.6.0"}


def make_record(steps=200, *, ranks=1, name="baseline", config=None, meta=None, **options):
    """A whole run; `options` are those of `make_rank`. Several ranks also get a `comm` phase."""
    if ranks > 1:
        options["phases"] = {"comm": 1.0, **options.get("phases", {})}
    made = [make_rank(rank, steps, **options) for rank in range(ranks)]
    return join_ranks(*made, name=name, config=config, meta=meta)


def join_ranks(*ranks, name="baseline", config=None, meta=None):
    shared = {
        "name": name,
        "created": STARTED,
        "world_size": len(ranks),
        "options": {"sync": False, "memory": True, "grad_norms": True},
        "config": config or {},
        "environment": dict(ENVIRONMENT),
    }
    return Record({**shared, **(meta or {})}, list(ranks))


def make_rank(
    rank=0,
    steps=200,
    *,
    cuda=False,
    phases=None,
    noise=0.03,
    warmup=2,
    epoch_steps=50,
    eval_ms=None,
    batch_size=32,
    metrics=("accuracy",),
    details=True,
    columns=None,
    state=None,
    seed=0,
):
    """One rank.

    `phases` maps a phase to milliseconds, a number or one for each step, in place of those of `PHASE_MS`.
    `noise` is their relative spread, and the first `warmup` steps take five times as long. `eval_ms` of
    validation ends each epoch. `metrics` are logged on every step. `details=False` leaves regions, gaps,
    system, grad_norms and spans empty. `columns` and `state` replace columns of `steps` and state keys.
    """
    random = np.random.default_rng([seed, rank])
    step = np.arange(steps)
    table = {"step": step, **_times(random, step, phases, noise, warmup, epoch_steps, eval_ms)}
    if cuda:
        table |= _host_times(table)
    table |= _memory(random, table, cuda)
    table |= {
        "loss": 0.2 + 2.1 * np.exp(-4 * step / max(steps, 1)) * random.lognormal(0, 0.05, steps),
        "grad_norm": random.lognormal(0, 0.15, steps),
        "lr": 5e-4 * (1 + np.cos(np.pi * step / max(steps, 1))),
        "samples": np.full(steps, float(batch_size)),
        "gc_ms": np.zeros(steps),
        "compiles": np.zeros(steps),
        "epoch_start": step % epoch_steps == 0,
    }
    table |= {name: np.broadcast_to(values, steps) for name, values in (columns or {}).items()}

    made = RankRecord(rank)
    made["steps"].extend(table)
    made.state.update({**_state(rank, table, cuda, epoch_steps, batch_size), **(state or {})})
    if metrics:
        values = 1 - np.exp(-3 * (step[:, None] + 1) / max(steps, 1)) * random.uniform(
            0.8, 1, (steps, len(metrics))
        )
        names = np.tile(np.array(metrics, object), steps)
        made["metrics"].extend({"step": step.repeat(len(metrics)), "name": names, "value": values.ravel()})
    if details and steps:
        _add_totals(made, table)
        _add_samples(made, random, table, cuda)
    return made


def _times(random, step, phases, noise, warmup, epoch_steps, eval_ms):
    slow = np.where(step < warmup, 5.0, 1.0)
    times = {
        f"{phase}_ms": np.asarray(ms, float) * slow * random.lognormal(0, noise, len(step))
        for phase, ms in {**PHASE_MS, **(phases or {})}.items()
    }
    times.setdefault("eval_ms", np.where(step % epoch_steps == epoch_steps - 1, eval_ms or 0.0, 0.0))
    step_ms = np.nansum(list(times.values()), axis=0)
    return {**times, "step_ms": step_ms, "start_s": 0.05 + (np.cumsum(step_ms) - step_ms) / 1e3}


def _host_times(table):
    """A GPU-bound loop: the host launches quickly, then waits for the card where it reads the loss."""
    speeds = {"forward": 0.3, "backward": 0.3, "optimizer": 0.3, "comm": 0.1}
    host = {
        f"host_{phase}_ms": table[f"{phase}_ms"] * speeds.get(phase, 1.0)
        for phase in PHASES
        if f"{phase}_ms" in table and phase != "other"
    }
    rest = table["step_ms"] - np.nansum(list(host.values()), axis=0)
    return {**host, "host_other_ms": rest, "host_step_ms": table["step_ms"]}


def _memory(random, table, cuda):
    steps = len(table["step"])
    level = np.full(steps, 2e9) if cuda else 6e8 + 4096.0 * random.integers(0, 200, steps)
    memory = {
        "end_bytes": level,
        "peak_bytes": level * 1.5,
        "eval_peak_bytes": np.where(table["eval_ms"] > 0, level * 1.25, np.nan),
    }
    if cuda:
        memory |= {"reserved_bytes": np.full(steps, 3.4e9), "alloc_retries": np.zeros(steps)}
    return memory


def _state(rank, table, cuda, epoch_steps, batch_size):
    loader = {
        "location": "cell 3, line 2",
        "training": True,
        "length": epoch_steps,
        "batch_size": batch_size,
        "num_workers": 0,
        "pin_memory": False,
        "persistent_workers": False,
        "prefetch_factor": None,
        "sampler": "RandomSampler",
        "dataset": "TensorDataset",
    }
    model = {
        "name": "Net",
        "parameters": 11_000_000,
        "trainable": 11_000_000,
        "dtype": "float32",
        "autocast": "bfloat16" if cuda else None,
        "compiled": False,
        "wrapper": "DistributedDataParallel" if "comm_ms" in table else None,
    }
    return {
        "status": "finished",
        "started": STARTED,
        "before_ms": 50.0,
        "after_ms": 10.0,
        "wall_ms": 60.0 + float(np.nansum(table["step_ms"])),
        "start_bytes": 500_000_000,
        "peak_bytes": int(np.nanmax(table["peak_bytes"], initial=5e8)),
        "device": {**A100, "id": f"cuda:{rank}", "uuid": f"GPU-{rank:08d}"} if cuda else dict(CPU),
        "time_source": "CUDA events" if cuda else "host clock",
        "memory_source": "CUDA allocator" if cuda else "process RSS",
        "step_rule": "update",
        "loaders": [loader],
        "models": [model],
        "optimizers": ["AdamW"],
    }


def _add_totals(made, table):
    steps = len(table["step"])
    forward, other = float(np.nansum(table["forward_ms"])), float(np.nansum(table["other_ms"]))
    for path, share, own in (("model", 0.9, 0.3), ("model/attention", 0.6, 0.6)):
        each = forward * share / steps
        made["regions"].add(
            path=path,
            calls=steps,
            total_ms=forward * share,
            self_ms=forward * own,
            median_ms=each,
            p95_ms=each * 1.1,
            host_ms=forward * share,
        )
    code = {
        2: "for x, y in loader:",
        4: "loss = criterion(model(x), y)",
        5: "loss.backward()",
        6: "opt.step()",
    }
    for start, end, share in ((2, 4, 0.8), (4, 5, 0.15), (6, 2, 0.05)):
        made["gaps"].append(
            (
                "cell 3",
                start,
                code[start],
                "cell 3",
                end,
                code[end],
                steps,
                other * share,
                other * share / steps,
            )
        )
    for index in range(min(steps, 20)):
        at = float(table["start_s"][index])
        for phase in ("data", "forward", "backward", "optimizer"):
            ms = float(table[f"{phase}_ms"][index])
            if np.isfinite(ms):
                made["spans"].add(name=phase, kind="phase", thread="MainThread", start_s=at, host_ms=ms)
                at += ms / 1e3


def _add_samples(made, random, table, cuda):
    sampled = table["step"][:: max(len(table["step"]) // 200, 10)]
    rows = len(sampled) * len(LAYERS)
    made["grad_norms"].extend(
        {
            "step": sampled.repeat(len(LAYERS)),
            "layer": np.tile(np.array(LAYERS, object), len(sampled)),
            "grad_norm": 0.5 * random.lognormal(0, 0.2, rows),
            "update_ratio": 1e-3 * random.lognormal(0, 0.2, rows),
        }
    )
    seconds = made.state["wall_ms"] / 1e3
    count = int(min(max(2 * seconds, 2), 1000))
    time_s = np.linspace(0, seconds, count)
    system = {
        "time_s": time_s,
        "rss_bytes": random.normal(6e8, 1e6, count),
        "cpu_percent": random.uniform(90, 110, count),
    }
    if cuda:
        system |= {
            "gpu_percent": random.uniform(92, 100, count),
            "gpu_used_bytes": np.full(count, 4e9),
            "power_w": random.uniform(280, 320, count),
            "power_limit_w": np.full(count, 400.0),
            "energy_j": 300 * time_s,
            "temperature_c": random.uniform(60, 65, count),
            "sm_clock_mhz": np.full(count, 1410.0),
            "throttle": np.zeros(count),
        }
    made["system"].extend(system)
