"""Collectives that take plain values, pick the right device, and work with no group."""

from __future__ import annotations

import math
import numbers
import pickle
import struct
import zlib
from collections.abc import Mapping
from typing import Any, NamedTuple, TypeVar, overload

import torch
import torch.distributed as dist
from torch import Tensor

from nbtrain.distributed.placement import device
from nbtrain.distributed.ranks import Group, has_peers, is_member, rank, world_size
from nbtrain.errors import ArgumentError, ArgumentTypeError

T = TypeVar("T")
_CPU = torch.device("cpu")
_SIZE = struct.Struct("<Q")
_FIRST_ATTEMPT_BYTES = 4096


class _Layout(NamedTuple):
    """What a peer must know to receive a tensor."""

    shape: tuple[int, ...]
    dtype: torch.dtype
    on_cpu: bool

    @classmethod
    def of(cls, tensor: Tensor) -> _Layout:
        return cls(tuple(tensor.shape), tensor.dtype, tensor.device.type == "cpu")


def backend_device(group: Group = None) -> torch.device:
    """Where a tensor must be for the group's backend to send it."""
    backend = str(dist.get_backend_config(group))
    if "nccl" in backend:
        # A group started with `device_id=` refuses any other GPU, and does not make its own the current one.
        bound = getattr(group or dist.group.WORLD, "bound_device_id", None)
        return bound or torch.device("cuda", torch.cuda.current_device())
    return _CPU if "cpu" in backend else torch.device(backend.partition(":")[0])


def gather_objects(value: T, group: Group = None) -> list[T]:
    """Every rank's small picklable value, by rank: one collective, or two if a value exceeds 4 kB."""
    if not has_peers(group):
        return [value]
    # `all_gather_object` always spends a collective on the sizes; here they go with the first attempt.
    payload = pickle.dumps(value)
    message = _SIZE.pack(len(payload)) + payload
    capacity = _FIRST_ATTEMPT_BYTES
    while True:
        local = torch.frombuffer(bytearray(message[:capacity].ljust(capacity, b"\0")), dtype=torch.uint8)
        local = local.to(backend_device(group))
        gathered = local.new_empty((world_size(group), capacity))
        dist.all_gather(list(gathered.unbind()), local, group=group)
        rows = [row.data for row in gathered.cpu().numpy()]
        needed = _SIZE.size + max(_SIZE.unpack_from(row)[0] for row in rows)
        if needed <= capacity:
            return [pickle.loads(row[_SIZE.size :]) for row in rows]
        capacity = needed


def _bytes_of(tensor: Tensor) -> Tensor:
    """A contiguous tensor's memory. Each backend lacks some dtypes, but all can send bytes."""
    return tensor.view(-1).view(torch.uint8)


def barrier(group: Group = None) -> None:
    """Wait until every rank, or every member of `group`, has come this far."""
    if is_member(group) and has_peers(group):
        target = backend_device(group)
        # Without `device_ids`, NCCL picks the GPU by global rank.
        dist.barrier(group=group, device_ids=[target.index] if target.type == "cuda" else None)


def broadcast(value: T, src: int = 0, group: Group = None) -> T:
    """The `value` of rank `src`, on every rank: a tensor or a small picklable object.

    The other ranks may pass anything, and what they pass is not changed. `src` counts within `group`.

    folder = distributed.broadcast(make_folder() if distributed.is_main() else None)
    """
    size = world_size(group) if has_peers(group) else 1
    if not 0 <= src < size:
        raise ArgumentError(f"src={src}, but the ranks here are 0 to {size - 1}; pass one of those")
    if size == 1:
        return value
    sending = rank(group) == src
    source = src if group is None else dist.get_global_rank(group, src)
    dense = isinstance(value, Tensor) and value.layout == torch.strided
    box: list[Any] = [_Layout.of(value) if isinstance(value, Tensor) and dense else value]
    dist.broadcast_object_list(box, src=source, group=group, device=backend_device(group))
    received = box[0]
    if isinstance(received, _Layout):
        buffer = torch.empty(received.shape, dtype=received.dtype, device=backend_device(group))
        if sending and isinstance(value, Tensor):
            buffer.copy_(value.detach())
        if buffer.numel():
            dist.broadcast(_bytes_of(buffer), src=source, group=group)
        home = value.device if isinstance(value, Tensor) else _CPU if received.on_cpu else device()
        received = buffer.to(home)
    return value if sending else received


