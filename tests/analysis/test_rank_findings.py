"""The rules about a job's ranks, on synthetic runs."""

import numpy as np
import pytest

from tests.analysis.reading import kinds, top
from tests.records import A100, join_ranks, make_rank, make_record


def job(*phases):
    return join_ranks(*(make_rank(rank, phases=each) for rank, each in enumerate(phases)))


def replicas(*states, **options):
    shared = {"parameters": [4, 1000], "exchanges": True}
    return join_ranks(
        *(
            make_rank(rank, state={"replica": {**shared, **each}}, **options)
            for rank, each in enumerate(states)
        )
    )


@pytest.mark.parametrize(("phase", "usual"), [("data", 1), ("forward", 6), ("backward", 10), ("other", 0.9)])
def test_a_straggler_is_named_with_its_phase(phase, usual):
    waiting = {"comm": 31}
    finding = top(job(waiting, waiting, {"comm": 1, phase: usual + 30}, waiting), "straggler")
    assert (finding.rank, finding.evidence["phase"]) == (2, phase)
    assert finding.gain_ms == pytest.approx(30, rel=0.05)


def test_without_comm_the_rank_with_the_longest_backward_is_the_one_that_waits():
    finding = top(job({"backward": 40}, {"forward": 36}), "straggler")
    assert (finding.rank, finding.evidence["phase"]) == (1, "forward")


def test_a_slow_rank_that_nobody_waits_for_is_no_straggler():
    assert kinds(job({}, {"forward": 36})) == []


def test_ranks_that_take_turns_at_being_late_are_no_stragglers():
    first = 30.0 * (np.arange(200) < 100)
    assert (
        kinds(job({"forward": 6 + first, "comm": 30 - first}, {"forward": 36 - first, "comm": first})) == []
    )


def test_ranks_that_exchange_nothing_are_told_to_wrap_the_model():
    assert (
        "wrap_ddp"
        in top(replicas({"exchanges": False}, {"exchanges": False}), "no_gradient_sync", "critical").advice
    )


def test_equal_gradients_from_different_data_are_synchronised():
    states = [{"exchanges": False, "samples": [rank]} for rank in range(2)]
    assert kinds(replicas(*states, columns={"grad_norm": 1.5})) == []


def test_different_models_are_not_expected_to_agree():
    assert kinds(replicas({"exchanges": False}, {"exchanges": False, "parameters": [2, 10]})) == []


def samples(seed, population, *, replace=False, offset=0):
    return {"samples": (offset + np.random.default_rng(seed).choice(population, 512, replace)).tolist()}


def test_identical_batches_are_unsharded():
    finding = top(replicas(samples(0, 10**6), samples(0, 10**6)), "unsharded_data")
    assert finding.evidence["identical_batches"]
    assert "DistributedSampler" in finding.advice


def test_a_whole_dataset_shuffled_by_each_rank_is_unsharded():
    assert not top(replicas(samples(0, 5000), samples(1, 5000)), "unsharded_data").evidence[
        "identical_batches"
    ]


def test_shards_duplicates_and_split_models_are_not_accused():
    assert kinds(replicas(samples(0, 5000), samples(1, 5000, offset=5000))) == []
    assert kinds(replicas(samples(0, 2000, replace=True), samples(1, 2000, replace=True))) == []
    assert kinds(replicas({"samples": [7] * 64}, {"samples": [7] * 64})) == []
    assert kinds(replicas(*[{**samples(0, 5000), "split_model": True}] * 2)) == []


def test_ranks_on_one_card_are_found_by_its_uuid():
    one_card = {"device": {**A100, "id": "cuda:0", "uuid": "GPU-1"}}
    assert top(make_record(cuda=True, ranks=3, state=one_card), "shared_device").evidence["ranks"] == [
        0,
        1,
        2,
    ]
    own = [{"device": {**A100, "id": "cuda:0", "uuid": f"GPU-{rank}"}} for rank in range(2)]
    assert kinds(join_ranks(*(make_rank(rank, cuda=True, state=own[rank]) for rank in range(2)))) == []


def test_a_card_that_was_shared_on_request_is_only_noted():
    state = {"device": {**A100, "id": "cuda:0", "uuid": "GPU-1"}, "replica": {"given_device": "cuda:0"}}
    top(make_record(cuda=True, ranks=2, state=state), "shared_device", "info")
