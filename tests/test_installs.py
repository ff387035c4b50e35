"""However it is installed, nbtrain runs the quick start with a live widget, far from the checkout."""

import json
import subprocess
import sysconfig

import nbformat
import pytest
from playwright.sync_api import expect

from tests.browser.conftest import context, page, server, watch  # noqa: F401 (fixtures)
from tests.browser.pages import Board, Notebook

pytestmark = [pytest.mark.packaging, pytest.mark.browser, pytest.mark.timeout(900)]

# Holds the first training cell back until the test has seen its widget, however quick the machine is.
BRAKE = """\
import os, time
def classification_report(*args, real=classification_report, **options):
    if not os.path.exists("stop"):
        time.sleep(0.3)
    return real(*args, **options)"""


@pytest.fixture(params=["wheel", "sdist", "git"])
def venv(request, clone, python, tmp_path):
    """A new environment that has nbtrain installed, and borrows all else from this one."""
    if request.param == "git":
        source = f"git+{clone.as_uri()}"
    else:
        python("-m", "build", f"--{request.param}", "--outdir", tmp_path / "built", clone)
        (source,) = (tmp_path / "built").iterdir()
    folder = tmp_path / "venv"
    python("-m", "venv", "--without-pip", folder)
    python("-m", "pip", "--python", folder / "bin/python", "install", "--no-deps", "--no-cache-dir", source)
    # Python ignores the .pth files in a folder that is added so, and with them the way to the checkout.
    (next(folder.glob("lib/*/site-packages")) / "borrowed.pth").write_text(sysconfig.get_path("purelib"))
    return folder


def add_kernel(jupyter, name, venv):
    argv = [str(venv / "bin/python"), "-m", "ipykernel_launcher", "-f", "{connection_file}"]
    spec = {"argv": argv, "display_name": name, "language": "python", "env": {"PYTHONPATH": ""}}
    folder = jupyter.root.parent / "data" / "kernels" / name
    folder.mkdir(parents=True)
    (folder / "kernel.json").write_text(json.dumps(spec))


def test_the_quick_start_runs_with_a_live_widget(venv, clone, page, server):  # noqa: F811
    name = venv.parent.name
    add_kernel(server, name, venv)
    tutorial = nbformat.read(clone / "notebooks/01_quickstart.ipynb", 4)
    tutorial.metadata.kernelspec.name = name
    # Only code, and no saved output, so that all that is seen is from this run and fits the window.
    sources = [cell.source for cell in tutorial.cells if cell.cell_type == "code"]
    training = next(index for index, source in enumerate(sources) if source.startswith("%%gputime"))
    sources[training - 1] += f"\n{BRAKE}"
    sources.append("print(nbtrain.__file__)")
    tutorial.cells = [nbformat.v4.new_code_cell(source) for source in sources]
    nbformat.write(tutorial, server.root / f"{name}.ipynb")
    (server.root / "stop").unlink(missing_ok=True)

    notebook = Notebook(page, server, f"{name}.ipynb")
    notebook.wait_for_kernel()
    for index in range(training):
        notebook.start(index)
    notebook.start(training)
    board = Board(notebook.outputs(training).locator(".nbd-widget"))
    expect(board.card("Loss")).to_be_visible(timeout=180_000)
    board.wait_past(board.range()[1])
    assert notebook.is_busy(training)
    notebook.stop_training()

    for index in range(training + 1, len(sources)):
        notebook.start(index)
    last = "jupyterapp.shell.currentWidget.content.widgets.at(-1).model"
    page.wait_for_function(f"{last}.executionCount", timeout=240_000)
    cells = notebook.save().cells
    server.call(
        "DELETE",
        f"kernels/{page.evaluate('jupyterapp.shell.currentWidget.sessionContext.session.kernel.id')}",
    )

    outputs = [output for cell in cells for output in cell.outputs]
    assert [
        output for output in outputs if output.output_type == "error" or output.get("name") == "stderr"
    ] == []
    assert any(
        "Includes uPlot" in output.get("data", {}).get("text/html", "") for output in cells[training].outputs
    )
    assert cells[-1].outputs[0].text.startswith(str(venv))
    assert subprocess.run([venv / "bin/nbtrain", "--help"], cwd=venv, capture_output=True).returncode == 0
