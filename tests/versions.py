"""Runs the tests on the oldest and newest supported versions, and on Colab's: `make versions`.

Each gets a virtual environment of its own, with several GB of CUDA libraries on Linux. It needs only the
standard library, since it runs before any environment exists.
"""

import argparse
import os
import re
import shutil
import subprocess
import sys
from pathlib import Path

ROOT = Path(__file__).parent.parent
PROJECT = (ROOT / "pyproject.toml").read_text(encoding="utf-8")
TOOLS = [
    "pytest",
    "pytest-timeout",
    "pytest-xdist",
    "httpx",
    "hypothesis",
    "nbclient",
    "nbformat",
    "playwright",
]
# The browser, the builds and the other frameworks do not depend on these versions, and CI covers them.
SELECTION = ["-m", "not browser and not packaging and not frameworks", "--ignore", "tests/tutorials"]
# As in the Makefile.
WORKERS = ["--numprocesses=3", "--dist=loadfile", "--no-loadscope-reorder"]

SETS = ["oldest", "colab", "newest"]
COLAB_PYTHON = "3.13"
COLAB = ["torch==2.11.*", "ipython==7.34.0", "ipywidgets==7.7.1", "anywidget==0.9.21", "psutil==5.9.5"]
COLAB_KERNEL = "ipykernel==6.17.1"


def pythons():
    return sorted(re.findall(r"Python :: (3\.\d+)", PROJECT), key=lambda version: int(version[2:]))


def requirements(name):
    section = PROJECT[PROJECT.index("\ndependencies = ") : PROJECT.index("[project.scripts]")]
    floors = dict(re.findall(r'"([\w-]+)>=([\d.]+)"', section))
    del floors["jupyterlab"]
    if name == "newest":
        return [*floors, "ipykernel"]
    if name == "colab":
        return [*floors, *COLAB, COLAB_KERNEL]
    return [*(f"{package}=={floor}.*" for package, floor in floors.items()), COLAB_KERNEL]


def find_python(version):
    candidates = [
        shutil.which(f"python{version}"),
        *Path.home().glob(f".pyenv/versions/{version}.*/bin/python"),
    ]
    for candidate in filter(None, candidates):
        if subprocess.run([candidate, "-V"], capture_output=True).returncode == 0:
            return candidate
    sys.exit(f"Python {version} was not found; put python{version} on the PATH, or install it with pyenv")


def prepare(name):
    venv = ROOT / f".venv-{name}"
    if not venv.exists():
        version = {"oldest": pythons()[0], "colab": COLAB_PYTHON, "newest": pythons()[-1]}[name]
        subprocess.run([find_python(version), "-m", "venv", venv], check=True)
    python = venv / "bin" / "python"
    install = [python, "-m", "pip", "install", "--quiet", "--upgrade", "--editable", ROOT]
    subprocess.run([*install, *requirements(name), *TOOLS], check=True)
    return python


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--only", choices=SETS)
    flags, pytest_arguments = parser.parse_known_args()
    outcomes = {}
    for name in [flags.only] if flags.only else SETS:
        python = prepare(name)
        show = "import sys, torch; print('Python', sys.version.split()[0], 'and torch', torch.__version__)"
        versions = subprocess.check_output([python, "-c", show], text=True).strip()
        outcomes[versions] = subprocess.call(
            [python, "-m", "pytest", *WORKERS, *SELECTION, *pytest_arguments],
            cwd=ROOT,
            env={**os.environ, "OMP_NUM_THREADS": "1", "PYTHONDONTWRITEBYTECODE": ""},
        )
    for versions, code in outcomes.items():
        print(f"{versions}: {'FAILED' if code else 'passed'}")
    return int(any(outcomes.values()))


if __name__ == "__main__":
    sys.exit(main())
