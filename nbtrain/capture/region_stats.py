"""The tree of a run's regions, and their times."""

from __future__ import annotations

import math
import threading
from collections import deque
from threading import get_ident
from typing import TYPE_CHECKING, Any

from nbtrain.capture.backlog import MOST_SPANS
from nbtrain.capture.compiling import uncompiled, without_dynamo
from nbtrain.capture.durations import Durations
from nbtrain.devices import clock
from nbtrain.devices.base import MemoryWatch

if TYPE_CHECKING:
    from nbtrain.capture.recorder import Recorder

_MOST_REGIONS = 1000
_MOST_FRESH = 256  # times that a region holds before they are folded
_OVERFLOW = "(other regions)"


class Node:
    __slots__ = ("children", "device", "host", "path", "peak")

    def __init__(self, path: str) -> None:
        self.path = path
        self.children: dict[str, Node] = {}
        self.host = Durations()
        self.device = Durations()
        self.peak = math.nan

    @property
    def times(self) -> Durations:
        return self.device if self.device.count else self.host

    @property
    def total_ms(self) -> float:
        """Calls whose device timings are unread or dropped count as the average of the others."""
        times = self.times
        return times.total / times.count * self.host.count if times.count else 0.0


# The region that opened it, its node, its device mark, its memory watch, and when it began.
_Open = tuple[object, Node, Any, "MemoryWatch | None", float]


class RegionBook:
    """Each thread has a stack of its own. Only the recorder's thread gets device times and memory."""

    def __init__(self, recorder: Recorder) -> None:
        self._recorder = recorder
        self._root = Node("")
        self._nodes: list[Node] = []
        self._own: list[_Open] = []
        self._foreign = threading.local()
        self._lock = threading.RLock()
        self._unread: deque[tuple[Node, Any, Any]] = deque()
        self._spans_left = MOST_SPANS

    @property
    def path(self) -> str:
        """The region that the recorder's thread is in."""
        return self._own[-1][1].path if self._own else ""

    # `enter` and `exit` take the plainest case themselves. It calls no Python, so Dynamo may stay on.

    @uncompiled
    def enter(self, owner: object, name: str, memory: bool) -> None:
        recorder, stack = self._recorder, self._own
        if recorder.thread == get_ident() and not (memory or recorder.uses_device):
            children = (stack[-1][1] if stack else self._root).children
            if name in children:
                stack.append((owner, children[name], None, None, clock.now()))
                return
        without_dynamo(self._enter, owner, name, memory)

    @uncompiled
    def exit(self, owner: object) -> None:
        recorder, stack = self._recorder, self._own
        if recorder.thread == get_ident() and stack and not (self._spans_left > 0 or recorder.uses_device):
            now = clock.now()
            opener, node, start, watch, began = stack[-1]
            fresh = node.host.fresh
            plain = opener is owner and start is None and watch is None
            if plain and now <= recorder.overdue and len(fresh) < _MOST_FRESH:
                stack.pop()
                fresh.append((now - began) * 1e3)
                return
        without_dynamo(self._exit, owner)

    def _enter(self, owner: object, name: str, memory: bool) -> None:
        recorder = self._recorder
        own = recorder.thread == get_ident()
        stack = self._own if own else vars(self._foreign).setdefault("stack", [])
        parent = stack[-1][1] if stack else self._root
        node = parent.children.get(name)
        if node is None:
            node = self._grow(parent, name)
            if own:
                recorder.link.follow_cuda()
        watch = recorder.meters.watch_part() if memory and own else None
        stack.append(
            (owner, node, recorder.link.mark() if recorder.uses_device and own else None, watch, clock.now())
        )

    def _exit(self, owner: object) -> None:
        recorder = self._recorder
        own = recorder.thread == get_ident()
        end = recorder.link.mark() if recorder.uses_device and own else None
        now = clock.now()
        stack = self._own if own else vars(self._foreign).get("stack", [])
        if stack and stack[-1][0] is owner:
            _, node, start, watch, began = stack.pop()
        else:
            # Coroutines and callbacks may end out of order, or the region began before the profile.
            index = next((i for i in reversed(range(len(stack))) if stack[i][0] is owner), None)
            if index is None:
                recorder.backlog.release(end)
                return
            _, node, start, watch, began = stack.pop(index)
        ms = (now - began) * 1e3
        fresh = node.host.fresh
        fresh.append(ms)
        if start is not None or end is not None:
            self._await(node, start, end)
        if watch is not None:
            peak = watch.close().peak_bytes
            node.peak = peak if math.isnan(node.peak) else max(node.peak, peak)
        if self._spans_left > 0:
            self._keep_span(node, began, ms, own)
        if len(fresh) > _MOST_FRESH:
            with self._lock:
                node.host.fold()
        if now > recorder.overdue and own:
            recorder.idle()

    def collect(self) -> None:
        """Read the device times that are ready."""
        backlog, unread = self._recorder.backlog, self._unread
        timeline = backlog.timeline
        while unread and timeline is not None:
            node, start, end = unread[0]
            if not (timeline.reached(end) and timeline.reached(start)):
                return
            node.device.add(max(timeline.between(start, end), 0.0))
            unread.popleft()
            backlog.release(start)
            backlog.release(end)

    def forget_marks(self) -> None:
        self._unread.clear()
        self._own[:] = [(owner, node, None, watch, began) for owner, node, _, watch, began in self._own]

    def close(self) -> None:
        """Give up the regions that are still open."""
        while self._own:
            if (watch := self._own.pop()[3]) is not None:
                watch.close()

    def write(self) -> None:
        rows: list[tuple[Any, ...]] = []
        with self._lock:
            pending = list(reversed(self._root.children.values()))
            while pending:
                node = pending.pop()
                children = list(node.children.values())
                pending += reversed(children)
                if node.host.count:
                    total = node.total_ms
                    own = max(total - sum(child.total_ms for child in children), 0.0)
                    typical = node.times.quantiles(0.5, 0.95)
                    rows.append(
                        (node.path, node.host.count, total, own, *typical, node.host.total, node.peak)
                    )
        if rows:
            self._recorder.rank["regions"].replace(rows)

    def _await(self, node: Node, start: Any, end: Any) -> None:
        backlog = self._recorder.backlog
        if start is None or end is None:
            backlog.release(start)
            backlog.release(end)
            return
        self._unread.append((node, start, end))
        if len(self._unread) % 256 == 0:
            self._recorder.collect()

    def _grow(self, parent: Node, name: str) -> Node:
        with self._lock:
            if len(self._nodes) >= _MOST_REGIONS:
                self._recorder.rank.note(
                    f"There are over {_MOST_REGIONS} regions; the rest are shown as one."
                )
                if parent.path.endswith(_OVERFLOW):
                    return Node(_OVERFLOW)
                name = _OVERFLOW
            if name not in parent.children:
                parent.children[name] = Node(f"{parent.path}/{name}" if parent.path else name)
                self._nodes.append(parent.children[name])
            return parent.children[name]

    def _keep_span(self, node: Node, began: float, ms: float, own: bool) -> None:
        recorder = self._recorder
        self._spans_left -= 1
        row = (
            node.path,
            "region",
            "" if own else threading.current_thread().name,
            began - recorder.started,
            ms,
            None,
        )
        recorder.post(lambda: recorder.rank["spans"].append(row))
