"""The tutorials as they are committed can be read anywhere, and tell nothing of the machine that ran them."""

import os
import re
import socket
import subprocess
import sys

import nbformat
import pytest

from notebooks.regenerate import FOLDER, tutorials

LOCAL_PATH = re.compile(r"(?<![\w./])/(?:home|Users|root|tmp|work|var|usr|opt|srv)/|site-packages|\b[A-Z]:\\")

each_tutorial = pytest.mark.parametrize("path", tutorials(), ids=lambda path: path.stem)


def assert_publishable(notebook):
    nbformat.validate(notebook)
    assert len(nbformat.writes(notebook).encode()) < 250_000
    assert set(notebook.metadata) == {"kernelspec", "language_info"}, "no widget state"
    for cell in notebook.cells:
        for output in cell.get("outputs", []):
            forms = output.get("data", {})
            assert set(forms) <= {"text/plain", "text/html", "image/png"}
            assert output.get("name") != "stderr", output.text
            assert output.output_type != "error" or "raises-exception" in cell.metadata.get("tags", [])
            parts = (output.get("text"), forms.get("text/plain"), forms.get("text/html"))
            text = "\n".join(filter(None, (*parts, *output.get("traceback", ()))))
            assert not re.search(r"<script|<style", text)
            assert not LOCAL_PATH.search(text), text
            # A machine may have a name such as "main" or "cpu", which the reports use as words.
            assert len(host := socket.gethostname()) < 10 or host not in text


@each_tutorial
def test_it_is_small_static_and_free_of_local_names(path):
    assert_publishable(nbformat.read(path, 4))


@each_tutorial
def test_it_was_saved_after_one_run_from_top_to_bottom(path):
    cells = [cell for cell in nbformat.read(path, 4).cells if cell.cell_type == "code"]
    assert [cell.execution_count for cell in cells] == list(range(1, len(cells) + 1))
    assert all(
        cell.outputs for cell in cells if cell.source.startswith("%%") and "--no-report" not in cell.source
    )


@each_tutorial
def test_it_is_in_the_index_and_its_links_lead_somewhere(path):
    assert f"(../notebooks/{path.name})" in (FOLDER.parent / "docs/tutorials.md").read_text(encoding="utf-8")
    prose = "\n".join(cell.source for cell in nbformat.read(path, 4).cells if cell.cell_type == "markdown")
    assert [link for link in re.findall(r"\]\(([^)#]+)", prose) if not (FOLDER / link).exists()] == []


def test_regenerating_an_unknown_name_lists_the_known_ones():
    command = [sys.executable, "-m", "notebooks.regenerate", "99"]
    done = subprocess.run(command, cwd=FOLDER.parent, capture_output=True, text=True)
    assert done.returncode == 2
    assert "no tutorial begins with '99'; there are 01_quickstart" in done.stderr


def test_binder_starts_a_command_with_one_thread():
    command = [FOLDER.parent / "binder/start", "sh", "-c", "echo $OMP_NUM_THREADS"]
    assert subprocess.check_output(command, env={**os.environ, "OMP_NUM_THREADS": "64"}) == b"1\n"
