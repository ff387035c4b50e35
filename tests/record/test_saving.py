"""A run comes back from disk as it was, and saving never destroys anything."""

import errno
import math
import os
import threading
import warnings
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import numpy as np
import psutil
import pyarrow as pa
import pytest

from nbtrain.errors import NbtrainError, NbtrainWarning
from nbtrain.record import files
from nbtrain.record.folder import Launch, describe_launch, new_launch
from nbtrain.record.model import RankRecord, Record
from nbtrain.record.reader import Follower, read_record
from nbtrain.record.writer import Writer, mark_rank, save_record
from tests.record.runs import Saving, assert_same, eventually, steps_of
from tests.records import make_record


def size_of(folder):
    return sum(path.stat().st_size for path in folder.rglob("*") if path.is_file())


def fill_the_disk(monkeypatch):
    def write(self, data):
        os.write(self.fileno(), bytes(data)[:11])
        raise OSError(errno.ENOSPC, "No space left on device")

    monkeypatch.setattr(files.Unbuffered, "write", write)


@pytest.mark.parametrize(
    "options", [{"steps": 0}, {"steps": 3}, {"steps": 40_000, "cuda": True}, {"ranks": 3}]
)
def test_a_run_loads_as_it_was_saved(tmp_path, options):
    record = make_record(**options, config={"lr": 0.1, "名前": ["é", None]})
    record.ranks[0]["media"].add(step=1, name="naïve 🙂", kind="image", data=b"\0\xff\0")
    loaded = read_record(save_record(record, tmp_path / "a" / "run"))
    assert_same(loaded, record)
    assert loaded.path == tmp_path / "a" / "run"


def test_awkward_values_do_not_stop_a_save(tmp_path):
    record = make_record(3, metrics=["half a pair \ud83d"], config={"n": np.int64(3), "path": Path("data")})
    record.ranks[0].state.update(clip_norm=math.nan, wall_ms=math.inf)
    loaded = read_record(save_record(record, tmp_path))
    assert loaded.meta["config"] == {"n": 3, "path": "data"}
    assert math.isnan(loaded.ranks[0].state["clip_norm"])
    assert loaded.wall_ms == math.inf
    assert set(loaded.ranks[0]["metrics"].columns()["name"]) == {"half a pair ?"}


def test_the_files_are_json_and_plain_arrow_streams(tmp_path):
    save_record(make_record(30), tmp_path)
    assert {path.suffix for path in tmp_path.rglob("*") if path.is_file()} == {".json", ".arrows"}
    assert pa.ipc.open_stream(tmp_path / "rank-0" / "steps.arrows").read_all()["step"].to_pylist() == [
        *range(30)
    ]


def test_saving_refuses_a_folder_that_is_in_use(tmp_path):
    first = make_record(5)
    save_record(first, tmp_path / "run")
    new_launch(tmp_path / "launches")
    (tmp_path / "notes.txt").write_text("mine")
    for path, why in [
        ("run", "holds a run"),
        ("launches", "holds a run"),
        (".", "other files"),
        ("notes.txt", "is a file"),
    ]:
        with pytest.raises(NbtrainError, match=why):
            save_record(make_record(9), tmp_path / path)
    assert_same(read_record(tmp_path / "run"), first)
    assert (tmp_path / "notes.txt").read_text() == "mine"


@pytest.mark.parametrize("path", [None, 3, True, "", b"runs"])
def test_what_is_not_a_path_is_named(path):
    for call in (read_record, new_launch, lambda path: save_record(make_record(1), path)):
        with pytest.raises(NbtrainError, match="path"):
            call(path)


def test_a_failed_save_leaves_the_folder_free_for_another_try(tmp_path, monkeypatch):
    with monkeypatch.context() as patch:
        fill_the_disk(patch)
        with pytest.raises(NbtrainError, match="No space left"):
            save_record(make_record(5), tmp_path)
    assert steps_of(read_record(save_record(make_record(2), tmp_path))) == [0, 1]


def test_a_run_saved_while_it_goes_is_incomplete(tmp_path):
    record = make_record(2, state={"status": "running"})
    open_rows = {"steps": [record.ranks[0]["steps"].row({"step": 2})]}
    loaded = read_record(save_record(record, tmp_path, lambda: open_rows))
    assert (loaded.status, steps_of(loaded), record.status) == ("incomplete", [0, 1, 2], "running")


def test_launches_are_numbered_and_the_newest_is_loaded(tmp_path):
    assert [new_launch(tmp_path).path.name for _ in range(2)] == ["0001", "0002"]
    (tmp_path / "0003").mkdir()
    assert new_launch(tmp_path).path.name == "0004"
    save_record(make_record(1), tmp_path / "9999")
    (tmp_path / "20250101").mkdir()
    assert new_launch(tmp_path).path == read_record(tmp_path).path == tmp_path / "10000"
    with pytest.raises(NbtrainError, match="already holds a run"):
        new_launch(tmp_path / "9999")


