"""Puts the simulated GPU in place, and takes it out again."""

import contextlib
import importlib

import pytest

from nbtrain.devices import clock, cuda, selection
from tests.simulated.card import Card
from tests.simulated.cuda_api import cuda_stand_ins
from tests.simulated.mps_api import mps_stand_ins
from tests.simulated.nvml_api import nvml_stand_ins
from tests.simulated.tensors import tensor_stand_ins


@contextlib.contextmanager
def simulated_card(count=2, kind="cuda"):
    # Optimizers import this on first use, and it must not take the stand-ins for torch's own functions.
    importlib.import_module("torch._dynamo")
    card = Card(count, kind)
    if kind == "cuda":
        stand_ins = (*cuda_stand_ins(card), *nvml_stand_ins(card), *card.cupti.stand_ins())
    else:
        stand_ins = mps_stand_ins(card)
    with pytest.MonkeyPatch.context() as patch:
        for owner, name, value in (*stand_ins, *tensor_stand_ins(card)):
            patch.setattr(owner, name, value, raising=False)
        patch.setattr(clock, "now", card.now)
        patch.setattr(cuda.Cupti, "attached", False)
        selection._gpu.cache_clear()
        try:
            with card.this_thread():
                yield card
        finally:
            selection._gpu.cache_clear()
