"""Seeding every source of random numbers, and saving and restoring their states."""

from __future__ import annotations

import hashlib
import numbers
import random
from typing import Any

import numpy as np
import torch

from nbtrain.distributed.ranks import rank
from nbtrain.errors import ArgumentTypeError

# NumPy refuses a seed of more than 32 bits, and torch's CPU generator silently drops the rest.
_SEEDS = 2**32


def seed_everything(seed: int, *, per_rank: bool = False) -> int:
    """Seed `random`, NumPy, and torch on every device, and return the seed that they were given.

    `per_rank` gives each rank a stream of its own. A seed outside 0 to 2**32 - 1 is hashed into that range.

    seed_everything(0, per_rank=True)
    """
    if isinstance(seed, bool) or not isinstance(seed, numbers.Integral):
        raise ArgumentTypeError(f"seed={seed!r}; pass a whole number")
    value = int(seed)
    if per_rank or not 0 <= value < _SEEDS:
        # Hashed first, as plain seed + rank would give rank 1 the stream of the next seed's rank 0.
        digest = hashlib.sha256(hex(value).encode()).digest()
        value = (int.from_bytes(digest, "big") + (rank() if per_rank else 0)) % _SEEDS
    random.seed(value)
    np.random.seed(value)
    # This covers the devices too, and CUDA only once something else starts it.
    torch.manual_seed(value)
    return value


def random_state() -> dict[str, Any]:
    """The states of this process's generators, as plain data."""
    numpy: dict[str, Any] = dict(np.random.get_state(legacy=False))
    # With no array in it, a plain `torch.load` can read the checkpoint too.
    numpy["state"] = {key: np.asarray(value, object).tolist() for key, value in numpy["state"].items()}
    state = {"python": random.getstate(), "numpy": numpy, "cpu": torch.get_rng_state()}
    if torch.cuda.is_initialized():
        state["cuda"] = torch.cuda.get_rng_state()
        # A model may be on a GPU that is not the current one. The key is part of the file format.
        state["cards"] = [generator.get_state() for generator in torch.cuda.default_generators]
    if torch.backends.mps.is_available():
        state["mps"] = torch.mps.get_rng_state()
    return state


def set_random_state(state: dict[str, Any]) -> None:
    """Undo everything drawn since `random_state()`. A kind of device that is not here is skipped."""
    random.setstate(state["python"])
    np.random.set_state(state["numpy"])
    torch.set_rng_state(state["cpu"])
    if "cuda" in state and torch.cuda.device_count():
        # Until CUDA starts, torch would only queue the state, and later apply an earlier seed on top of it.
        torch.cuda.init()  # type: ignore[no-untyped-call, unused-ignore]
        for generator, saved in zip(torch.cuda.default_generators, state.get("cards", ()), strict=False):
            generator.set_state(saved)
        # Last, as this rank may have had another current GPU when it saved.
        torch.cuda.set_rng_state(state["cuda"])
    if "mps" in state and torch.backends.mps.is_available():
        torch.mps.set_rng_state(state["mps"])
