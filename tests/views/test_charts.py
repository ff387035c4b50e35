"""The charts as HTML and as a picture."""

import base64
import io
import json
import re
import subprocess
import sys

import matplotlib
import numpy as np
import pytest
from PIL import Image

from nbtrain.record.model import Record
from nbtrain.views.charts import assets
from nbtrain.views.charts.curves import plot_curves
from nbtrain.views.charts.frame import detailed_frame_of
from nbtrain.views.charts.html import charts_html
from nbtrain.views.charts.picture import plot_record, png_of
from nbtrain.views.palette import DARK, LIGHT
from nbtrain.views.report.bundle import report_bundle
from tests.records import make_record


def titled(figure, title):
    return next(axes for axes in figure.axes if axes.get_title("left") == title)


@pytest.mark.parametrize(
    "options",
    [{"steps": 100_000}, {"steps": 1000, "ranks": 8, "metrics": [f"metric_{n}" for n in range(200)]}],
    ids=["long", "wide"],
)
def test_a_saved_report_is_small_and_needs_no_network(options):
    bundle = report_bundle(make_record(cuda=True, **options))
    assert len(json.dumps(bundle, ensure_ascii=False).encode()) <= 300_000
    assert "data-nbtrain-frame" in bundle["text/html"]
    assert Image.open(io.BytesIO(base64.b64decode(bundle["image/png"]))).width > 600
    assert not re.search(r"""(src|href)=["'](?!data:)|url\(|@import|fetch\(""", bundle["text/html"])


@pytest.mark.filterwarnings("error")
def test_odd_names_and_values_are_drawn_and_never_become_markup():
    names = ["</script><img onerror=x>", r"$\broken{$", "_hidden", "val__hidden", "損失", "a\nb\udc80"]
    columns = {"loss": np.nan, "nan_loss": True, "grad_norm": 1e300, "lr": 0.0, "step_ms": 0.0}
    html = charts_html(make_record(5, metrics=names, columns=columns))
    assert "onerror" not in html
    assert html.count("</script>") == 1


def test_fewer_than_two_steps_give_no_charts_but_still_a_figure():
    assert charts_html(Record()) == charts_html(make_record(1)) == ""
    assert [text.get_text() for text in plot_record(Record()).texts] == ["No steps to draw"]
    assert png_of(make_record(1)).startswith(b"\x89PNG")


def test_a_tree_that_was_not_built_gives_the_picture_alone(monkeypatch):
    monkeypatch.setattr(assets, "built", lambda: False)
    html = charts_html(make_record(5, details=False))
    assert "<img" in html
    assert "<script" not in html


def test_the_figure_has_the_runs_values_and_marks():
    loss = [3.0, 2.0, np.nan, 1.0]
    record = make_record(4, ranks=1, columns={"loss": loss, "nan_loss": np.isnan(loss)})
    curve, mark = titled(plot_record(record), "Loss").lines
    assert curve.get_xydata().tolist() == [[0, 3], [1, 2], [3, 1]]
    assert list(mark.get_xdata()) == [2]


def test_the_users_style_neither_changes_the_picture_nor_is_changed():
    record = make_record(5, details=False, metrics=())
    plain = png_of(record)
    with matplotlib.rc_context({"axes.facecolor": "black", "text.usetex": True, "font.size": 30}):
        assert png_of(record) == plain
        assert matplotlib.rcParams["font.size"] == 30


def test_drawing_needs_neither_pyplot_nor_torch_nor_ipython():
    code = (
        "import sys; from tests.records import make_record;"
        "from nbtrain.views.charts.html import charts_html;"
        "assert charts_html(make_record(5, ranks=2));"
        "assert not {'matplotlib.pyplot', 'torch', 'IPython', 'ipywidgets'} & set(sys.modules)"
    )
    subprocess.run([sys.executable, "-c", code], check=True, cwd=assets.STATIC.parents[2])


def luminance(colour):
    levels = np.array(list(bytes.fromhex(colour[1:]))) / 255
    return np.where(levels <= 0.04045, levels / 12.92, ((levels + 0.055) / 1.055) ** 2.4) @ [
        0.2126,
        0.7152,
        0.0722,
    ]


@pytest.mark.parametrize("theme", [LIGHT, DARK], ids=["light", "dark"])
def test_text_colours_are_readable_on_their_background(theme):
    for colour in (theme.text, theme.muted, theme.accent, theme.good, theme.warning, theme.critical):
        darker, lighter = sorted((luminance(colour), luminance(theme.background)))
        assert (lighter + 0.05) / (darker + 0.05) >= 4.5


def test_a_divergence_does_not_flatten_the_picture_of_the_steps_before_it():
    def top(loss):
        return plot_record(make_record(len(loss), columns={"loss": loss})).axes[0].get_ylim()[1]

    assert 4 < top([*np.linspace(4, 2, 60), 1e4, 1e30]) < 5
    assert top([4.0, *np.full(60, 1e-3)]) > 4, "a loss that falls at once keeps its start"
    assert top(np.repeat([1.0, 100.0], 30)) > 100, "and a lasting change is no outlier"


def test_a_curve_does_not_hide_an_equal_one():
    curves = {"before": ([0, 1], [2, 1]), "after": ([0, 1], [2, 1]), "other": ([0, 1], [3, 1])}
    lines = plot_curves(curves, title="loss", unit="step").axes[0].lines
    assert [line.is_dashed() for line in lines] == [False, True, False]


def test_a_pages_frame_has_every_step_until_it_would_grow_too_large():
    def loss(steps):
        return detailed_frame_of(make_record(steps, details=False)).panels[0].lines[0].points.x

    assert loss(5000).tolist() == list(range(5000))
    assert 15_000 < len(loss(200_000)) < 50_000
