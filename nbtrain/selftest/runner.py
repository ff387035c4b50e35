"""Runs the checks, and prints their table."""

from __future__ import annotations

import torch

from nbtrain import devices
from nbtrain.devices.base import Device
from nbtrain.devices.mps import mps_available
from nbtrain.selftest.checks import CHECKS, Check, NotApplicable
from nbtrain.selftest.workloads import Workloads, workloads_for
from nbtrain.version import __version__


def main(device: str | int | torch.device | None = None) -> int:
    """Print a line for each check, and return 1 if any failed. By default it tests the best device here."""
    chosen = _best_device() if device is None else devices.resolve(device)
    with workloads_for(chosen) as work:
        name = chosen.describe().get("name", "")
        print(f"nbtrain {__version__}, torch {torch.__version__}, {chosen.torch_device} ({name})\n")
        outcomes = []
        for title, check in CHECKS.items():
            outcome, detail = _run(check, work)
            outcomes.append(outcome)
            print(f"{title:<18}{outcome:<16}{detail}", flush=True)
    passed, failed, skipped = (outcomes.count(outcome) for outcome in ("pass", "FAIL", "not applicable"))
    print(f"\n{passed} passed, {failed} failed, {skipped} not applicable.")
    if failed:
        print("Another process on the same device can upset the times; if there is none, please report this.")
    return 1 if failed else 0


def _best_device() -> Device:
    return devices.resolve("cuda" if torch.cuda.is_available() else "mps" if mps_available() else "cpu")


def _run(check: Check, work: Workloads) -> tuple[str, str]:
    try:
        passed, detail = check(work)
    except NotApplicable as reason:
        return "not applicable", str(reason)
    except Exception as error:
        first_line = str(error).partition("\n")[0]
        return "FAIL", f"{type(error).__name__}: {first_line}"
    return "pass" if passed else "FAIL", detail
