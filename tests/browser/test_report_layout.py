"""The report's tables and pictures in a real JupyterLab, at a laptop's width and at half of it."""

import io

import numpy as np
import pytest
from PIL import Image
from playwright.sync_api import expect

pytestmark = [pytest.mark.browser, pytest.mark.slow]

SETUP = """\
%reload_ext nbtrain
import nbtrain, torch
from nbtrain.session.run import Run
from nbtrain.views.report.sweep import Trial, plot_sweep, sweep_html
from IPython.display import HTML
from tests.records import make_record
layer = torch.nn.TransformerEncoderLayer(64, 4, 128, batch_first=True)
model = torch.nn.Sequential(torch.nn.TransformerEncoder(layer, 2), torch.nn.Linear(64, 130))
optimizer = torch.optim.AdamW(model.parameters())
phases = {"eval": 12.0, "checkpoint": 11.0, "forward": 120.0}
a, b = (Run(make_record(name=name * 8, config={"path": name * 9}, phases=phases))
        for name in ("base", "next"))
choices = [{"batch_size": 2**n, "autocast": "torch.bfloat16", "compile": "max-autotune"} for n in (5, 6, 7)]
figures = dict(samples=32, step_ms=12.5, peak_bytes=3e9, first_step_ms=9e3)
trials = [Trial(each, "ok", break_even_steps=1200, break_even_against="compile=False", **figures)
          for each in choices]
trials[2] = Trial(choices[2], "out of memory", "Tried to allocate 2.00 GiB. " * 4)"""
DIVES = """\
%%gputime --modules --lines --ops --find-syncs --live text
for step in range(40):
    with nbtrain.region("a region with quite a long name"):
        loss = torch.nn.functional.mse_loss(model(torch.randn(4, 8, 64)).mean(1), torch.randn(4, 130))
    loss.backward()
    optimizer.step()
    optimizer.zero_grad()
    nbtrain.log({"validation/top_5_accuracy_of_the_averaged_model": loss.item() * 1e-5})"""
OTHERS = """\
display(Run(make_record(ranks=9, cuda=True, phases=phases)))
display(nbtrain.compare(a, b), HTML(sweep_html(trials)))"""

# The text that leaves its cell or its table's box, and the tables that scroll.
CLIPPED = """() => [...document.querySelectorAll(".nbt-scroll")].flatMap((table) => {
  const cells = [...table.querySelectorAll("td, th")].filter((cell) => {
    const text = document.createRange();
    text.selectNodeContents(cell);
    const right = Math.min(cell.getBoundingClientRect().right, table.getBoundingClientRect().right);
    return cell.textContent.trim() && text.getBoundingClientRect().right > right + 1;
  });
  if (table.scrollWidth > table.clientWidth + 1) cells.push(table);
  return cells.map((node) => node.textContent.slice(0, 60));
})"""


def test_no_table_overflows_from_700_px_up(open_notebook, page):
    notebook = open_notebook(SETUP, DIVES, OTHERS)
    for index in range(3):
        notebook.run(index)
    expect(page.locator(".nbt-report")).to_have_count(4)
    expect(page.locator("#filebrowser")).to_be_visible()
    page.evaluate("document.querySelectorAll('.nbt-section').forEach((section) => (section.open = true))")
    titles = page.locator(".nbt-section:has(table) > summary > b").all_text_contents()
    assert {"Modules", "Lines", "Ranks", "All ranks", "Phases", "Settings"} <= set(titles)
    for width in (1280, 700, 800, 900, 1000, 1100, 1400):
        # Tall, because JupyterLab does not lay out what is out of sight.
        page.set_viewport_size({"width": width, "height": 12_000})
        edge = "document.querySelector('#jp-main-dock-panel').getBoundingClientRect().right"
        page.wait_for_function(f"Math.abs({edge} - {width}) < 45")
        assert page.evaluate(CLIPPED) == [], f"at {width} px"
        assert page.locator(".jp-OutputArea-output").evaluate_all(
            "outputs => outputs.every((output) => output.scrollWidth <= output.clientWidth + 1)"
        )
        if width == 1280:
            modules = page.locator(".nbt-section:has(> summary > b:text-is('Modules')) table")
            expect(modules).to_have_css("display", "table")


def test_the_pictures_of_a_comparison_and_a_sweep_follow_the_theme(open_notebook, page):
    notebook = open_notebook(
        SETUP, "display(nbtrain.compare(a, b), nbtrain.compare(a, b).plot(), plot_sweep(trials))"
    )
    notebook.run(0)
    notebook.run(1)
    pictures = notebook.outputs(1).locator("img")
    expect(pictures).to_have_count(3)

    def backgrounds():
        shots = (Image.open(io.BytesIO(picture.screenshot())).convert("L") for picture in pictures.all())
        return [np.median(shot) for shot in shots]

    assert min(backgrounds()) > 250
    with notebook.dark_theme():
        assert max(backgrounds()) < 30
