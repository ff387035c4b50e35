"""`find` leaves out a rule that raises; in these tests that would hide a bug, so it fails the test."""

import logging

import pytest


@pytest.fixture(autouse=True)
def no_rule_raises(caplog):
    caplog.set_level(logging.DEBUG, logger="nbtrain.analysis.findings")
    yield
    raised = [
        entry.exc_info for entry in caplog.get_records("call") if entry.name == "nbtrain.analysis.findings"
    ]
    if raised:
        raise raised[0][1]
