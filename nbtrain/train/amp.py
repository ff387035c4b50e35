"""A training step in mixed precision, with accumulation and clipping."""

from __future__ import annotations

import warnings
from collections.abc import Iterator, Mapping
from contextlib import AbstractContextManager, contextmanager, nullcontext, suppress
from typing import Any

import torch
from torch import Tensor, nn

from nbtrain.devices.torch_compat import loss_scale
from nbtrain.errors import ArgumentError, ArgumentTypeError, NbtrainWarning
from nbtrain.train.norms import Parameters, grad_norm, listed_parameters
from nbtrain.train.reporting import publish

_DTYPES = {
    **dict.fromkeys(("bf16", "bfloat16", "bf16-mixed"), torch.bfloat16),
    **dict.fromkeys(("fp16", "float16", "half", "16", "16-mixed"), torch.float16),
    **dict.fromkeys(("fp32", "float32", "32", "32-true", "no", "none", "off", "false"), torch.float32),
}


def amp_dtype(name: str | torch.dtype | None, *, device: str | torch.device | None = None) -> torch.dtype:
    """The dtype for "bf16", "fp16", "fp32" and their other spellings; None means float32.

    "auto" is bfloat16 on a CUDA GPU that has it in hardware, float16 on an older one, and else float32.

        torch.autocast("cuda", dtype=amp_dtype(config.precision))
    """
    text = str(name).strip().lower().removeprefix("torch.")
    if text == "auto":
        on_cuda = torch.cuda.device_count() if device is None else torch.device(device).type == "cuda"
        if not on_cuda:
            return torch.float32
        # `is_bf16_supported()` also says yes where it is only emulated, and slow.
        return torch.bfloat16 if torch.cuda.get_device_capability(device)[0] >= 8 else torch.float16
    if text not in _DTYPES:
        raise ArgumentError(f'{name!r} is not a precision; pass "bf16", "fp16", "fp32" or "auto"')
    return _DTYPES[text]


