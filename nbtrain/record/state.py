"""What a run knows beside its tables. All of it is plain JSON."""

from __future__ import annotations

from typing import Any, Literal, TypedDict

Status = Literal["running", "finished", "failed", "interrupted", "incomplete"]


BUFFER_BROADCAST = "DDP's broadcast of buffers"


def is_rss(memory_source: str | None) -> bool:
    """Whether memory was read as the process's resident set, which holds more than tensors and is noisy."""
    return "RSS" in (memory_source or "")


class Wait(TypedDict, total=False):
    """Where a rank was when its job hung."""

    rank: int
    call: str | None  # "barrier", "backward", BUFFER_BROADCAST, ...; None if the rank had returned
    location: str
    since: float  # Unix time
    unused: list[str]  # parameters whose gradients DDP still waited for


class Baseline(TypedDict):
    """What a run keeps of the earlier one that it was started against."""

    name: str
    curves: dict[str, list[list[float]]]  # name: [steps, values], thinned
    clock: list[list[float]]  # [steps, seconds], both since the end of warm-up; empty for a very short run
    step_ms: float | None  # the typical step
    samples: float | None  # in a step, over all ranks


class Meta(TypedDict, total=False):
    """What all ranks of a run share."""

    name: str | None
    created: float  # Unix time
    world_size: int
    options: dict[str, Any]  # sync, memory, grad_norms and the deep dives, as given to `profile`
    config: dict[str, Any]  # `profile(config=...)`, with secrets removed
    environment: dict[str, Any]
    notes: list[str]  # said about the whole job
    waits: list[Wait]  # of a job that hung
    baseline: Baseline


class DeviceInfo(TypedDict, total=False):
    id: str  # "cpu", "cuda:0" or "mps"
    name: str  # "NVIDIA H100 80GB HBM3", or the processor's name
    uuid: str
    host: str
    capability: list[int]  # CUDA only: [major, minor]
    total_bytes: int  # the GPU's memory, or what the process may use of the machine's
    cores: int  # CPU cores that this process may use


class Definition(TypedDict):
    """The statement of the user's that built something."""

    location: str  # "cell 2, line 4"
    code: str  # on one line; empty if that would be very long


class LoaderInfo(TypedDict, total=False):
    location: str  # "cell 3, line 7": where it was first iterated
    definition: Definition  # only where the source leaves no doubt
    training: bool  # one of its batches was backpropagated
    length: int | None
    batch_size: int | None
    num_workers: int
    pin_memory: bool
    persistent_workers: bool
    prefetch_factor: int | None
    sampler: str  # class name
    dataset: str  # class name


class LoadingInfo(TypedDict, total=False):
    """What `data=True` saw inside one DataLoader. Times are totals over all its workers."""

    loader: LoaderInfo
    style: str  # of the dataset: "map", "iterable", or "batched" where it has `__getitems__`
    batches: int
    loads: int  # calls into the dataset: samples, or batches where it is batched
    traced_loads: int
    load_ms: float  # in the dataset and the collate function
    collate_ms: float
    wait_ms: float  # the part of `load_ms` that was blocked, as on a disk, the network or a lock
    core_wait_ms: (
        float  # likewise, waiting for a free core; where the system does not say, it is in `wait_ms`
    )
    sample_ms: float  # the median sample
    tracing_ms: float  # about what tracing cost, which is in no other figure


class ModelInfo(TypedDict, total=False):
    name: str  # class name, under any DDP or compile wrapper
    variable: str  # the user's own name for it
    parameters: int
    trainable: int  # the most that were, at any time
    dtype: str  # of the first parameter: "float32"
    autocast: str | None  # the first autocast dtype that it ran under
    matmul_precision: str  # torch's setting for float32 when it first ran
    compiled: bool
    wrapper: str | None  # "DistributedDataParallel", "DataParallel", ...


class OptimizerInfo(TypedDict, total=False):
    name: str  # class name
    variable: str  # the user's own name for it
    stage: int
    index: int  # 0 for the one whose values are `loss`, `grad_norm` and `lr`; 1 for `loss/1`, and so on
    models: list[int]  # those that it trains, as positions in `RankState.models`
    float16: bool  # it updates float16 weights; otherwise missing
    settings: dict[str, Any]  # of its first parameter group: lr, weight_decay, betas, fused, ...


