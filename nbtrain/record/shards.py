"""The gradient norm of a sharded model, put together from the ranks' parts when it is read.

Measuring may not use a collective. So a rank records the norm of each shard times the square root of the
number of shards: alone that estimates the whole norm, and its root mean square over all ranks is exact.
"""

from __future__ import annotations

from typing import TYPE_CHECKING

from nbtrain.record.model import Record

if TYPE_CHECKING:
    import pandas as pd


def join_norms(record: Record, table: str, frame: pd.DataFrame) -> None:
    """Replace the ranks' estimates in `frame`. A step that some rank lacks gets NaN."""
    indices = {index for rank in record.ranks for index in rank.state.get("sharded_optimizers", [])}
    names = {f"grad_norm/{index}" if index else "grad_norm" for index in indices}
    size = record.meta.get("world_size", len(record.ranks))
    if table == "metrics":
        rows = frame["name"].isin(names)
        frame.loc[rows, "value"] = _joined(frame[rows], "value", ["step", "name"], size)
    elif table == "grad_norms":
        frame["grad_norm"] = _joined(frame, "grad_norm", ["step", "layer"], size)
    else:
        for name in names & set(frame.columns):
            frame[name] = _joined(frame, name, ["step"], size)


def _joined(part: pd.DataFrame, column: str, keys: list[str], size: int) -> pd.Series[float]:
    groups = [part[key] for key in keys]
    squares = part[column] ** 2
    # A rank whose shard of a layer is empty has no row for it, and adds nothing.
    whole = part.groupby("step")["rank"].transform("nunique") == size
    known = whole & ~squares.isna().groupby(groups).transform("any")
    return ((squares.groupby(groups).transform("sum") / size) ** 0.5).where(known)
