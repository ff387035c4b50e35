"""`bench` on a virtual clock, where every figure is known."""

import itertools
import pickle

import pytest
import torch

import nbtrain
from nbtrain import NbtrainError, bench


def test_a_kernel_is_timed_by_the_card_and_its_launch_by_the_host(card):
    def call():
        card.host(0.5)
        card.kernel(8)

    result = bench(call)
    assert (result.median_ms, result.iqr_ms) == (8, 0)
    assert (result.first_ms, result.host_ms) == pytest.approx((8.5, 0.5))
    assert (result.device, result.time_source) == ("cuda:0", "CUDA events")
    assert 400 <= sum(result.samples_ms) <= 600


def test_there_is_no_sync_between_repeats(card):
    syncs = []

    def call():
        card.kernel(1)
        syncs.append(card.syncs)

    assert len(bench(call, warmup=2, repeat=5000).samples_ms) == 5000
    assert len(syncs) == 1 + 2 + 5000
    assert len(set(syncs[3:])) == 1


def test_a_slow_first_call_is_kept_apart_and_does_not_shrink_the_sample(card):
    costs = itertools.chain([30_000], itertools.repeat(5))
    result = bench(lambda: card.host(next(costs)))
    assert (result.first_ms, result.median_ms) == pytest.approx((30_000, 5))
    assert len(result.samples_ms) == 100
    assert (result.device, result.time_source, card.started) == ("cpu", "host clock", False)


def test_a_slow_function_is_called_only_a_few_times(card):
    result = bench(lambda: card.host(10_000))
    assert (result.warmup, len(result.samples_ms)) == (1, 3)


def test_the_median_and_the_spread(card):
    costs = iter([9, 1, 2, 3, 4, 50])
    result = bench(lambda: card.kernel(next(costs)), warmup=0, repeat=5)
    assert (result.samples_ms, result.median_ms, result.iqr_ms) == ([1, 2, 3, 4, 50], 3, 2)


def test_the_peak_is_one_calls_and_no_result_is_kept(card):
    weights = card.allocate(1 << 20)
    result = bench(lambda: card.allocate(100 << 20), repeat=3)
    assert (result.peak_bytes, result.peak_increase_bytes) == (weights.numel() + (100 << 20), 100 << 20)


def test_the_busy_card_is_found(card):
    card.kernel(1, "cuda:0")
    result = bench(lambda: card.kernel(4, "cuda:1"), repeat=5)
    assert (result.device, result.median_ms) == ("cuda:1", 4)


def test_work_on_an_unjoined_stream_is_pointed_out(card):
    side = torch.cuda.Stream()

    def call():
        with torch.cuda.stream(side):
            card.kernel(20)

    assert "20.0 ms until all GPU work was done" in repr(bench(call, repeat=5))


def test_naming_a_card_does_not_start_it(card):
    result = bench(lambda: card.host(2), device="cuda", repeat=3)
    assert (result.median_ms, result.time_source, card.started) == (pytest.approx(2), "host clock", False)


def test_an_error_passes_through_and_leaves_nothing_patched(card):
    reader, calls = torch._C._cuda_memoryStats, itertools.count()

    def call():
        card.kernel(1)
        if next(calls) == 3:
            raise KeyError("mine")

    with pytest.raises(KeyError, match="mine"):
        bench(call, warmup=0, repeat=10)
    assert torch._C._cuda_memoryStats is reader


@pytest.mark.parametrize(
    ("options", "words"),
    [
        ({"repeat": 0}, "repeat=0"),
        ({"warmup": -1}, "warmup=-1"),
        ({"repeat": 2.5}, "repeat=2.5"),
        ({"device": "tpu"}, "tpu"),
        ({"fn": torch.ones(1)}, "got a Tensor"),
    ],
)
def test_bad_arguments_are_named(options, words):
    with pytest.raises(NbtrainError, match=words):
        bench(**{"fn": lambda: pytest.fail("it ran"), **options})


def test_it_prints_itself_and_pickles():
    def matmul():
        return torch.ones(8, 8) @ torch.ones(8, 8)

    result = pickle.loads(pickle.dumps(bench(matmul, warmup=1, repeat=1)))
    assert repr(result).startswith("matmul: ")
    assert "1 call (host clock)" in repr(result)
    assert "process RSS" in result._repr_html_()
    assert "<script>" not in nbtrain.Benchmark(**{**vars(result), "name": "<script>"})._repr_html_()
