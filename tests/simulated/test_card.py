"""The simulated GPU behaves as a real one is documented to."""

import copy

import pytest
import torch
from torch import nn
from torch.utils.data import DataLoader

from tests.simulated import Samples, Work, simulated_card


def train(device, make_optimizer, scaler=None):
    torch.manual_seed(0)
    model = nn.Sequential(nn.Linear(4, 8), nn.BatchNorm1d(8), nn.ReLU(), nn.Dropout(), nn.Linear(8, 3)).to(
        device
    )
    optimizer = make_optimizer(model.parameters())
    x, y = torch.randn(6, 4).to(device, non_blocking=True), torch.arange(6, device=device) % 3
    for _ in range(3):
        optimizer.zero_grad()
        loss = nn.functional.cross_entropy(model(x)[:, :3], y)
        loss.backward()
        nn.utils.clip_grad_norm_(model.parameters(), 1.0)
        optimizer.step()
    return model, loss


@pytest.mark.parametrize("options", [{"foreach": False}, {"foreach": True}, {"fused": True}])
def test_a_real_model_trains_to_the_same_loss_without_a_sync(options):
    def adam(parameters):
        return torch.optim.Adam(parameters, **options)

    expected = train("cpu", adam)[1].item()
    with simulated_card() as card:
        model, loss = train("cuda:1", adam)
        assert set(card.sync_log) == {"copy to the GPU"}
        assert card.syncs == len(model.state_dict())
        assert {p.grad.device for p in model.parameters()} == {torch.device("cuda:1")}
        assert copy.deepcopy(model)[1].running_mean.is_cuda
        assert card.contexts == {1}
        assert loss.item() == expected
    assert not torch.cuda.is_initialized()
    assert loss.device.type == "cpu"


@pytest.mark.parametrize(
    "read", [lambda t: t.item(), lambda t: t.cpu(), lambda t: t.tolist(), float, bool, int]
)
def test_a_host_read_waits_for_the_whole_stream(card, read):
    old = torch.ones((), device="cuda")
    began = card.now_ms
    card.kernel(50)
    assert card.now_ms == began
    read(old)
    assert (card.syncs, card.now_ms - began) == (1, 50)


def test_a_pinned_copy_arrives_only_when_the_stream_gets_there(card):
    host, value = torch.zeros(1, pin_memory=True), torch.ones(1, device="cuda")
    card.kernel(5)
    host.copy_(value, non_blocking=True)
    value += 1
    assert host.item() == 0
    card.host(5)
    assert (host.item(), card.syncs) == (1, 0)


def test_devices_cannot_be_mixed(card):
    with pytest.raises(RuntimeError, match="same device"):
        torch.ones(2, device="cuda") + torch.ones(2)
    with pytest.raises(RuntimeError, match="same device"):
        torch.stack([torch.ones((), device="cuda"), torch.tensor(1.0)])
    assert (torch.ones(2, device="cuda") * torch.tensor(2.0)).is_cuda


def test_events_span_idle_gaps_and_refuse_to_be_read_early(card):
    start, end = torch.cuda.Event(enable_timing=True), torch.cuda.Event(enable_timing=True)
    assert start.query()
    start.record()
    card.host(3)
    card.kernel(4)
    end.record()
    with pytest.raises(RuntimeError, match="completed"):
        start.elapsed_time(end)
    torch.cuda.synchronize()
    assert start.elapsed_time(end) == 7


def test_the_allocator_rounds_caches_retries_and_runs_out(card):
    card.gpus[0].total_bytes = 100 << 20
    small = card.allocate(1)
    card.allocate(60 << 20)
    assert (torch.cuda.memory_allocated(), torch.cuda.memory_reserved()) == (512, 62 << 20)
    card.allocate(80 << 20)
    assert torch.cuda.memory_stats()["num_alloc_retries"] == 1
    with pytest.raises(torch.OutOfMemoryError):
        card.allocate(200 << 20)
    del small
    assert torch.cuda.memory_allocated() == 0


def test_fragments_survive_emptying_the_cache(card):
    kept = card.fragment(1600 << 20)
    torch.cuda.empty_cache()
    assert (torch.cuda.memory_allocated(), torch.cuda.memory_reserved()) == (len(kept) * 2 << 20, 1600 << 20)


def test_a_query_breaks_a_capture(card):
    event, graph = torch.cuda.Event(), torch.cuda.CUDAGraph()
    with pytest.raises(RuntimeError, match="capture"), torch.cuda.graph(graph):
        event.query()
    assert card.violations == ["Event.query"]


def test_the_sync_debug_mode_names_the_calling_line(card):
    value = torch.ones((), device="cuda")
    torch.cuda.set_sync_debug_mode("warn")
    with pytest.warns(UserWarning, match="synchronizing") as caught:
        value.item()
    assert [warning.filename for warning in caught] == [__file__]


@pytest.mark.parametrize("workers", [0, 1])
def test_a_loader_and_a_scaler_run_on_the_queue(card, workers):
    model = nn.Sequential(nn.Linear(4, 1), Work(card, forward_ms=10, backward_ms=20)).cuda()
    optimizer, scaler = torch.optim.SGD(model.parameters(), lr=0.1), torch.amp.GradScaler("cuda")
    began = card.now_ms
    for x, y in DataLoader(Samples(card, 8), batch_size=4, num_workers=workers):
        scaler.scale((model(x.cuda()) - y.cuda()).square().mean()).backward()
        scaler.step(optimizer)
        scaler.update()
    assert card.now_ms - began == 60