def test_launches_made_at_once_are_shared_by_key_only(tmp_path):
    keys = ["a", "b", None, "c"] * 6
    barrier = threading.Barrier(len(keys))

    def launch(key):
        barrier.wait()
        return new_launch(tmp_path, key=key).path.name

    with ThreadPoolExecutor(len(keys)) as pool:
        names = list(pool.map(launch, keys))
    assert len(set(zip(keys, names, strict=True))) == len(set(names)) == 3 + 6
    assert sorted(path.name for path in tmp_path.iterdir()) == [f"{number:04d}" for number in range(1, 10)]


def test_a_second_writer_of_a_rank_leaves_the_first_alone(saving):
    first = saving().step(3).finish()
    with pytest.warns(NbtrainWarning, match="already holds rank 0"):
        saving(launch=first.launch).step(9).finish()
    assert_same(read_record(first.launch.path), first.record)


def test_the_thread_saves_unasked_and_leaves_nothing_behind(tmp_path, monkeypatch):
    monkeypatch.setattr("nbtrain.record.writer.FLUSH_S", 0.001)
    monkeypatch.chdir(tmp_path)
    threads, descriptors = set(threading.enumerate()), psutil.Process().num_fds()
    run = Saving("runs").step(3)
    monkeypatch.chdir("/")
    follower = Follower(tmp_path / "runs")

    def changing_state_meanwhile():
        for index in range(2000):
            run.rank.state.setdefault("schedules", {})[str(index)] = [[np.float32(1)]]
        run.rank.state["schedules"].clear()
        follower.poll()
        return steps_of(follower.record) == [0, 1, 2]

    eventually(changing_state_meanwhile)
    run.finish()
    assert_same(read_record(tmp_path / "runs"), run.record)
    assert (set(threading.enumerate()), psutil.Process().num_fds()) == (threads, descriptors)
    assert not list(tmp_path.rglob("*.tmp"))


def test_a_full_disk_turns_saving_off_with_one_warning(tmp_path, monkeypatch):
    monkeypatch.setattr("nbtrain.record.writer.FLUSH_S", 0.01)
    run = Saving(tmp_path).step(3)
    eventually(lambda: len(steps_of(read_record(tmp_path))) == 3)
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        fill_the_disk(monkeypatch)
        run.step(3)
        eventually(lambda: caught)
        run.step(3).finish()
    assert [each.category for each in caught] == [NbtrainWarning]
    assert "No space left on device" in run.rank.state["notes"][0]
    loaded = read_record(tmp_path)
    assert (loaded.status, steps_of(loaded)) == ("incomplete", [0, 1, 2])
    assert "Saving stopped" in loaded.ranks[0].state["notes"][0]


def test_a_folder_that_cannot_be_made_is_a_warning(tmp_path):
    (tmp_path / "file").touch()
    rank = RankRecord()
    writer = Writer(Record({}, [rank]), rank, Launch(tmp_path / "file" / "run"))
    with pytest.warns(NbtrainWarning, match="Saving to .* stopped"):
        writer.start()
    writer.close()


def test_a_slow_loop_stays_under_250_bytes_a_step(saving):
    """One step to a flush, with every column of a CUDA run, and totals that are replaced each time."""
    source = make_record(1200, cuda=True).ranks[0]
    rows = list(zip(*source["steps"].columns().values(), strict=True))
    run = saving()
    follower = Follower(run.launch.path)
    for index, row in enumerate(rows):
        run.rank["steps"].append(row)
        run.rank["regions"].replace([run.rank["regions"].row({"path": "all", "calls": index})])
        run.flush()
        if index % 37 == 0:
            follower.poll()
    assert size_of(run.folder) < 100_000 + 250 * len(rows)
    run.finish()
    assert size_of(run.folder) < 250 * len(rows)
    follower.poll()
    assert_same(follower.record, run.record)


def test_the_launchers_word_overrides_the_ranks(saving):
    run = saving().step(2)
    run.rank.state["error"] = {"type": "ValueError", "step": 2}
    run.record.meta["notes"] = ["from the rank"]
    run.open_steps = [run.rank["steps"].row({"step": 2})]
    run.flush()
    describe_launch(run.launch, {"name": "job", "world_size": 2, "notes": ["from the launcher"]})
    mark_rank(run.launch, 0, "failed", {"type": "SIGSEGV"})
    mark_rank(run.launch, 1, "interrupted", None)
    loaded = read_record(run.launch.path)
    assert loaded.meta == {"name": "job", "world_size": 2, "notes": ["from the rank", "from the launcher"]}
    assert [rank.state for rank in loaded.ranks] == [
        {"status": "failed", "error": {"type": "SIGSEGV", "step": 2}},
        {"status": "interrupted"},
    ]
    assert steps_of(loaded) == [0, 1, 2]
