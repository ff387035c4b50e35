"""An earlier run behind the curves, and how the speeds compare."""

import json
from dataclasses import replace

import numpy as np
import pytest
from matplotlib.backends.backend_agg import FigureCanvasAgg

import nbtrain
from nbtrain.errors import ArgumentError, ArgumentTypeError
from nbtrain.session.run import Run, set_last_run
from nbtrain.views.charts.baseline import baseline_of, speed_against_baseline
from nbtrain.views.charts.drawing import draw_frame
from nbtrain.views.charts.frame import frame_of
from nbtrain.views.charts.picture import plot_record
from nbtrain.views.charts.progress import progress_line
from tests.loops import Net, loader, quiet, train
from tests.records import make_record


def against(earlier, steps=200, **options):
    return make_record(steps, name="after", noise=0, meta={"baseline": baseline_of(earlier)}, **options)


@pytest.mark.parametrize("steps", [20, 200, 900])
def test_the_speed_is_the_ratio_of_the_clocks_without_warm_up(steps):
    record = against(make_record(name="before", noise=0, warmup=4, phases={"data": 31}), steps)
    assert speed_against_baseline(record) == (pytest.approx(50 / 20), "before", "per step")
    assert progress_line(record).endswith(", 2.50× the speed of before")
    assert "2.50× vs before, per step" in " ".join(str(Run(record)).split())


def test_validation_counts_on_both_sides():
    before = make_record(noise=0, eval_ms=1000)
    assert speed_against_baseline(against(before, 40, eval_ms=1000)).ratio == pytest.approx(1)
    assert speed_against_baseline(against(before, 120, eval_ms=1000)).ratio == pytest.approx(1)
    assert speed_against_baseline(against(before, 156)).ratio == pytest.approx(2)


def test_larger_batches_and_more_ranks_are_compared_by_the_sample():
    before = make_record(noise=0)
    assert speed_against_baseline(against(before, batch_size=96))[::2] == (pytest.approx(3), "per sample")
    assert speed_against_baseline(against(before, ranks=2, phases={"comm": 0})).ratio == pytest.approx(2)


def test_too_few_steps_give_curves_but_no_speed():
    assert speed_against_baseline(against(make_record(), 10)) is None
    record = against(make_record(4))
    assert speed_against_baseline(record) is None
    assert frame_of(record).panels[0].lines[1].points.x.tolist() == [0, 1, 2, 3]


def test_its_curves_reach_as_far_as_this_run_will():
    before = make_record(100, noise=0, columns={"loss": np.arange(100.0)})
    record = against(before, 10, state={"status": "running", "total_steps": 50})
    panels = {panel.title: panel for panel in frame_of(record).panels}
    own, behind = panels["Loss"].lines
    assert (own.behind, behind.behind, behind.points.y.tolist()) == (False, True, list(range(50)))
    assert [line.label for line in panels["accuracy"].lines] == ["accuracy", "baseline accuracy"]
    assert panels["Step time"].threshold_label == "baseline 20.0 ms"
    assert [line.get_label() for line in plot_record(record).axes[0].lines] == ["loss", "baseline"]


def test_a_long_or_broken_baseline_is_small_plain_data():
    loss = np.where(np.arange(100_000) > 9, np.nan, 1.0)
    before = make_record(100_000, columns={"loss": loss, "nan_loss": np.isnan(loss)}, details=False)
    assert len(json.dumps(baseline_of(before), allow_nan=False)) < 40_000


def test_a_run_a_folder_or_the_last_run_can_be_the_baseline_and_is_saved_with_the_run(tmp_path):
    def baseline(given, **options):
        with quiet(name="next", baseline=given, **options) as run:
            train(Net(), loader(3))
        return run.meta.get("baseline", {}).get("name")

    set_last_run(None)
    assert baseline(True, save=tmp_path / "empty") is None, "there is no earlier run yet"
    before = Run(make_record(name="before"))
    before.save(tmp_path / "runs" / "0001")
    assert baseline(before) == baseline(tmp_path / "runs") == "before"
    assert baseline(True) == "next"
    set_last_run(None)
    assert baseline(True, save=tmp_path / "runs") == "before"
    assert "baseline" in [
        line.label for line in frame_of(nbtrain.load(tmp_path / "runs")._record).panels[0].lines
    ]


def test_what_is_no_baseline_is_refused(tmp_path):
    with pytest.raises(ArgumentTypeError, match="pass a Run"):
        quiet(baseline=3)
    with pytest.raises(ArgumentError, match="no steps"):
        quiet(baseline=Run(make_record(0)))
    with pytest.raises(nbtrain.NbtrainError, match="does not exist"):
        quiet(baseline=tmp_path / "missing")


def test_a_full_legend_keeps_every_part_and_stays_inside_the_picture():
    phases = {"eval": 2.0, "checkpoint": 2.0, "overhead": 1.0}
    frame = frame_of(against(make_record(), phases=phases))
    panels = [panel for panel in frame.panels if panel.key in frame.main]
    figure = draw_frame(replace(frame, panels=panels, heat=None))
    FigureCanvasAgg(figure).draw()
    legend = figure.axes[-1].get_legend()
    labels = [text.get_text() for text in legend.get_texts()]
    assert (len(panels), len(labels), labels[0]) == (3, 9, "data")
    assert all(figure.bbox.contains(*corner) for corner in legend.get_window_extent().corners())
