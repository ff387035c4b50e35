"""Fixtures for tests of the format."""

import pytest

from tests.record.runs import Saving


@pytest.fixture
def saving(tmp_path, monkeypatch):
    """Makes ranks that are being saved under `tmp_path`, and flush only when told to."""
    monkeypatch.setattr("nbtrain.record.writer.FLUSH_S", 3600)
    made = []

    def make(**options):
        made.append(Saving(tmp_path, **options))
        return made[-1]

    yield make
    for each in made:
        each.writer.close()
