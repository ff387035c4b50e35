import os

import pytest


@pytest.fixture
def launch(monkeypatch):
    """Sets a launcher's variables, in an environment that has no others."""
    for name in list(os.environ):
        if name.startswith(
            ("SLURM_", "OMPI_", "JSM_", "MASTER_", "LOCAL_", "RANK", "WORLD_SIZE", "NBTRAIN_")
        ):
            monkeypatch.delenv(name)

    def set_variables(**variables):
        for name, value in variables.items():
            monkeypatch.setenv(name, str(value))

    return set_variables
