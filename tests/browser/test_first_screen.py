"""What a laptop's screen shows of a healthy, a slow and a broken run, live and afterwards.

Set NBTRAIN_SCREENSHOTS to a folder to get a picture of each, in both themes.
"""

import os
import re
from pathlib import Path

import pytest
from playwright.sync_api import expect

from nbtrain.views.palette import LIGHT
from tests.browser.pages import Board
from tests.browser.test_notebook import live_board, report_of

pytestmark = pytest.mark.browser

LAPTOP = {"width": 1280, "height": 800}
MAX_REPORT_PX, MAX_DASHBOARD_PX = 680, 420
SETUP = """\
%reload_ext nbtrain
import os, time, torch
from torch import nn
from torch.utils.data import DataLoader
from tqdm.auto import tqdm
class Digits(torch.utils.data.Dataset):
    def __init__(self, load_s=0.0, bad=None):
        self.x, self.load_s = torch.randn(1280, 16), load_s
        self.y = self.x[:, :4].argmax(1)
        if bad: self.x[bad] = float("nan")
    def __len__(self): return len(self.x)
    def __getitem__(self, index):
        if self.load_s and index % 32 == 0: time.sleep(self.load_s)
        return self.x[index], self.y[index]
class Net(nn.Sequential):
    def forward(self, x):
        time.sleep(0.03)
        return super().forward(x)
torch.optim.AdamW([torch.ones(1)])  # its first use takes seconds
def fit(loader, epochs=90, clear=True, hold=False):
    model = Net(nn.Linear(16, 64), nn.ReLU(), nn.Dropout(0.1), nn.Linear(64, 4))
    optimizer = torch.optim.AdamW(model.parameters(), 3e-3)
    for epoch in range(epochs):
        for x, y in tqdm(loader, leave=False):
            loss = nn.functional.cross_entropy(logits := model(x), y)
            loss.backward()
            optimizer.step()
            if clear: optimizer.zero_grad()
            while hold and epoch and not os.path.exists("stop"):
                nbtrain.log(); time.sleep(0.05)
        acc = (logits.argmax(1) == y).float().mean().item()
        print(f"train acc {acc:.2f}", end=", ")
        model.eval()
        with torch.no_grad():
            acc = (model(loader.dataset.x).argmax(1) == loader.dataset.y).float().mean().item()
        print(f"val acc {acc:.2f}", end="\\r")
        if clear: model.train()
        if os.path.exists("stop"): break
healthy = DataLoader(Digits(), batch_size=32, shuffle=True)
slow = DataLoader(Digits(0.06), batch_size=32)
broken = DataLoader(Digits(0.04, bad=1165), batch_size=32)"""


def line_of(text):
    return next(number for number, line in enumerate(SETUP.splitlines(), 1) if line.startswith(text))


def photograph(notebook, name):
    if folder := os.environ.get("NBTRAIN_SCREENSHOTS"):
        notebook.page.screenshot(path=Path(folder, f"{name}-light.png"))
        with notebook.dark_theme():
            notebook.page.wait_for_timeout(500)
            notebook.page.screenshot(path=Path(folder, f"{name}-dark.png"))


def to_top(node):
    node.evaluate("node => node.scrollIntoView()")


def watched(open_notebook, page, name, cell, *, warning=None):
    """Checks the dashboard in the third epoch, ends the run, and gives its report."""
    page.set_viewport_size(LAPTOP)
    notebook = open_notebook(SETUP, cell)
    notebook.run(0)
    notebook.start(1)
    board = live_board(notebook)
    board.wait_past(85)
    if warning:
        expect(board.node.locator(".nbd-findings")).to_contain_text(warning)
    expect(board.node.locator("[data-stat=step]")).to_contain_text("/ 3,600")
    to_top(notebook.cell(1))
    assert board.node.bounding_box()["height"] <= MAX_DASHBOARD_PX
    bar = notebook.outputs(1).locator(".widget-hprogress:visible").last
    expect(bar).to_be_in_viewport(ratio=1)
    photograph(notebook, f"{name}-live")

    notebook.stop_training()
    notebook.wait_for(1)
    report = report_of(notebook)
    expect(Board(report).card("Loss").locator("canvas")).to_be_visible()
    to_top(report)
    photograph(notebook, name)
    assert report.bounding_box()["height"] <= MAX_REPORT_PX
    expect(report.locator(".nbt-bar:visible")).to_have_count(1)
    return notebook, report


