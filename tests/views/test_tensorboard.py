"""Exports are read back with TensorBoard's own reader."""

import math
import sys

import numpy as np
import pytest
import torch

import nbtrain
from nbtrain.record.model import RankRecord, Record
from nbtrain.views.export.tensorboard import TensorBoardExport
from tests.loops import Net, loader, quiet
from tests.records import STARTED, make_record

reader = pytest.importorskip("tensorboard.backend.event_processing.event_accumulator")


def read(folder):
    return reader.EventAccumulator(str(folder), size_guidance=reader.STORE_EVERYTHING_SIZE_GUIDANCE).Reload()


def points(events, tag):
    return [(each.step, each.value) for each in events.Scalars(tag)]


def texts(events, tag):
    return [(each.step, each.tensor_proto.string_val[0].decode()) for each in events.Tensors(tag)]


@pytest.mark.parametrize("live", [False, True])
def test_a_real_run_reads_back(tmp_path, live):
    model = Net()
    optimizer = torch.optim.SGD(model.parameters(), lr=0.125)
    with quiet(tensorboard=tmp_path if live else None, first_step=10) as run:
        for index, (x, _) in enumerate(loader(4)):
            model(x).sum().backward()
            optimizer.step()
            nbtrain.log({"val/score": index / 2, "loss": float(index)})
        nbtrain.log_text("val/score", "naïve")
        nbtrain.log_image("one", torch.rand(3, 5, 7))
        nbtrain.log_image("batch", np.zeros((2, 5, 7, 1)))
        nbtrain.log_audio("tone", np.zeros((2, 800)), 8000)
    if not live:
        run.to_tensorboard(tmp_path)
    events = read(tmp_path)
    assert points(events, "val/score") == [(10, 0), (11, 0.5), (12, 1), (13, 1.5)]
    assert points(events, "loss") == [(10, 0), (11, 1), (12, 2), (13, 3)]
    assert points(events, "lr")[0] == (10, 0.125)
    assert [ms for _, ms in points(events, "time/step_ms")] == pytest.approx(run.steps["step_ms"].tolist())
    assert "time/comm_ms" not in events.Tags()["scalars"]
    assert texts(events, "val/score/text") == [(13, "naïve")]
    assert events.SummaryMetadata("val/score/text").plugin_data.plugin_name == "text"
    sizes = [
        (image.step, image.height, image.width) for tag in ("one", "batch") for image in events.Images(tag)
    ]
    assert sizes == [(13, 5, 7), (13, 5, 16)]
    (sound,) = events.Audio("tone")
    assert (sound.sample_rate, sound.length_frames, sound.encoded_audio_string[:4]) == (8000, 800, b"RIFF")


def test_ranks_get_subfolders_and_a_measured_nan_is_kept(tmp_path):
    record = make_record(
        3, ranks=2, columns={"loss": [1, math.nan, math.nan], "nan_loss": [False, False, True]}
    )
    TensorBoardExport(record, tmp_path).close()
    assert sorted(path.name for path in tmp_path.iterdir()) == ["rank-0", "rank-1"]
    events = read(tmp_path / "rank-1")
    assert str(points(events, "loss")) == "[(0, 1.0), (2, nan)]"
    assert events.Scalars("accuracy")[0].wall_time == pytest.approx(STARTED + 0.05, abs=1e-4)


def test_flushes_add_only_what_is_new_and_follow_resets(tmp_path):
    rank = RankRecord()
    export = TensorBoardExport(Record({}, [rank]), tmp_path)
    for step in range(3):
        rank["steps"].add(step=step, loss=step)
        rank["media"].append((step, "note", "text", b"%d" % step))
        export.flush()
    watching = read(tmp_path)
    rank["media"].replace([(0, "note", "text", b"0"), (3, "note", "text", b"3")])
    export.flush()
    assert [step for step, _ in texts(watching.Reload(), "note")] == [0, 1, 2, 3]
    assert points(watching, "loss") == [(0, 0), (1, 1), (2, 2)]
    rank["steps"].replace([rank["steps"].row({"step": 0, "loss": 9})])
    export.close()
    assert points(read(tmp_path), "loss") == points(watching.Reload(), "loss") == [(0, 9)]


def test_exporting_again_replaces_only_the_runs_own_file(tmp_path):
    for record in (make_record(2), make_record(2), make_record(2, state={"started": STARTED + 60})):
        TensorBoardExport(record, tmp_path).close()
    assert len(list(tmp_path.iterdir())) == 2


def test_a_run_with_no_steps_keeps_its_logged_loss(tmp_path):
    with quiet() as run:
        nbtrain.log(loss=0.5)
    assert points(read(run.to_tensorboard(tmp_path)), "loss") == [(0, 0.5)]


def test_a_bad_path_and_a_missing_package_are_explained(tmp_path, monkeypatch):
    (tmp_path / "file").touch()
    with pytest.raises(nbtrain.NbtrainError, match="it is a file"):
        TensorBoardExport(Record(), tmp_path / "file")
    monkeypatch.setitem(sys.modules, "tensorboard.compat.proto.event_pb2", None)
    with pytest.raises(nbtrain.NbtrainError, match="pip install tensorboard"):
        TensorBoardExport(Record(), tmp_path)
