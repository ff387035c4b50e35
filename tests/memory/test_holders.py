"""`holders` finds tensors wherever they are kept, and counts each storage once."""

import dataclasses
import weakref

import pytest
import torch
from torch import nn
from torch.utils.checkpoint import checkpoint
from torch.utils.data import DataLoader, TensorDataset

from nbtrain import NbtrainError, holders, memory_status
from nbtrain.memory.holding import is_out_of_memory, largest_holders

needs_raw_graphs = pytest.mark.skipif(
    not hasattr(torch._C._autograd.SavedTensor, "data"), reason="this torch cannot show saved tensors"
)


def blob(nbytes):
    return torch.empty(nbytes, dtype=torch.uint8)


def sizes(**namespace):
    table = holders(namespace)
    return dict(zip(table["name"], table["bytes"], strict=True))


def test_shared_storage_counts_once_and_a_view_holds_all_of_it():
    whole = blob(4000)
    table = holders({"corner": whole[:1], "whole": whole, "both": [whole, blob(7)]})
    assert table.to_numpy().tolist() == [
        ["corner", "tensor", "cpu", 4000, "whole, both"],
        ["both", "container", "cpu", 7, ""],
    ]


def test_weights_and_gradients_are_the_models_and_moments_the_optimizers():
    model = nn.Linear(100, 10, bias=False)
    optimizer = torch.optim.Adam(model.parameters())
    model(torch.ones(100)).sum().backward()
    optimizer.step()
    assert sizes(optimizer=optimizer, weight=model.weight, model=model) == {"model": 8000, "optimizer": 8004}


def test_containers_objects_closures_generators_and_loaders_are_searched():
    @dataclasses.dataclass(slots=True)
    class Batch:
        x: object

    def closure(x):
        return lambda: x

    def generator(x):
        yield x

    cycle = {"deep": [(blob(1),)]}
    cycle["self"] = cycle
    found = sizes(
        cycle=cycle,
        batch=Batch(blob(2)),
        closure=closure(blob(3)),
        generator=generator(blob(4)),
        loader=DataLoader(TensorDataset(blob(5))),
        storage=blob(6).untyped_storage(),
    )
    assert found == {"cycle": 1, "batch": 2, "closure": 3, "generator": 4, "loader": 5, "storage": 6}


def test_odd_tensors_hold_what_they_really_hold_and_no_user_code_runs():
    class Touchy:
        def __getattribute__(self, name):
            pytest.fail(f"asked for {name}")

    found = sizes(
        sparse=torch.eye(10).to_sparse(),
        meta=torch.empty(99, device="meta"),
        lazy=nn.LazyLinear(3),
        expanded=blob(1).expand(1000),
        touchy=Touchy(),
        module=torch,
    )
    assert found == {"sparse": 10 * (16 + 4), "expanded": 1}


@needs_raw_graphs
def test_a_loss_holds_its_graphs_activations_until_backward():
    weight = torch.ones(1000, requires_grad=True)
    loss = weight.exp().sum()
    assert sizes(weight=weight, loss=loss)["loss"] == 4004
    loss.backward()
    assert sizes(weight=weight, loss=loss) == {"weight": 8000, "loss": 4}


def test_a_checkpointed_graph_is_not_recomputed():
    calls = []
    loss = checkpoint(
        lambda x: calls.append(1) or x.exp(), torch.ones(9, requires_grad=True), use_reentrant=False
    )
    sizes(loss=loss)
    assert calls == [1]


def test_devices_are_told_apart_without_a_sync(card):
    namespace = {"mixed": [blob(1), card.allocate(2), card.allocate(3, "cuda:1")]}
    assert holders(namespace)["device"].tolist() == ["cuda:1", "cuda:0", "cpu"]
    assert holders(namespace, device="cuda")["bytes"].tolist() == [3, 2]
    assert holders(namespace, device=1)["bytes"].tolist() == [3]
    assert card.syncs == 0


def test_nothing_found_is_an_empty_table_and_bad_arguments_are_named():
    assert holders({})["bytes"].sum() == 0
    with pytest.raises(NbtrainError, match="namespace is a Linear"):
        holders(nn.Linear(1, 1))
    with pytest.raises(NbtrainError, match="'gpu'"):
        holders({}, device="gpu")


def test_running_out_of_memory_names_the_frames_tensors_and_keeps_none(card):
    def forward():
        activations, dataset = card.allocate(9 << 20), blob(99 << 20)
        card.allocate(card.gpus[0].total_bytes)
        return activations, dataset

    weights = card.allocate(1 << 20)
    alive = weakref.ref(weights)
    try:
        forward()
    except RuntimeError as error:
        found, recognised = largest_holders(error, limit=1), is_out_of_memory(error)
    assert recognised
    assert found == [
        {"name": "activations in forward()", "kind": "tensor", "device": "cuda:0", "bytes": 9 << 20}
    ]
    del weights
    assert alive() is None


def test_the_cpus_plain_error_is_recognised_and_others_are_not():
    with pytest.raises(RuntimeError) as caught:
        blob(1 << 60)
    assert is_out_of_memory(caught.value)
    assert is_out_of_memory(MemoryError())
    assert not is_out_of_memory(RuntimeError("CUDA error: an illegal memory access was encountered"))
    assert not is_out_of_memory(ValueError("out of memory"))


def test_the_status_lists_only_cards_in_use_and_starts_none(card):
    assert (memory_status().devices, card.started) == ({}, False)
    kept = card.allocate(30 << 20, "cuda:1")
    card.allocate(50 << 20, "cuda:1")
    status = memory_status()
    memory = status.devices["cuda:1"]
    assert (memory.allocated_bytes, memory.reserved_bytes) == (kept.numel(), 80 << 20)
    assert 0 < status.rss_bytes < status.total_bytes
    assert repr(status).startswith("cuda:1: 31.5 MB in tensors, 52.4 MB cached")
    assert (card.contexts, card.syncs) == ({1}, 0)