class CopyInfo(TypedDict):
    """A line that copies batches to the GPU, from a few samples."""

    location: str
    code: str
    bytes: int  # for one batch
    ms: float  # likewise, on the GPU's timeline
    pinned: bool
    count: int  # of the run's batches, about how many it copied


class FailedBatch(TypedDict, total=False):
    """The model's inputs when memory ran out."""

    names: list[str]  # "" for one that has none
    shapes: list[list[int]]
    usual_shapes: list[list[int]]  # of the median batch among those that were sampled before
    largest_shapes: list[list[int]]
    indices: list[int]  # in the dataset
    longest: list[int]  # those that the others were padded for


class ErrorInfo(TypedDict, total=False):
    type: str
    message: str
    step: int | None
    phase: str
    outside_steps: bool  # it failed after an epoch or a save, with no batch under way
    location: str  # the user's line that failed, or that a job's rank was at, as in "cell 3, line 7"
    code: str  # that line
    out_of_memory: bool
    waiting_since: float  # Unix time, of a rank that hung in a collective
    unused_parameters: list[str]  # DDP raised because these got no gradient
    holders: list[dict[str, Any]]  # after running out of memory: name, kind, device, bytes
    batch: FailedBatch  # likewise


class Recompile(TypedDict, total=False):
    location: str  # of the compiled function
    reason: str  # the guard that failed, in torch's words


class ReplicaInfo(TypedDict, total=False):
    """What a rank of a job saw that tells data parallelism done right from done wrong."""

    samples: list[int]  # hashes of the first training samples, in order, all from one pass over the data
    parameters: list[int]  # tensors and elements that the first optimizer updates
    given_device: str  # the one that `spawn` chose for this rank
    split_model: bool  # ranks seem to work on one batch together: tensor or pipeline parallelism
    exchanges: bool  # something larger than a metric went between the ranks while they trained


class DiveInfo(TypedDict, total=False):
    """How a deep dive's table was measured."""

    turn: int  # the number of its sampling window, in the table `turns`
    steps: int  # how many it averages; 0 where it saw no loop, and holds totals
    steady: bool  # they came after warm-up
    own_ms: float  # the dive's own bookkeeping during that window
    missing: str  # why there is no table, in a sentence
    remarks: list[str]  # what the table lacks, in sentences
    flops: float  # of one step
    # `peak_parts` is from the moment that memory ran out: the `operation`, `module` and `location`, if known.
    failed_in: dict[str, str]


class RankState(TypedDict, total=False):
    """One rank's facts. Readers must expect any key to be missing."""

    status: Status
    started: float  # Unix time at which `start_s` is 0
    wall_ms: float  # so far, while running
    before_ms: float  # before the first step
    after_ms: float  # after the last step
    peak_bytes: int  # of the whole profile
    start_bytes: int
    device: DeviceInfo
    time_source: str  # "CUDA events" or "host clock"
    memory_source: str  # "CUDA allocator", "process RSS", "tensor bytes", ...
    step_rule: Literal["batch", "backward", "update", "explicit"]
    total_steps: int  # how many are expected, whatever the first one's number; only when known
    epoch: int  # the current one, counted from 0 as in `steps`
    total_epochs: int  # only when known
    activity: str  # what a running loop is doing while no step ends, such as "validation"; otherwise missing
    clip_norm: float  # the threshold of the first optimizer's gradient clipping
    loaders: list[LoaderInfo]
    copies: list[CopyInfo]  # the slowest first
    host_phases_only: bool  # the device runs behind the host and has no timers, so steps are not split
    loading: list[LoadingInfo]
    models: list[ModelInfo]
    optimizers: list[str]  # class names, by index
    optimizer_details: list[OptimizerInfo]  # in the order of their first updates
    sharded_optimizers: list[int]  # those whose gradient norms are estimates; see `record.shards`
    no_gradient: list[str]  # parameters that are being optimized, yet had no gradient or only zeros
    # What the checks in `capture.checks` saw, mostly by the kind of finding that it supports.
    learning: dict[str, dict[str, Any]]
    schedules: dict[str, list[list[float]]]  # name: [steps, values] of the whole planned curve
    recompiles: list[Recompile]  # the first few
    replica: ReplicaInfo
    dives: dict[str, DiveInfo]  # by the name of the table
    error: ErrorInfo
    notes: list[str]  # what was turned off or is missing, in sentences
