"""Keeps a trial from reporting to experiment trackers."""

from __future__ import annotations

import functools
import os
import sys
from pathlib import Path
from typing import Any

from nbtrain.errors import NbtrainError
from nbtrain.tuning.isolation.patching import Wrapper

_OFFLINE = {
    "WANDB_MODE": "disabled",
    "COMET_MODE": "offline",
    "COMET_START_ONLINE": "0",
    "NEPTUNE_MODE": "debug",
    "CLEARML_OFFLINE_MODE": "1",
    "MLFLOW_ALLOW_FILE_STORE": "true",
    "MLFLOW_DISABLE_TELEMETRY": "true",
}
# They name a run or an experiment that a trial's own store does not have.
_RESUMING = ("MLFLOW_RUN_ID", "MLFLOW_EXPERIMENT_ID", "WANDB_RUN_ID", "WANDB_SERVICE")
_READ_ONLY_METHODS = ("GET", "HEAD", "OPTIONS")


def silence_trackers(scratch: Path) -> dict[str, dict[str, Wrapper]]:
    """Prepare this process, and give the patches to apply."""
    os.environ.update(_OFFLINE, MLFLOW_TRACKING_URI=(scratch / "mlruns").as_uri())
    for variable in _RESUMING:
        os.environ.pop(variable, None)
    by_request = functools.partial(_only_reading, lambda request: request.method)
    return {
        "wandb": {"init": _always_disabled, "login": _does_nothing},
        "mlflow": {"set_tracking_uri": _does_nothing},
        # Any other tracker, webhook or upload that is sent from Python.
        "http.client": {"HTTPConnection.putrequest": functools.partial(_only_reading, str)},
        **{name: {"HTTPTransport.handle_request": by_request} for name in ("httpx", "httpx2")},
    }


def has_wandb_run() -> bool:
    return getattr(sys.modules.get("wandb"), "run", None) is not None


def disabled_wandb_run(config: dict[str, Any] | None = None) -> Any:
    """Stands in for the notebook's run, so that `wandb.log` and `wandb.config` work."""
    wandb = __import__("wandb")
    return wandb.run or wandb.init(config=config)


def _always_disabled(init: Any) -> Any:
    return lambda *args, **kwargs: init(*args, **kwargs | {"mode": "disabled"})


def _does_nothing(function: Any) -> Any:
    return lambda *args, **kwargs: True


def _only_reading(method_of: Any, send: Any) -> Any:
    def checked(connection: Any, request: Any, *args: Any, **kwargs: Any) -> Any:
        if (method := method_of(request).upper()) not in _READ_ONLY_METHODS:
            # Not an OSError, which a client would retry.
            raise NbtrainError(f"a trial may not send an HTTP {method}; leave that call out while you tune")
        return send(connection, request, *args, **kwargs)

    return checked
