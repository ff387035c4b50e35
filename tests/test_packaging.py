"""Wheels, sdists and editable installs hold the chart library, with no Node on the PATH."""

import json
import shutil
import subprocess
import tarfile
import zipfile

import pytest

from tests.clones import ROOT, VENDOR

pytestmark = [pytest.mark.packaging, pytest.mark.timeout(900)]

NEEDED = [f"{VENDOR}/{name}" for name in ("uPlot.iife.min.js", "uPlot.min.css", "uPlot.LICENSE")]


def test_a_wheel_from_a_clean_clone_draws_charts(clone, python, tmp_path):
    python("-m", "build", "--wheel", "--outdir", tmp_path, clone)
    with zipfile.ZipFile(next(tmp_path.glob("*.whl"))) as wheel:
        assert set(NEEDED) <= set(wheel.namelist())
        assert b"MIT License" in wheel.read(f"{VENDOR}/uPlot.LICENSE")
        wheel.extractall(tmp_path / "site")
    shutil.copy(clone / "tests" / "records.py", tmp_path / "site")
    code = (
        "import nbtrain, records; from nbtrain.views.report.html import render_html;"
        "import nbtrain.views.live.widget;"
        "print(nbtrain.__file__, 'var uPlot=' in render_html(records.make_record(5)))"
    )
    assert python("-c", code, cwd=tmp_path / "site").split() == [
        str(tmp_path / "site/nbtrain/__init__.py"),
        "True",
    ]
    status = subprocess.run(["git", "status", "--porcelain"], cwd=clone, capture_output=True, check=True)
    assert status.stdout == b"", "the build leaves nothing that git would commit"


def test_an_sdist_gives_a_wheel_without_npm(clone, python, tmp_path):
    python("-m", "build", "--sdist", "--outdir", tmp_path, clone)
    sdist = next(tmp_path.glob("*.tar.gz"))
    with tarfile.open(sdist) as archive:
        assert set(NEEDED) <= {name.partition("/")[2] for name in archive.getnames()}
    offline = {"NPM_CONFIG_OFFLINE": "true", "NPM_CONFIG_CACHE": str(tmp_path / "empty")}
    python("-m", "pip", "wheel", "--no-deps", "--no-cache-dir", "--wheel-dir", tmp_path, sdist, **offline)
    with zipfile.ZipFile(next(tmp_path.glob("*.whl"))) as wheel:
        assert set(NEEDED) <= set(wheel.namelist())


def test_an_editable_install_fills_the_source_tree(clone, python, tmp_path):
    python("-m", "venv", "--without-pip", tmp_path / "venv")
    python("-m", "pip", "--python", tmp_path / "venv/bin/python", "install", "--no-deps", "--editable", clone)
    assert all((clone / name).stat().st_size for name in NEEDED)


def test_the_lock_file_pins_by_hash_and_names_no_registry():
    text = (ROOT / "package-lock.json").read_text()
    assert json.loads(text)["packages"]["node_modules/uplot"]["integrity"].startswith("sha512-")
    assert "://" not in text
