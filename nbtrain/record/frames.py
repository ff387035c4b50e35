"""A run's tables as DataFrames, with all ranks in each."""

from __future__ import annotations

import re
from typing import TYPE_CHECKING, Any

import numpy as np
from numpy.typing import NDArray

from nbtrain.errors import ArgumentError
from nbtrain.record.model import RankRecord, Record
from nbtrain.record.schema import HOST_COLUMNS, LATER_COLUMNS, MAX_LOGGED_COLUMNS, OVERRIDABLE, STEPS, TABLES
from nbtrain.record.shards import join_norms
from nbtrain.record.table import Arrays

if TYPE_CHECKING:
    import pandas as pd

_INTERNAL = (
    *("nan_loss", "nan_grad_norm", "epoch_start", "after_prefill"),
    *("padding_tokens", "inference_ms", "skipped_batches", "skipped_batches_ms", "other_gpu_ms"),
)
_WHERE_MEASURED = (*HOST_COLUMNS, "reserved_bytes", "alloc_retries")


def frame(record: Record, table: str) -> pd.DataFrame:
    """A copy of one table, with `rank` as its first column."""
    import pandas as pd

    if table not in TABLES:
        raise ArgumentError(f"a run has no table called {table!r}; choose from {', '.join(TABLES)}")
    ranks = list(record.ranks) or [RankRecord()]
    parts = [rank[table].columns() for rank in ranks]
    lengths = [len(next(iter(part.values()))) for part in parts]
    columns: Arrays = {"rank": np.repeat(np.array([rank.rank for rank in ranks], np.int64), lengths)}
    for name in TABLES[table]:
        columns[name] = np.concatenate([part[name] for part in parts]) if len(parts) > 1 else parts[0][name]
    if table == "steps":
        unmeasured = [name for name in _WHERE_MEASURED if np.isnan(columns[name]).all()]
        for name in (*_INTERNAL, *unmeasured):
            del columns[name]
        # The oldest columns first, so that they keep their places on every device and in every version.
        for name in [name for name in (*LATER_COLUMNS, *_WHERE_MEASURED) if name in columns]:
            columns[name] = columns.pop(name)
        logged = _logged(ranks, [part["step"] for part in parts])
        for name in logged.keys() & columns.keys():
            columns[f"measured/{name}"] = columns.pop(name)
        columns.update(logged)
    if table == "slow_samples":
        keys = [sample_index(text) for text in columns["index"]]
        columns["index"] = np.array(keys, np.int64 if all(isinstance(key, int) for key in keys) else object)
    result = pd.DataFrame(columns, copy=False)
    if table in ("steps", "grad_norms", "metrics") and any("sharded_optimizers" in r.state for r in ranks):
        join_norms(record, table, result)
    return result


def sample_index(text: str) -> int | str:
    """An index of `slow_samples`, which is stored as text."""
    return int(text) if re.fullmatch(r"0|-?[1-9][0-9]{0,17}", text) else text


def _logged(ranks: list[RankRecord], steps: list[NDArray[Any]]) -> Arrays:
    """Each logged name's mean for each row of `steps`, in the order in which the names first came."""
    import pandas as pd

    total = sum(map(len, steps))
    means: Arrays = {}
    offset = 0
    for rank, own in zip(ranks, steps, strict=True):
        metrics = rank["metrics"].columns()
        codes, names = pd.factorize(metrics["name"])
        order = np.argsort(codes, kind="stable")
        bounds = np.searchsorted(codes[order], np.arange(len(names) + 1))
        for name, start, end in zip(names, bounds, bounds[1:], strict=False):
            if name not in OVERRIDABLE and (name in means or len(means) < MAX_LOGGED_COLUMNS):
                rows = order[start:end]
                if name not in means:
                    means[name] = np.full(total, np.nan)
                means[name][offset : offset + len(own)] = _mean(
                    own, metrics["step"][rows], metrics["value"][rows]
                )
        offset += len(own)
    return {_column_name(name, means): values for name, values in means.items()}


def _mean(steps: NDArray[Any], at: NDArray[Any], values: NDArray[Any]) -> NDArray[Any]:
    if not len(steps):
        return np.empty(0)
    rows = np.minimum(np.searchsorted(steps, at), len(steps) - 1)
    known = steps[rows] == at
    # Unlike pandas' mean, a plain sum lets one NaN through to the step.
    sums = np.bincount(rows[known], values[known], len(steps))
    with np.errstate(invalid="ignore"):
        return sums / np.bincount(rows[known], minlength=len(steps))


def _column_name(name: str, logged: Arrays) -> str:
    if name != "rank" and (name not in STEPS or name in (*_INTERNAL, *LATER_COLUMNS)):
        return name
    name = f"logged/{name}"
    while name in logged:
        name = f"logged/{name}"
    return name
