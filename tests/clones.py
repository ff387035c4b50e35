"""A clean clone of the repository, and a Python that builds it with no Node on the PATH."""

import os
import shutil
import subprocess
import sys
from pathlib import Path

import pytest

ROOT = Path(__file__).parents[1]
VENDOR = "nbtrain/views/charts/static/vendor"


@pytest.fixture
def clone(tmp_path):
    subprocess.run(["git", "clone", "--quiet", ROOT, tmp_path / "clone"], check=True)
    assert not (tmp_path / "clone" / VENDOR).exists()
    return tmp_path / "clone"


@pytest.fixture
def python(tmp_path):
    """Runs this Python with a PATH that holds a shell, git and nothing else."""
    tools = tmp_path / "tools"
    tools.mkdir()
    for name in ("sh", "git"):
        (tools / name).symlink_to(shutil.which(name))

    def run(*arguments, cwd=tmp_path, **variables):
        environment = {**os.environ, "PATH": str(tools), **variables}
        command = [sys.executable, *map(str, arguments)]
        done = subprocess.run(command, cwd=cwd, env=environment, capture_output=True, text=True)
        assert done.returncode == 0, done.stdout + done.stderr
        return done.stdout

    return run
