import errno
import math
from unittest import mock

import pytest
import torch
import torch.distributed as dist
from torch.utils.data import DistributedSampler

from nbtrain import NbtrainError, distributed
from nbtrain.distributed.collectives import gather_objects
from tests.jobs.support import spawn


def message_of(call):
    with pytest.raises(NbtrainError) as caught:
        call()
    return str(caught.value)


def test_alone_every_call_gives_back_what_it_got(tmp_path):
    distributed.barrier()
    assert distributed.broadcast({"a": 1}) == {"a": 1}
    assert distributed.all_reduce_mean(3) == 3.0
    assert math.isnan(distributed.all_reduce_mean(3, weight=0))
    means = distributed.all_reduce_mean({"n": torch.tensor([1, 2]), "x": torch.ones((), requires_grad=True)})
    assert means["n"].tolist() == [1.0, 2.0]
    assert means["n"].is_floating_point()
    assert not means["x"].requires_grad
    assert distributed.gather(torch.tensor(7)).tolist() == [7]
    assert distributed.gather(torch.arange(4), interleave=True, total=3).tolist() == [0, 1, 2]
    assert torch.load(distributed.save_on_main([1], tmp_path / "new" / "x.pt")) == [1]


@pytest.mark.parametrize(
    ("call", "words"),
    [
        (lambda: distributed.broadcast(1, src=1), "src=1"),
        (lambda: distributed.all_reduce_mean({"loss": "low"}), "'loss' is str"),
        (lambda: distributed.all_reduce_mean(1.0, weight=-1), "weight=-1"),
        (lambda: distributed.gather([1, 2]), "pass a tensor"),
        (lambda: distributed.gather(torch.ones(2), total=3), "total=3"),
    ],
)
def test_bad_arguments_are_named(call, words):
    assert words in message_of(call)


def test_a_full_disk_leaves_the_old_file_and_nothing_else(tmp_path):
    path = distributed.save_on_main("old", tmp_path / "x.pt")
    with mock.patch("os.fsync", side_effect=OSError(errno.ENOSPC, "No space left on device")):
        assert "No space left" in message_of(lambda: distributed.save_on_main("new", path))
    assert torch.load(path) == "old"
    assert list(tmp_path.iterdir()) == [path]


def means():
    rank = distributed.rank()
    both = {"a": rank, "b": torch.tensor([rank, 3])}
    with mock.patch.object(dist, "all_reduce", wraps=dist.all_reduce) as counted:
        of_dict = distributed.all_reduce_mean(dict(reversed(both.items())) if rank else both)
    return {
        "dict": (of_dict["a"], of_dict["b"].tolist(), both["b"].tolist() == [rank, 3], counted.call_count),
        "ints": distributed.all_reduce_mean(rank + 1),
        "weighted": distributed.all_reduce_mean([1.0, 5.0][rank], weight=[3, torch.tensor(1)][rank]),
        "empty rank": distributed.all_reduce_mean([2.0, math.nan][rank], weight=1 - rank),
        "half": distributed.all_reduce_mean(torch.tensor(60000.0).half(), weight=100).item(),
        "other keys": "same keys" in message_of(lambda: distributed.all_reduce_mean({f"k{rank}": 1})),
    }


def test_means_over_two_ranks():
    expected = {
        "dict": (0.5, [0.5, 3.0], True, 1),
        "ints": 1.5,
        "weighted": 2.0,
        "empty rank": 2.0,
        "half": 60000.0,
        "other keys": True,
    }
    assert spawn(means).results == [expected, expected]


def exchanges():
    rank, gather = distributed.rank(), distributed.gather
    sampled = torch.tensor(list(DistributedSampler(range(5), shuffle=False)))
    return {
        "0-d": gather(torch.tensor(rank)).tolist(),
        "unequal": gather(torch.arange(3 - 2 * rank) + 10 * rank).tolist(),
        "unequal in turn": gather(torch.arange(3 - 2 * rank) + 10 * rank, interleave=True).tolist(),
        "sampler": gather(sampled, interleave=True, total=5).tolist(),
        "one empty": gather(torch.tensor([]) if rank == 0 else torch.eye(2, dtype=torch.bool).T).tolist(),
        "all empty": tuple(gather(torch.zeros(0, 3)).shape),
        "clash": "rank 1: [2, 2]" in message_of(lambda: gather(torch.zeros(2, rank + 1))),
        "tensor": distributed.broadcast(
            torch.arange(4).view(2, 2).T.short() if rank else None, src=1
        ).tolist(),
        "0-d tensor": distributed.broadcast(torch.tensor(rank + 0.5)).item(),
        "object": distributed.broadcast({"from": rank}),
        "long": [len(text) for text in gather_objects("x" * 9000 * rank)],
    }


def test_gather_and_broadcast_over_two_ranks():
    expected = {
        "0-d": [0, 1],
        "unequal": [0, 1, 2, 10],
        "unequal in turn": [0, 10, 1, 2],
        "sampler": [0, 1, 2, 3, 4],
        "one empty": [[True, False], [False, True]],
        "all empty": (0, 3),
        "clash": True,
        "tensor": [[0, 2], [1, 3]],
        "0-d tensor": 0.5,
        "object": {"from": 0},
        "long": [0, 9000],
    }
    assert spawn(exchanges).results == [expected, expected]


def save_and_read(folder):
    path = distributed.save_on_main(torch.full((1_000_000,), distributed.rank() + 1.0), folder / "x.pt")
    return torch.load(path).mean().item(), message_of(lambda: distributed.save_on_main(1, path / "below"))


def test_every_rank_can_read_the_file_at_once_and_hears_of_a_failure(tmp_path):
    for mean, failure in spawn(save_and_read, args=(tmp_path,)).results:
        assert mean == 1.0
        assert "could not save" in failure


def gradient(group=None):
    model = distributed.wrap_ddp(torch.nn.Linear(1, 1), group)
    assert distributed.wrap_ddp(model, group) is model
    model(torch.tensor([float(distributed.rank())])).backward()
    return model.module.weight.grad.item()


def in_a_subgroup():
    group = distributed.new_group([1, 2])
    distributed.barrier(group)
    if distributed.rank() == 0:
        return distributed.is_main(group), message_of(lambda: distributed.all_reduce_mean(1, group=group))
    rank = distributed.rank()
    return (
        distributed.rank(group),
        distributed.world_size(group),
        distributed.broadcast(rank, group=group),
        distributed.all_reduce_mean(rank, group=group),
        distributed.gather(torch.tensor(rank), group=group).tolist(),
        gradient(group),
    )


def test_a_subgroup_leaves_the_other_ranks_out():
    (is_main, refusal), *members = spawn(in_a_subgroup, 3).results
    assert not is_main
    assert "rank 0 is not in this group" in refusal
    assert members == [(0, 2, 1, 1.5, [1, 2], 1.5), (1, 2, 1, 1.5, [1, 2], 1.5)]


@pytest.mark.parametrize("starter", ["nbtrain", "other code"])
def test_gradients_synchronise_whoever_started_the_group_and_a_second_init_is_harmless(starter):
    def work():
        assert not distributed.is_initialized()
        distributed.init() if starter == "nbtrain" else dist.init_process_group("gloo")
        world = dist.group.WORLD
        return str(distributed.init()), dist.group.WORLD is world, gradient()

    assert spawn(work, init_group=False).results == [("cpu", True, 0.5)] * 2