class AmpStep:
    """Everything after the forward pass in one call: backward, and when due, unscale, clip, step and zero.

    Each loss is divided by `accumulate`, and every `accumulate`th call updates. `clip` limits the gradient
    norm of `parameters`, by default the optimizer's. With a DDP `model`, gradients are synchronised only for
    the update. In float16 a GradScaler is used, and a profile logs "loss_scale" and "skipped_updates".

        amp = AmpStep(optimizer, dtype="bf16", clip=1.0, accumulate=4, model=model)
        with amp.autocast():
            loss = criterion(model(x), y)
        norm = amp(loss)
    """

    def __init__(
        self,
        optimizer: torch.optim.Optimizer,
        *,
        dtype: str | torch.dtype | None = "auto",
        clip: float | None = None,
        accumulate: int = 1,
        model: nn.Module | None = None,
        parameters: Parameters | None = None,
        scaler: torch.amp.GradScaler | None = None,
    ) -> None:
        if not hasattr(optimizer, "param_groups"):
            raise ArgumentTypeError(f"AmpStep got {type(optimizer).__name__}; pass the optimizer first")
        if clip is not None and (isinstance(clip, str) or not clip > 0):
            raise ArgumentError(f"clip={clip!r}; pass a norm above 0, or None for no clipping")
        if not isinstance(accumulate, int) or accumulate < 1:
            raise ArgumentError(f"accumulate={accumulate!r}; pass a whole number, 1 or more")
        self.optimizer = optimizer
        self.clip = clip
        self.accumulate = accumulate
        self._model = model
        # A generator would be exhausted by the first update, and nothing would be clipped after it.
        self._parameters = None if parameters is None else listed_parameters(parameters)
        self._first = listed_parameters(optimizer)[0]
        self._device = self._first.device
        self.dtype = amp_dtype(dtype, device=self._device)
        self.scaler = scaler or torch.amp.GradScaler(self._device.type, enabled=self.dtype is torch.float16)
        self._pending = 0
        self._planned: bool | None = None
        self._skipped: Tensor | int = 0

    @property
    def skipped(self) -> int:
        """How many updates the scaler has skipped. Reading it waits for the device."""
        return int(self._skipped)

    @contextmanager
    def autocast(self, *, update: bool | None = None) -> Iterator[None]:
        """The block for the forward pass. `update` overrides the count, as for an epoch's last batch."""
        device = self._first.device
        if device.type != self._device.type:
            raise ArgumentError(
                f"the model moved from {self._device} to {device}; make AmpStep after moving it"
            )
        training = torch.is_grad_enabled()
        if training:
            self._planned = self._due() if update is None else update
        mixed = self.dtype is not torch.float32
        with (
            # DDP decides during the forward pass whether the backward one synchronises.
            self._syncing(bool(self._planned) or not training),
            torch.autocast(device.type, self.dtype) if mixed else nullcontext(),
        ):
            yield

    def __call__(
        self, loss: Tensor, *, update: bool | None = None, create_graph: bool = False
    ) -> Tensor | None:
        """Backpropagate. After an update, return the gradient norm before clipping; else None."""
        planned, self._planned = self._planned, None
        if update is None:
            update = self._due() if planned is None else planned
        elif update and planned is False and hasattr(self._model, "no_sync"):
            raise ArgumentError(
                "update=True, but the forward pass was run without gradient synchronisation; "
                "pass it to amp.autocast(update=...) instead"
            )
        with self._syncing(update):
            share = loss / self.accumulate if self.accumulate > 1 else loss
            self.scaler.scale(share).backward(create_graph=create_graph)
        self._pending += 1
        return self._update() if update else None

    def state_dict(self) -> dict[str, Any]:
        """The scaler's state and the count of skips. Gradients that are accumulating are not in it."""
        if self._pending:
            warnings.warn(
                f"AmpStep was saved {self._pending} of {self.accumulate} batches into an update, and those "
                "gradients are not saved; save just after an update",
                NbtrainWarning,
                stacklevel=2,
            )
        return {**self.scaler.state_dict(), "skipped": self.skipped}

    def load_state_dict(self, state: Mapping[str, Any]) -> None:
        """Restore `state_dict()`, or a plain GradScaler's. A state saved without a scaler has no scale."""
        if "scale" in state:
            self.scaler.load_state_dict(dict(state))
        if self._pending:
            self.optimizer.zero_grad()
        self._skipped, self._pending, self._planned = state.get("skipped", 0), 0, None

    def _due(self) -> bool:
        return self._pending + 1 >= self.accumulate

    def _syncing(self, sync: bool) -> AbstractContextManager[Any]:
        return nullcontext() if sync else getattr(self._model, "no_sync", nullcontext)()

    def _update(self) -> Tensor:
        self._pending = 0
        self.scaler.unscale_(self.optimizer)
        norm = self._clipped(
            listed_parameters(self.optimizer) if self._parameters is None else self._parameters
        )
        before = self._scale()
        self.scaler.step(self.optimizer)
        self.scaler.update()
        self.optimizer.zero_grad()
        if before is not None:
            # The scale falls exactly when an update is skipped.
            self._skipped = (self._scale() < before) + self._skipped
            publish({"loss_scale": before, "skipped_updates": self._skipped})
        return norm.detach()

    def _clipped(self, parameters: list[Tensor]) -> Tensor:
        # FSDP1 gives each rank plain shards, so only its wrapper can compute the whole norm.
        if sharded := getattr(self._model, "clip_grad_norm_", None):
            return sharded(self.clip or float("inf"))  # type: ignore[no-any-return]
        if self.clip is None:
            return grad_norm(parameters)
        if any(one.grad is not None and one.grad.is_sparse for one in parameters):
            # clip_grad_norm_ does not support sparse gradients.
            norm = grad_norm(parameters)
            nn.utils.clip_grads_with_norm_(parameters, self.clip, norm, foreach=False)
            return norm
        norm = nn.utils.clip_grad_norm_(parameters, self.clip)
        return norm.full_tensor() if hasattr(norm, "full_tensor") else norm

    def _scale(self) -> Any:
        """A copy of the scale on its device, or None with no scaler."""
        if not self.scaler.is_enabled():
            return None
        with suppress(AttributeError):
            if (scale := loss_scale(self.scaler)) is not None:
                return scale.clone()
        return self.scaler.get_scale()  # this waits for the device
