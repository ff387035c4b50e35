"""The list of probes, and installing and removing them together."""

from __future__ import annotations

import contextlib
from collections.abc import Iterator

from nbtrain.capture.backwards import BackwardProbe
from nbtrain.capture.collectives import CollectiveProbe
from nbtrain.capture.dives.lines import LineDive
from nbtrain.capture.dives.modules import ModuleDive
from nbtrain.capture.dives.ops import OpDive
from nbtrain.capture.dives.syncs import SyncDive
from nbtrain.capture.dives.turns import Turns
from nbtrain.capture.fetches import FetchProbe
from nbtrain.capture.forwards import ForwardProbe
from nbtrain.capture.gradients import GradientProbe
from nbtrain.capture.pauses import PauseProbe
from nbtrain.capture.probe import Probe
from nbtrain.capture.recorder import Recorder
from nbtrain.capture.replicas import ReplicaProbe
from nbtrain.capture.scalers import ScalerProbe
from nbtrain.capture.updates import UpdateProbe

# A probe may use those before it, through `recorder.probes`.
PROBES: list[type[Probe]] = [
    FetchProbe,
    ForwardProbe,
    BackwardProbe,
    GradientProbe,
    UpdateProbe,
    ScalerProbe,
    PauseProbe,
    CollectiveProbe,
    ReplicaProbe,
    # In the order of their turns. Only the first sees the code before the loop.
    LineDive,
    ModuleDive,
    SyncDive,
    OpDive,
    Turns,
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
                    probe.fail(error)
        yield
