"""Makes the `Survey`: what the loop's loaders, models and optimizers are, and where the user made them."""

from __future__ import annotations

import functools
import itertools
import sys
import weakref
from collections import defaultdict
from collections.abc import Callable, Iterator
from types import FrameType
from typing import Any

import numpy as np
import torch
from torch import nn
from torch.optim import Optimizer
from torch.utils.data import DataLoader, IterableDataset

from nbtrain import devices
from nbtrain.devices.machine import usable_cores
from nbtrain.devices.torch_compat.training import compiled_graph_count
from nbtrain.jobs.output.stacks import Frame
from nbtrain.session.run import Run
from nbtrain.tuning.survey import LoaderFacts, LoaderKey, ModelFacts, OptimizerFacts, Origin, Stack, Survey
from nbtrain.tuning.trial.hooks import Hooks
from nbtrain.tuning.trial.stopwatch import Stopwatch

_FRAMEWORKS = {
    "transformers.trainer": "transformers",
    "lightning.pytorch": "lightning",
    "pytorch_lightning": "lightning",
}
_CONVOLUTIONS = (nn.Conv1d, nn.Conv2d, nn.Conv3d, nn.ConvTranspose1d, nn.ConvTranspose2d, nn.ConvTranspose3d)
_PHASES = ("data", "forward", "backward", "optimizer", "other")
_BATCH_NAMES = ("batch_size", "batchsize", "batch", "bs", "micro_batch_size", "train_batch_size")
MAX_PASSES = 8
# Of the free memory of the machine, which other processes need too.
USABLE_MEMORY_SHARE = 0.8


def _frames() -> Iterator[FrameType]:
    """Innermost first, up to the trial's own."""
    frame: FrameType | None = sys._getframe(1)
    while frame is not None and frame.f_globals.get("__name__") != f"{__package__}.runner":
        yield frame
        frame = frame.f_back


def _place(frame: FrameType) -> Frame:
    return Frame(frame.f_code.co_filename, frame.f_lineno or 0, frame.f_code.co_name)


def _user_frames() -> list[FrameType]:
    """Outermost first."""
    return [frame for frame in _frames() if _place(frame).is_users][::-1]


def _user_stack() -> Stack:
    return tuple(map(_place, _user_frames()))


def _variables(kind: type) -> Iterator[tuple[str, Any, FrameType]]:
    """The user's variables of a type, each with the outermost frame that sees it."""
    for frame in _user_frames():
        for name, value in {**frame.f_globals, **frame.f_locals}.items():
            if issubclass(type(value), kind) and not name.startswith("_"):
                yield name, value, frame


def _names(kind: type, wanted: Callable[[Any], bool]) -> list[str]:
    return list(dict.fromkeys(name for name, value, _ in _variables(kind) if wanted(value)))


def _path(root: nn.Module, wanted: nn.Module) -> str | None:
    """What follows the root's name in an expression for a submodule: ".blocks[2]"."""
    name = next((name for name, module in root.named_modules() if module is wanted), None)
    if name is None:
        return None
    return "".join(f"[{part}]" if part.isdigit() else f".{part}" for part in name.split(".") if part)


def repeated_blocks(module: nn.Module, path: str = "") -> dict[str, list[nn.Module]]:
    """The outermost runs of like blocks in lists of modules, by their expressions, as in ".layers[1:7]"."""
    found: dict[str, list[nn.Module]] = {}
    if isinstance(module, nn.ModuleList | nn.Sequential):
        is_list, children = True, [(f"[{index}]", child) for index, child in enumerate(module)]
    else:
        steps = (
            (f".{name}" if name.isidentifier() else f"[{name!r}]", child)
            for name, child in module.named_children()
        )
        is_list, children = False, list(steps)
    start = 0
    for _, group in itertools.groupby(children, key=lambda pair: type(pair[1])):
        run = list(group)
        blocks, stop = [child for _, child in run], start + len(run)
        # A single layer saves nothing, and a ModuleList cannot be called.
        container = isinstance(blocks[0], nn.ModuleList | nn.ModuleDict)
        if is_list and len(run) > 1 and list(blocks[0].children()) and not container:
            found[path + (f"[{start}:{stop}]" if len(run) < len(children) else "")] = blocks
        else:
            for step, child in run:
                found |= repeated_blocks(child, path + step)
        start = stop
    return found


def batch_length(inputs: list[Any]) -> int | None:
    """The leading dimension of a model's first tensor input."""
    return next((len(x) for x in inputs if isinstance(x, torch.Tensor) and x.dim() and not x.is_nested), None)


