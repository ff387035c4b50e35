"""The list of probes, and installing and removing them together."""

from __future__ import annotations

import contextlib
from collections.abc import Iterator

from nbtrain.capture.dives.data.probe import DataProbe, WorkerCallProbe
from nbtrain.capture.dives.lines.dive import LineDive
from nbtrain.capture.dives.modules.dive import ModuleDive
from nbtrain.capture.dives.ops import OpDive
from nbtrain.capture.dives.scheduler import Scheduler
from nbtrain.capture.dives.syncs import SyncDive
from nbtrain.capture.probes.autocast import AutocastProbe
from nbtrain.capture.probes.backward import BackwardProbe
from nbtrain.capture.probes.base import Probe
from nbtrain.capture.probes.batch_indices import BatchIndexProbe
from nbtrain.capture.probes.checkpoints import CheckpointProbe
from nbtrain.capture.probes.collectives import CollectiveProbe
from nbtrain.capture.probes.copies import CopyProbe
from nbtrain.capture.probes.custom_optimizers import CustomOptimizerProbe
from nbtrain.capture.probes.dataloader import FetchProbe
from nbtrain.capture.probes.ddp_checks import ReplicaProbe
from nbtrain.capture.probes.forward import ForwardProbe
from nbtrain.capture.probes.gc_and_compile import PauseProbe
from nbtrain.capture.probes.grad_scaler import ScalerProbe
from nbtrain.capture.probes.gradients.monitor import GradientProbe
from nbtrain.capture.probes.learning.batches import BatchCheck
from nbtrain.capture.probes.learning.clearing import ClearingCheck
from nbtrain.capture.probes.learning.first_nan import FirstNanCheck
from nbtrain.capture.probes.learning.leaks import LeakCheck
from nbtrain.capture.probes.learning.losses import GraphCheck
from nbtrain.capture.probes.learning.modes import EvalModeCheck, ValidationCheck
from nbtrain.capture.probes.learning.nan_origin import NanOriginCheck
from nbtrain.capture.probes.learning.unoptimized import UpdateCheck
from nbtrain.capture.probes.optimizer import UpdateProbe
from nbtrain.capture.probes.progress import ProgressProbe
from nbtrain.capture.probes.steady import SteadyProbe
from nbtrain.capture.probes.tokens import TokenProbe
from nbtrain.capture.probes.trackers import TrackerProbe
from nbtrain.capture.probes.watch import PrintProbe, WatchProbe
from nbtrain.capture.recorder import Recorder

# A probe may use those before it, through `recorder.probes`.
PROBES: list[type[Probe]] = [
    FetchProbe,
    DataProbe,
    WorkerCallProbe,
    BatchIndexProbe,
    ForwardProbe,
    AutocastProbe,
    BackwardProbe,
    GradientProbe,
    UpdateProbe,
    SteadyProbe,
    ScalerProbe,
    CopyProbe,
    CustomOptimizerProbe,
    TokenProbe,
    ProgressProbe,
    CheckpointProbe,
    TrackerProbe,
    PrintProbe,
    WatchProbe,
    PauseProbe,
    CollectiveProbe,
    ReplicaProbe,
    GraphCheck,
    ClearingCheck,
    UpdateCheck,
    EvalModeCheck,
    ValidationCheck,
    BatchCheck,
    LeakCheck,
    FirstNanCheck,
    NanOriginCheck,
    # In the order of their sampling windows. Only the first sees the code before the loop.
    LineDive,
    ModuleDive,
    SyncDive,
    OpDive,
    Scheduler,
]


@contextlib.contextmanager
def installed(recorder: Recorder) -> Iterator[None]:
    with contextlib.ExitStack() as stack:
        for kind in PROBES:
            probe = kind(recorder)
            if probe.wanted():
                recorder.probes[kind] = probe
                stack.callback(probe.remove)
                try:
                    probe.install()
                except Exception as error:
                    probe.turn_off(error)
        yield
