"""The host's clock. Call it as ``clock.now()``, so that tests can put a virtual one in its place."""

from __future__ import annotations

import time
from collections.abc import Callable

now: Callable[[], float] = time.perf_counter