@overload
def all_reduce_mean(value: Tensor, weight: float | Tensor = 1, group: Group = None) -> Tensor: ...
@overload
def all_reduce_mean(value: float, weight: float | Tensor = 1, group: Group = None) -> float: ...
@overload
def all_reduce_mean(
    value: Mapping[T, Any], weight: float | Tensor = 1, group: Group = None
) -> dict[T, Any]: ...
def all_reduce_mean(value: Any, weight: float | Tensor = 1, group: Group = None) -> Any:
    """The weighted mean over ranks of a number, a tensor, or a dict of them, in one collective.

    A number gives a float, and a tensor gives a new floating tensor on its device. A rank whose weight
    is 0 does not count; if none counts, the mean is NaN. All ranks must pass the same keys and shapes.

    means = distributed.all_reduce_mean({"loss": loss, "accuracy": 0.9}, weight=len(batch))
    """
    if not isinstance(value, Mapping):
        return all_reduce_mean({"value": value}, weight, group)["value"]
    for key, item in value.items():
        if item.is_complex() if isinstance(item, Tensor) else not isinstance(item, numbers.Real):
            raise ArgumentTypeError(f"{key!r} is {type(item).__name__}; pass real numbers or real tensors")
    if weight.numel() != 1 if isinstance(weight, Tensor) else not 0 <= weight < math.inf:
        raise ArgumentError(f"weight={weight!r}; pass one finite number, 0 or more")
    means = _mean_over_ranks(value, weight, group) if has_peers(group) else _mean_without_peers(value, weight)
    return {key: _like(means[key], item) for key, item in value.items()}


def _mean_without_peers(values: Mapping[Any, Any], weight: float | Tensor) -> dict[Any, Any]:
    def counted(item: Any) -> Any:
        if not isinstance(item, Tensor):
            return item if weight > 0 else math.nan
        if isinstance(weight, Tensor):
            return torch.where(weight.reshape(()).to(item.device) > 0, item.detach(), math.nan)
        return item.detach() * (1.0 if weight > 0 else math.nan)

    return {key: counted(item) for key, item in values.items()}


def _mean_over_ranks(values: Mapping[Any, Any], weight: float | Tensor, group: Group) -> dict[Any, Tensor]:
    target = backend_device(group)

    def flat(item: Any) -> Tensor:
        if isinstance(item, Tensor):
            # Two steps, because MPS has no float64.
            return item.detach().to(target).to(torch.float64).reshape(-1)
        return torch.full((1,), float(item), dtype=torch.float64, device=target)

    keys = sorted(values, key=str)
    parts = [flat(values[key]) for key in keys]
    share = flat(weight)
    signature = zlib.crc32(repr([str(key) for key in keys]).encode())
    # A rank with no samples often holds NaN, which times 0 would spoil the sum.
    weighted = [torch.where(share > 0, part * share, 0.0) for part in parts]
    buffer = torch.cat([flat(signature), share, *weighted])
    dist.all_reduce(buffer, group=group)
    if target == _CPU or not all(isinstance(item, Tensor) for item in values.values()):
        # Checking the keys needs a sync, so it is skipped when every value is a tensor on a GPU.
        buffer = buffer.cpu()
        if buffer[0].item() != signature * world_size(group):
            raise ArgumentError(
                f"rank {rank()} passed the keys {keys}, and another rank passed others; "
                "pass the same keys everywhere, or use nbtrain.train.Metrics"
            )
    return dict(zip(keys, (buffer[2:] / buffer[1]).split([len(part) for part in parts]), strict=True))


def _like(mean: Any, original: Any) -> Any:
    if not isinstance(original, Tensor):
        return float(mean)
    dtype = original.dtype if original.is_floating_point() else torch.get_default_dtype()
    return mean.reshape(original.shape).to(dtype).to(original.device)


def gather(
    tensor: Tensor, *, interleave: bool = False, total: int | None = None, group: Group = None
) -> Tensor:
    """Every rank's tensor, joined along the first dimension, on every rank. Lengths may differ.

    `interleave` takes one row from each rank in turn, which undoes a DistributedSampler's split.
    `total` keeps that many rows, which then drops the sampler's padding. No gradient flows back.

    predictions = distributed.gather(mine, interleave=True, total=len(dataset))
    """
    if not isinstance(tensor, Tensor):
        raise ArgumentTypeError(f"gather got {type(tensor).__name__}; pass a tensor")
    rows: Tensor = torch.atleast_1d(tensor.detach())
    if has_peers(group):
        rows = _gathered(rows, interleave, group).to(tensor.device)
    if total is not None and not 0 <= total <= len(rows):
        raise ArgumentError(f"total={total}, but the ranks hold {len(rows)} rows; pass at most that")
    return rows[:total]


def _gathered(rows: Tensor, interleave: bool, group: Group) -> Tensor:
    layouts = gather_objects(_Layout.of(rows), group)
    lengths = [layout.shape[0] for layout in layouts]
    # A rank with no rows often cannot know their shape, so it need not agree.
    longest = layouts[lengths.index(max(lengths))]
    if any(
        one.shape[0] and (one.shape[1:], one.dtype) != (longest.shape[1:], longest.dtype) for one in layouts
    ):
        found = ", ".join(f"rank {at}: {list(one.shape)} {one.dtype}" for at, one in enumerate(layouts))
        raise ArgumentError(f"gather needs one dtype, and shapes that differ only in length; got {found}")
    target = backend_device(group)
    local = torch.zeros(longest.shape, dtype=longest.dtype, device=target)
    if len(rows):
        local[: len(rows)] = rows
    gathered = local.new_empty((len(layouts), *local.shape))
    if local.numel():
        dist.all_gather([_bytes_of(part) for part in gathered], _bytes_of(local), group=group)
    real = torch.arange(len(local), device=target) < torch.tensor(lengths, device=target)[:, None]
    return gathered.transpose(0, 1)[real.T] if interleave else gathered[real]
