import random

import numpy as np
import pytest
import torch

from nbtrain import NbtrainError
from nbtrain.train import seed_everything
from tests.jobs.support import spawn


def draws(seed, **options):
    seed_everything(seed, **options)
    return random.random(), np.random.rand(), torch.rand(()).item()


def all_differ(results):
    return all(len(set(source)) == len(results) for source in zip(*results, strict=True))


def test_a_small_seed_is_used_as_it_is():
    generator = torch.Generator().manual_seed(7)
    by_hand = (
        random.Random(7).random(),
        np.random.RandomState(7).rand(),
        torch.rand((), generator=generator).item(),
    )
    assert draws(np.int64(7)) == by_hand


def test_large_and_negative_seeds_repeat_and_differ():
    seeds = [0, 1, -1, 2**32, 2**32 + 1, 2**64, 10**30]
    assert all_differ([draws(seed) for seed in seeds])
    assert draws(10**30) == draws(10**30)


def test_no_two_pairs_of_seed_and_rank_share_a_stream():
    first, second = spawn(lambda: [draws(0), draws(0, per_rank=True), draws(1, per_rank=True)]).results
    assert first[0] == second[0]
    assert all_differ(first[1:] + second[1:])


def test_devices_are_seeded_without_starting_cuda(card, monkeypatch):
    seeds = []
    monkeypatch.setattr(torch.cuda, "manual_seed_all", seeds.append)
    assert [seed_everything(3)] == seeds
    assert not card.started


@pytest.mark.parametrize("seed", [None, 1.5, "7"])
def test_a_seed_must_be_whole(seed):
    with pytest.raises(NbtrainError, match="whole number"):
        seed_everything(seed)
