"""The selftest's checks of `tune`'s settings pass where the settings work, and fail where one is broken."""

import pytest

from nbtrain.selftest.tuning import check_tuning
from nbtrain.tuning.settings.catalog import SETTINGS


@pytest.mark.slow
def test_on_the_simulated_gpu(card, monkeypatch):
    card.kernel_ms = 5
    monkeypatch.setattr(SETTINGS["cudnn_benchmark"], "apply", lambda *_: None)

    found = {title: (passed, detail) for title, passed, detail in check_tuning(width=64, processes=False)}

    assert found["cudnn_benchmark"] == (False, "the loop did not get the setting")
    # The simulator has neither autocast's casts nor a loader that pins.
    for title in (
        "trial's step time",
        "tf32",
        "fused_optimizer",
        "checkpointing",
        "channels_last",
        "largest batch",
    ):
        assert found[title][0] is True, found[title]


@pytest.mark.gpu
def test_on_a_real_gpu():
    assert [check for check in check_tuning() if check[1] is False] == []
