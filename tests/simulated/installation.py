"""Puts the simulated card in place, and takes it out again."""

import contextlib
import importlib

import pytest

from nbtrain.devices import clock, selection
from tests.simulated.card import Card
from tests.simulated.cuda_api import cuda_stand_ins
from tests.simulated.nvml_api import nvml_stand_ins
from tests.simulated.tensors import tensor_stand_ins


@contextlib.contextmanager
def simulated_card(count=2):
    # Optimizers import this on first use, and it must not take the stand-ins for torch's own functions.
    importlib.import_module("torch._dynamo")
    card = Card(count)
    with pytest.MonkeyPatch.context() as patch:
        for owner, name, value in (*cuda_stand_ins(card), *nvml_stand_ins(card), *tensor_stand_ins(card)):
            patch.setattr(owner, name, value, raising=False)
        patch.setattr(clock, "now", card.now)
        selection._card.cache_clear()
        try:
            with card.this_thread():
                yield card
        finally:
            selection._card.cache_clear()
