"""Writers that tests drive by hand, and a comparison of two records."""

import json
import time

import numpy as np

from nbtrain.record.folder import new_launch
from nbtrain.record.model import RankRecord, Record
from nbtrain.record.writer import Writer


class Saving:
    """A rank whose writer flushes only when told to. Its thread is asleep: see this folder's conftest."""

    def __init__(self, parent=None, rank=0, launch=None):
        self.rank = RankRecord(rank, {"status": "running"})
        self.record = Record({"name": "by hand"}, [self.rank])
        self.launch = launch or new_launch(parent)
        self.folder = self.launch.rank_folder(rank)
        self.open_steps = []
        self.writer = Writer(self.record, self.rank, self.launch, lambda: {"steps": self.open_steps})
        self.writer.start()

    def step(self, count=1):
        for _ in range(count):
            number = len(self.rank["steps"])
            self.rank["steps"].add(step=number, step_ms=1 + number / 7)
        return self

    def flush(self):
        folder = self.writer._folder
        folder.write(folder.snapshot())
        return self

    def finish(self):
        self.rank.state["status"] = "finished"
        self.writer.close()
        return self

    def edit_state(self, **changes):
        edit_json(self.folder / "state.json", **changes)


def edit_json(path, **changes):
    path.write_text(json.dumps({**json.loads(path.read_text()), **changes}))


def steps_of(record, rank=0):
    return record.ranks[rank]["steps"].columns()["step"].tolist()


def assert_same(loaded, original):
    assert loaded.meta == original.meta
    assert [rank.rank for rank in loaded.ranks] == [rank.rank for rank in original.ranks]
    for got, wanted in zip(loaded.ranks, original.ranks, strict=True):
        assert got.state == wanted.state
        for name, table in wanted.tables.items():
            np.testing.assert_equal(got[name].columns(), table.columns())


def eventually(condition, seconds=60):
    deadline = time.monotonic() + seconds
    while not condition():
        assert time.monotonic() < deadline, "it never happened"
        time.sleep(0.02)