def test_a_healthy_run_shows_its_curves_and_has_the_rest_a_click_away(open_notebook, page):
    notebook, report = watched(open_notebook, page, "healthy", "%%gputime\nfit(healthy)")
    board = Board(report)
    assert board.titles() == ["Loss", "acc", "Step time"]
    expect(board.card("acc").locator(".nbd-key")).to_have_text(["train acc", "val acc"])
    expect(board.card("acc").locator(".nbd-value")).to_have_text(re.compile(r"[\d.]+ / [\d.]+"))
    expect(board.card("Step time").locator(".nbd-legend")).to_contain_text("validation")
    expect(report.locator("time")).not_to_contain_text("UTC")
    expect(report.get_by_text("the end")).to_have_count(1)
    expect(report.get_by_text("the end")).to_be_hidden()
    report.locator("summary", has_text="Breakdown").click()
    expect(report.get_by_text("the end")).to_be_visible()
    board.show_all()
    assert {"Learning rate", "Peak memory", "Gradients by layer"} <= set(board.titles())
    photograph(notebook, "healthy-open")


def test_a_slow_run_gets_one_edit_at_the_loaders_line(open_notebook, page):
    _, report = watched(open_notebook, page, "slow", "%%gputime\nfit(slow)", warning="waits for data")
    edit = report.locator(".nbt-edit")
    expect(edit.locator(".nbt-place")).to_contain_text(f"line {line_of('slow =')}")
    expect(edit.locator("code")).to_contain_text(
        "slow = DataLoader(Digits(0.06), batch_size=32, num_workers="
    )
    expect(report.get_by_text("%%gputune").first).to_be_hidden()
    report.get_by_text("Alternatives and evidence").click()
    expect(report.get_by_text("%%gputune").first).to_be_visible()


def test_a_broken_run_with_many_findings_and_an_error_still_fits(open_notebook, page):
    cell = "%%gputime\nfit(broken, clear=False)\nraise RuntimeError('no space left\\n' * 20)"
    _, report = watched(open_notebook, page, "broken", cell, warning="not finite")
    assert report.locator(".nbt-callout:visible").count() == 4
    assert "Gradient norm" in Board(report).titles()
    assert "1165" in report.text_content()
    assert "1,165" not in report.text_content()


def test_a_baseline_is_drawn_behind_the_live_curves(open_notebook, page):
    page.set_viewport_size(LAPTOP)
    first = "%%gputime -o before --no-live --no-report\nfit(slow, 2)"
    notebook = open_notebook(SETUP, first, "%%gputime --baseline before\nfit(healthy, 2, hold=True)")
    notebook.run(0)
    notebook.run(1)
    notebook.start(2)
    board = live_board(notebook, 2)
    expect(board.node.locator("[data-stat=speed]")).to_contain_text("× vs before")
    expect(board.card("Loss").locator(".nbd-key")).to_have_text(["loss", "baseline"])
    expect(board.card("Step time").locator(".nbd-legend")).to_contain_text("baseline")
    assert board.range()[1] == 79, "the baseline reaches further than the run has come"
    own = board.painted(LIGHT.series[0])
    assert own.nonzero()[1].max() < 0.7 * own.shape[1]
    assert board.painted(LIGHT.muted)[:-25, int(0.8 * own.shape[1]) :].any()
    to_top(notebook.cell(2))
    photograph(notebook, "baseline-live")
    notebook.stop_training()
    expect(report_of(notebook, 2).locator(".nbt-figures")).to_contain_text("vs before, per step")


def test_a_job_with_a_straggler_and_notes_fits_too(open_notebook, page):
    page.set_viewport_size(LAPTOP)
    cell = """\
from tests.records import join_ranks, make_rank
from nbtrain.session.run import Run
late = [{"data": 40, "comm": 1} if rank == 3 else {"comm": 40} for rank in range(8)]
ranks = [make_rank(rank, cuda=True, phases=phases, eval_ms=2000) for rank, phases in enumerate(late)]
notes = ["`model` was changed on the ranks; `--pull model` brings it back."]
Run(join_ranks(*ranks, meta={"notes": notes}))"""
    notebook = open_notebook(cell)
    notebook.run(0)
    report = report_of(notebook, 0)
    expect(Board(report).card("Ranks").locator(".nbd-rank")).to_have_count(8)
    to_top(report)
    photograph(notebook, "job")
    expect(report.locator(".nbt-message").first).to_contain_text("Rank 3")
    assert report.bounding_box()["height"] <= MAX_REPORT_PX