def _scalars(dataset: object) -> dict[str, Any]:
    attributes = getattr(dataset, "__dict__", {})
    return {name: value for name, value in attributes.items() if isinstance(value, bool | int | float | str)}


class Surveyor:
    def __init__(self, hooks: Hooks, stopwatch: Stopwatch, device: torch.device) -> None:
        self._survey = Survey(cores=usable_cores(), threads=torch.get_num_threads())
        self._stopwatch = stopwatch
        self._device = device  # until the model shows its own
        self._graphs = compiled_graph_count()
        self._loaders: dict[LoaderKey, LoaderFacts] = {}
        self._last_epoch: dict[LoaderKey, tuple[weakref.ref[DataLoader[Any]], dict[str, Any]]] = {}
        self._waits: dict[LoaderKey, float] = defaultdict(float)
        self._made_at: dict[int, tuple[object, Frame]] = {}  # by the id of a dataset or an optimizer
        self._shapes: dict[tuple[int, Stack], list[Any]] = {}
        self._forward_at: Stack | None = None
        self._note_constructions(hooks, DataLoader, lambda loader: loader.dataset)
        self._note_constructions(hooks, Optimizer, lambda optimizer: optimizer)
        hooks.on_epoch.append(self._epoch)
        hooks.on_wait.append(self._wait)
        hooks.on_model.append(self._model)
        hooks.before_forward.append(self._forward)
        hooks.before_backward.append(self._backward)
        hooks.on_optimizer.append(self._optimizer)

    def _note_constructions(self, hooks: Hooks, kind: type, subject: Callable[[Any], object]) -> None:
        real_init = vars(kind)["__init__"]

        @functools.wraps(real_init)
        def init(made: Any, *args: Any, **kwargs: Any) -> None:
            real_init(made, *args, **kwargs)
            frames = [frame for frame in _user_frames() if frame.f_locals.get("self") is not made]
            if frames:
                # Frameworks rebuild a loader around the same dataset; the first one is the user's.
                self._made_at.setdefault(id(subject(made)), (subject(made), _place(frames[-1])))

        hooks.patch(kind, "__init__", init)

    def _origin(self, class_name: str, subject: object, variables: list[str]) -> Origin:
        return Origin(class_name, self._made_at.get(id(subject), (None, None))[1], variables)

    def _epoch(self, loader: DataLoader[Any], key: LoaderKey) -> None:
        scalars = _scalars(loader.dataset)
        if key in self._loaders:
            earlier, earlier_scalars = self._last_epoch[key]
            self._loaders[key].reused = earlier() is loader
            self._loaders[key].dataset_changes |= scalars != earlier_scalars
        else:
            variables = _names(DataLoader, lambda other: other is loader) or _names(
                DataLoader, lambda other: other.dataset is loader.dataset
            )
            self._loaders[key] = LoaderFacts(
                key,
                self._origin(type(loader).__name__, loader.dataset, variables),
                loader.num_workers,
                loader.prefetch_factor,
                loader.persistent_workers,
                loader.pin_memory,
                iterable=isinstance(loader.dataset, IterableDataset),
                batches=key.samples and key.batch_size and -(-key.samples // key.batch_size),
            )
        self._last_epoch[key] = weakref.ref(loader), scalars

    def _wait(self, key: LoaderKey, seconds: float) -> None:
        self._waits[key] += seconds

    def _model(self, model: nn.Module) -> None:
        parameter = next(parameter for parameter in model.parameters() if parameter.requires_grad)
        self._device = parameter.device
        images = [module for module in model.modules() if isinstance(module, nn.Conv2d)]
        facts = ModelFacts(
            type(model).__name__,
            built_in=is_built_in(model),
            float32=parameter.dtype == torch.float32,
            convolutions=any(isinstance(module, _CONVOLUTIONS) for module in model.modules()),
            image_convolutions=bool(images),
            channels_last=any(not module.weight.is_contiguous() for module in images),
            blocks=list(repeated_blocks(model)),
            own_checkpointing=bool(getattr(model, "supports_gradient_checkpointing", False)),
            checkpointed=bool(getattr(model, "is_gradient_checkpointing", False)),
        )
        named = [
            (name + path, frame)
            for name, value, frame in _variables(nn.Module)
            if (path := _path(value, model)) is not None and name != "self"
        ]
        if named:
            expression, frame = min(named, key=lambda pair: not pair[0].isidentifier())
            facts.expression, facts.named_at = expression, _place(frame)
        self._survey.models.append(facts)

    def _forward(self, model: nn.Module, inputs: list[Any]) -> None:
        if not torch.is_grad_enabled():
            return
        survey, stack = self._survey, _user_stack()
        shapes = [value.shape for value in inputs if isinstance(value, torch.Tensor) and not value.is_nested]
        survey.fixed_shapes &= self._shapes.setdefault((id(model), stack), shapes) == shapes
        # Accelerate enters autocast inside `forward`, which it wraps.
        survey.autocast |= torch.is_autocast_enabled(self._device.type) or hasattr(model, "_original_forward")
        if self._forward_at is None:
            self._forward_at = stack
        if not survey.loop:
            self._note_surroundings(stack)
            length = batch_length(inputs)
            variables = ((name, value) for name, value, _ in _variables(int) if name.lower() in _BATCH_NAMES)
            survey.batch_variable = next((pair for pair in variables if pair[1] == length), None)

    def _note_surroundings(self, stack: Stack) -> None:
        survey = self._survey
        survey.loop, survey.threads = stack, torch.get_num_threads()
        modules = [str(frame.f_globals.get("__name__")) for frame in _frames()]
        survey.framework = next(
            (name for prefix, name in _FRAMEWORKS.items() if any(m.startswith(prefix) for m in modules)), None
        )
        survey.tf32 = uses_tf32()
        survey.cudnn_benchmark = torch.backends.cudnn.benchmark
        survey.deterministic = (
            torch.backends.cudnn.deterministic or torch.are_deterministic_algorithms_enabled()
        )

    def _backward(self, loss: Any) -> Any:
        passes = self._survey.passes
        if self._forward_at is not None and len(passes) < MAX_PASSES:
            if (this := (self._forward_at, _user_stack())) not in passes:
                passes.append(this)
            self._forward_at = None
        return loss

    def _optimizer(self, optimizer: Optimizer) -> None:
        if not self._survey.loop:
            self._note_surroundings(_user_stack())
        # Accelerate wraps the user's optimizer.
        variables = _names(Optimizer, lambda other: getattr(other, "optimizer", other) is optimizer)
        self._survey.optimizers.append(
            OptimizerFacts(
                self._origin(type(optimizer).__name__, optimizer, variables),
                can_fuse=can_fuse(optimizer),
                fused=all(group.get("fused") for group in optimizer.param_groups),
            )
        )

    def survey(self, run: Run) -> Survey:
        """Call it once the code has stopped; `run` is its profile."""
        survey, device = self._survey, self._stopwatch.device or self._device
        info = devices.resolve(device).describe()
        major, minor = info.get("capability", (0, 0))
        survey.device, survey.device_name, survey.capability = (
            device.type,
            info.get("name", ""),
            (major, minor),
        )
        survey.memory_bytes = info.get("total_bytes")
        if device.type == "cpu":
            import psutil

            free = psutil.virtual_memory().available + psutil.Process().memory_info().rss
            survey.memory_bytes = int(USABLE_MEMORY_SHARE * min(free, info["total_bytes"]))
        survey.total_steps = run.meta["ranks"][0].get("total_steps")
        survey.compiled = compiled_graph_count() > self._graphs
        training = self._stopwatch.training_loaders()
        for key, loader in self._loaders.items():
            loader.training = key in training
            loader.wait_share = self._waits[key] / (self._stopwatch.elapsed_s or 1.0)
        survey.loaders = list(self._loaders.values())
        survey.shares = _shares(run)
        survey.findings = [finding.kind for finding in run.findings]
        return survey


def uses_tf32() -> bool:
    # From torch 2.9, reading the older switch raises once the newer one has been set.
    newer = getattr(torch.backends.cuda.matmul, "fp32_precision", None)
    return newer == "tf32" if newer is not None else torch.get_float32_matmul_precision() != "highest"


def is_built_in(model: nn.Module) -> bool:
    """Whether its `forward` is torch's own, as a Sequential's is."""
    return str(type(model).forward.__module__).startswith("torch.nn.")


def can_fuse(optimizer: Optimizer) -> bool:
    """Whether it is one of torch's own, with a `fused` argument. A subclass may ignore that."""
    return type(optimizer).__module__.startswith("torch.optim") and "fused" in optimizer.defaults


def _shares(run: Run) -> dict[str, float]:
    """Each phase's share of the later half of the steps. It needs no pandas, which the selftest may lack."""
    steps = run._record.ranks[0]["steps"]
    if not len(steps):
        return {}
    columns = steps.columns([f"{phase}_ms" for phase in _PHASES])
    totals = {phase: float(np.nansum(columns[f"{phase}_ms"][len(steps) // 2 :])) for phase in _PHASES}
    return {phase: ms / (sum(totals.values()) or 1.0) for phase, ms in totals.items()}
