"""Wheels, sdists and editable installs hold the bundled chart scripts, with no Node on the PATH."""

import json
import shutil
import subprocess
import tarfile
import zipfile
from pathlib import Path

import pytest

from tests.clones import ROOT, VENDOR

pytestmark = [pytest.mark.packaging, pytest.mark.timeout(900)]

NEEDED = [f"{VENDOR}/{name}" for name in ("widget.js", "saved.js", "dashboard.css", "uPlot.LICENSE")]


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
        "print(nbtrain.__file__, 'Includes uPlot' in render_html(records.make_record(5)))"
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


def test_an_editable_install_fills_the_source_tree_and_bundles_an_edited_script_again(
    clone, python, tmp_path
):
    python("-m", "venv", "--without-pip", tmp_path / "venv")
    install = ("-m", "pip", "--python", tmp_path / "venv/bin/python", "install", "--no-deps", "-e", clone)
    python(*install)
    assert all((clone / name).stat().st_size for name in NEEDED)
    with (clone / VENDOR).with_name("dom.js").open("a") as script:
        script.write("window.edited = true;\n")
    python(*install)
    assert all("window.edited" in (clone / VENDOR / name).read_text() for name in ("widget.js", "saved.js"))


@pytest.mark.parametrize("edited", ["dom.js", "dashboard.css"])
def test_make_installs_again_after_an_edit_to_a_script_or_a_style(clone, edited):
    (clone / ".venv/bin").mkdir(parents=True)
    for name in ("bin/python", ".user"):
        (clone / ".venv" / name).touch()

    def would_run(*options):
        return subprocess.check_output(["make", "--dry-run", *options, "demo"], cwd=clone, text=True)

    assert "--editable" not in would_run()
    assert "--editable" in would_run(f"--what-if={Path(VENDOR).with_name(edited)}")


def test_the_lock_file_pins_by_hash_and_names_no_registry():
    text = (ROOT / "package-lock.json").read_text()
    packages = {name: package for name, package in json.loads(text)["packages"].items() if name}
    assert {"node_modules/uplot", "node_modules/esbuild"} <= set(packages)
    assert all(package["integrity"].startswith("sha512-") for package in packages.values())
    assert "://" not in text
