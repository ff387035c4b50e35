"""Tensors reach the host later, with the value that they had, and without a wait."""

import weakref

import pytest
import torch

from nbtrain.devices import new_reader, reader


@pytest.mark.parametrize("dtype", [torch.float64, torch.float16, torch.bfloat16, torch.int64, torch.bool])
@pytest.mark.parametrize("device", ["cpu", "cuda"])
def test_any_real_dtype_and_layout_comes_back_as_floats(card, dtype, device):
    reading = new_reader()
    scalar = reading.read(torch.ones((), dtype=dtype, device=device))
    matrix = reading.read(torch.tensor([[1, 1], [0, 1]], dtype=dtype, device=device).T)
    reading.drain()
    assert (scalar.values, matrix.values) == ([1], [1, 0, 1, 1])
    assert {type(value) for value in scalar.values + matrix.values} == {float}


def test_the_value_is_the_one_at_the_call_and_costs_no_sync_and_no_memory(card):
    reading, total = new_reader(), torch.ones((), device="cuda", requires_grad=True) * 3
    alive, allocated = weakref.ref(total), torch.cuda.memory_allocated()
    card.kernel(10)
    later = reading.read(total)
    assert torch.cuda.memory_allocated() == allocated
    total.detach().zero_()
    del total
    reading.poll()
    assert (later.values, alive()) == (None, None)
    card.host(10)
    reading.poll()
    assert (later.values, card.syncs) == ([3], 0)


def test_each_stream_and_gpu_is_waited_for(card):
    reading = new_reader()
    with torch.cuda.stream(torch.cuda.Stream("cuda:1")):
        card.kernel(10)
        slow = reading.read(torch.full((), 5.0, device="cuda:1"))
    quick = reading.read(torch.full((), 6.0, device="cuda:0"))
    reading.poll()
    assert slow.values is None
    reading.drain()
    assert (slow.values, quick.values) == ([5], [6])


def test_the_buffer_is_reused_and_when_full_drops_values_instead_of_waiting(card, monkeypatch):
    monkeypatch.setattr(reader, "RING_BYTES", 160)
    reading, laters = new_reader(), []
    for number in range(100):
        card.kernel(2)
        laters.append(reading.read(torch.full((1 + number % 7,), number, dtype=torch.int32, device="cuda")))
        reading.poll()
        card.host(1 if number < 4 else 2)
    card.kernel(1000)
    stuck = [reading.read(torch.ones((), device="cuda")) for _ in range(30)]
    assert card.syncs == 0
    reading.drain()
    assert [later.values for later in laters] == [[number] * (1 + number % 7) for number in range(100)]
    assert (stuck[0].values, stuck[-1].values) == ([1], [])


def test_it_does_nothing_during_graph_capture(card):
    reading, value = new_reader(), torch.ones((), device="cuda")
    before = reading.read(value)
    with torch.cuda.graph(torch.cuda.CUDAGraph()):
        inside = reading.read(value)
        reading.poll()
        reading.drain()
    reading.drain()
    assert (before.values, inside.values, card.violations) == ([1], [], [])


def test_a_first_read_under_inference_mode_does_not_spoil_later_ones(card):
    reading = new_reader()
    with torch.inference_mode():
        first = reading.read(torch.ones((), device="cuda"))
    second = reading.read(torch.zeros((), device="cuda"))
    reading.drain()
    assert (first.values, second.values) == ([1], [0])


def test_a_device_without_events_is_fetched_in_one_batch_a_second(card, monkeypatch):
    monkeypatch.setattr(torch.Tensor, "is_cuda", property(lambda tensor: False))
    reading, value = new_reader(), torch.zeros(2, device="cuda")
    laters = [reading.read(value.add_(1)) for _ in range(3)]
    reading.poll()
    assert card.syncs == 0
    card.host(1001)
    reading.poll()
    assert ([later.values for later in laters], card.syncs) == ([[1, 1], [2, 2], [3, 3]], 1)
