"""Tables as DataFrames."""

import math

import numpy as np
import pytest

from nbtrain.errors import NbtrainError
from nbtrain.record.frames import frame
from nbtrain.record.model import Record
from nbtrain.record.schema import HOST_COLUMNS, TABLES
from tests.records import make_record

DESIGNED = (
    "rank step start_s step_ms data_ms forward_ms backward_ms optimizer_ms comm_ms eval_ms overhead_ms "
    "other_ms peak_bytes eval_peak_bytes end_bytes loss grad_norm lr"
)


def logged(record, *rows, rank=0):
    for row in rows:
        record.ranks[rank]["metrics"].append(row)
    return frame(record, "steps")


def test_steps_have_the_same_first_columns_on_every_device():
    always = [*DESIGNED.split(), "samples", "gc_ms", "compiles", "skipped", "instrumented"]
    always += ["checkpoint_ms", "epoch", "tokens", "stage"]
    assert list(frame(Record(), "steps")) == always
    assert list(frame(make_record(5), "steps")) == [*always, "accuracy"]
    host = [name for name in HOST_COLUMNS if name not in ("host_comm_ms", "host_checkpoint_ms")]
    on_cuda = [*always, *host, "reserved_bytes", "alloc_retries", "accuracy"]
    assert list(frame(make_record(5, cuda=True), "steps")) == on_cuda


@pytest.mark.parametrize("table", TABLES)
def test_every_table_has_all_ranks_and_rank_first(table):
    record = make_record(20, ranks=2)
    both = frame(record, table)
    assert both.columns[0] == "rank"
    assert both["rank"].tolist() == [rank.rank for rank in record.ranks for _ in range(len(rank[table]))]
    assert frame(Record(), table).empty


def test_a_logged_name_gets_its_mean_and_a_nan_shows():
    record = make_record(3, ranks=2, metrics=(), columns={"step": [7, 8, 9]})
    logged(record, (7, "a", 1.0), (7, "a", 2.0), (9, "a", 1.0), (9, "a", math.nan), (10, "a", 5.0))
    steps = logged(record, (8, "b", 4.0), (8, "a", math.inf), rank=1)
    np.testing.assert_equal(steps["a"].to_numpy(), [1.5, np.nan, np.nan, np.nan, np.inf, np.nan])
    np.testing.assert_equal(steps["b"].to_numpy(), [np.nan] * 4 + [4.0, np.nan])


def test_a_name_that_is_taken_gets_a_column_of_its_own():
    record = make_record(1, metrics=(), columns={"loss": 3.0})
    steps = logged(record, (0, "loss", 3.0), (0, "peak_bytes", 1.0), (0, "logged/peak_bytes", 2.0))
    assert steps.iloc[0, -2:].to_dict() == {"logged/logged/peak_bytes": 1.0, "logged/peak_bytes": 2.0}
    assert steps.loc[0, "peak_bytes"] > 1e8
    assert steps.columns.is_unique


def test_changing_a_frame_does_not_change_the_run():
    record = make_record(300)
    steps = frame(record, "steps")
    steps.loc[:, "loss"] = 0.0
    assert frame(record, "steps")["loss"].min() > 0


def test_an_unknown_table_is_named():
    with pytest.raises(NbtrainError, match=r"'stepz'.*steps"):
        frame(Record(), "stepz")
