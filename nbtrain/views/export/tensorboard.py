"""A run as TensorBoard events: all at once, or piece by piece while it goes."""

from __future__ import annotations

import hashlib
import io
import sys
import threading
import time
import wave
from collections import defaultdict
from collections.abc import Iterable, Iterator
from contextlib import ExitStack, contextmanager, suppress
from itertools import groupby
from pathlib import Path
from typing import Any

import numpy as np

from nbtrain.errors import import_extra
from nbtrain.record.files import PathLike, StorageError, as_path, reason
from nbtrain.record.model import RankRecord, Record
from nbtrain.record.schema import OVERRIDABLE, PHASE_COLUMNS
from nbtrain.record.table import Arrays, Cursor
from nbtrain.views.report.wording import printable

MAX_QUEUED_EVENTS = 1000
_TAGS = {
    **{name: name for name in OVERRIDABLE},
    **{name: f"time/{name}" for name in ("step_ms", *PHASE_COLUMNS, "host_step_ms")},
    **{name: f"memory/{name}" for name in ("peak_bytes", "end_bytes", "reserved_bytes")},
}


class _Library:
    """The writer and its summaries, imported when an export begins, since TensorBoard is optional."""

    def __init__(self) -> None:
        def load(module: str) -> Any:
            return import_extra(module, "tensorboard", "Writing for TensorBoard")

        self.events = load("tensorboard.compat.proto.event_pb2")
        self.text_pb = load("tensorboard.plugins.text.summary_v2").text_pb
        self.FileWriter = load("torch.utils.tensorboard").FileWriter
        self.summaries = load("torch.utils.tensorboard.summary")


class TensorBoardExport:
    """Writes what is new on each `flush`, from any thread. Several ranks get a subfolder each.

    Other event files in the folder are left alone; exporting the same run again replaces its own.
    """

    def __init__(self, record: Record, path: PathLike) -> None:
        self._record, self.path = record, as_path(path)
        self._library = _Library()
        self._writers: dict[int, _RankWriter] = {}
        self._lock = threading.Lock()
        self._closed = False
        with self._explained():
            self.path.mkdir(parents=True, exist_ok=True)

    def flush(self) -> None:
        self._write(final=False)

    def close(self) -> None:
        self._write(final=True)

    def _write(self, *, final: bool) -> None:
        with self._lock, self._explained():
            if self._closed:
                return
            ranks = list(self._record.ranks)
            several = max(len(ranks), self._record.meta.get("world_size", 1)) > 1
            for rank in ranks:
                if rank.rank not in self._writers:
                    folder = self.path / f"rank-{rank.rank}" if several else self.path
                    self._writers[rank.rank] = _RankWriter(rank, folder, self._library)
                self._writers[rank.rank].write(final=final)
            if final:
                self._close_files()

    def _close_files(self) -> None:
        self._closed = True
        with ExitStack() as closing:
            while self._writers:
                closing.callback(self._writers.popitem()[1].file.close)

    @contextmanager
    def _explained(self) -> Iterator[None]:
        try:
            yield
        except BaseException as error:
            # Each file has a thread, which must not outlive the export.
            with suppress(OSError):
                self._close_files()
            if not isinstance(error, OSError):
                raise
            why = "it is a file" if self.path.is_file() else reason(error)
            raise StorageError(f"cannot write events in {self.path}: {why}; choose another folder") from error


class _RankWriter:
    """One rank's event file."""

    def __init__(self, rank: RankRecord, folder: Path, library: _Library) -> None:
        self._rank, self._library = rank, library
        self._started = self._now = rank.state.get("started") or time.time()
        suffix = ".nbtrain-" + hashlib.sha256(f"{self._started!r} {rank.rank}".encode()).hexdigest()[:8]
        self._first_step = sys.maxsize
        self._cursors: dict[str, Cursor] = defaultdict(Cursor)
        self._media_sent: set[tuple[int, str, int]] = set()
        self._kinds = dict.fromkeys(_TAGS.values(), "scalar")
        folder.mkdir(exist_ok=True)
        for earlier in folder.glob(f"events.out.tfevents.*{suffix}"):
            earlier.unlink()
        self.file = library.FileWriter(folder, max_queue=MAX_QUEUED_EVENTS, filename_suffix=suffix)

    def write(self, *, final: bool) -> None:
        tables = ("steps", "metrics", "media")
        deltas = {name: self._rank[name].since(self._cursors[name]) for name in tables}
        relabelled = any(deltas[name].reset and self._cursors[name].rows for name in ("steps", "metrics"))
        if relabelled:
            deltas = {name: self._rank[name].since(Cursor()) for name in tables}
            self._purge()
        for delta in deltas.values():
            if delta.rows:
                self._first_step = min(self._first_step, int(delta.columns["step"][0]))
        self._cursors = {name: delta.cursor for name, delta in deltas.items()}
        steps = deltas["steps"].columns
        self._add_steps(steps)
        self._add_logged(deltas["metrics"].columns, steps, overridable=False)
        if final and not len(self._rank["steps"]):
            # With no steps, a logged loss has no column to come from.
            self._add_logged(self._rank["metrics"].columns(), steps, overridable=True)
        self._add_media(deltas["media"].columns, steps, reset=deltas["media"].reset)
        self.file.flush()
        if len(steps["step"]):
            self._now = self._time_of(int(steps["step"][-1]), steps)

    def _purge(self) -> None:
        """Events cannot be removed, but after a restart TensorBoard forgets those from its step on."""
        events = self._library.events
        restart = events.Event(session_log=events.SessionLog(status=events.SessionLog.START))
        self.file.add_event(restart, self._first_step, self._now)
        self._media_sent.clear()

    def _time_of(self, step: int, steps: Arrays) -> float:
        row = min(int(np.searchsorted(steps["step"], step)), len(steps["step"]) - 1)
        known = row >= 0 and np.isfinite(steps["start_s"][row])
        return self._started + float(steps["start_s"][row]) if known else self._now

    def _tag(self, name: str, kind: str) -> str:
        """A tag holds one kind of data, so a name that is used for a second kind gets a suffix."""
        tag = printable(name)
        return tag if self._kinds.setdefault(tag, kind) == kind else f"{tag}/{kind}"

    def _add_scalars(self, values: Iterable[tuple[str, float]], step: int, steps: Arrays) -> None:
        # `SummaryWriter.add_scalar` writes an event for each value, which takes several times as long.
        summary = self._library.summaries.Summary(
            value=[{"tag": tag, "simple_value": value} for tag, value in values]
        )
        self.file.add_summary(summary, step, self._time_of(step, steps))

    def _add_steps(self, steps: Arrays) -> None:
        columns = [
            (tag, steps[name].tolist(), known)
            for name, tag in _TAGS.items()
            if (known := ~np.isnan(steps[name]) | steps.get(f"nan_{name}", False)).any()
        ]
        for row, step in enumerate(steps["step"].tolist()):
            self._add_scalars(
                ((tag, values[row]) for tag, values, known in columns if known[row]), step, steps
            )

    def _add_logged(self, metrics: Arrays, steps: Arrays, *, overridable: bool) -> None:
        rows = zip(metrics["step"].tolist(), metrics["name"], metrics["value"].tolist(), strict=True)
        wanted = (row for row in rows if (row[1] in OVERRIDABLE) == overridable)
        for step, logged in groupby(wanted, key=lambda row: row[0]):
            self._add_scalars(((self._tag(name, "scalar"), value) for _, name, value in logged), step, steps)

    def _add_media(self, media: Arrays, steps: Arrays, *, reset: bool) -> None:
        # Thinning resets the table to rows that were mostly sent already.
        sent = self._media_sent if reset else set()
        if reset:
            self._media_sent = set()
        for step, name, kind, data in zip(
            media["step"].tolist(), media["name"], media["kind"], media["data"], strict=True
        ):
            key = (step, name, hash(data))
            self._media_sent.add(key)
            if key not in sent and kind in ("text", "image", "audio"):
                summary = self._media_summary(self._tag(name, kind), kind, data)
                self.file.add_summary(summary, step, self._time_of(step, steps))

    def _media_summary(self, tag: str, kind: str, data: bytes) -> Any:
        summaries = self._library.summaries
        if kind == "text":
            # torch's would add "/text_summary" to the tag.
            return self._library.text_pb(tag, data)
        if kind == "image":
            from PIL import Image

            return summaries.image(
                tag, np.atleast_3d(np.asarray(Image.open(io.BytesIO(data)))), dataformats="HWC"
            )
        # torch's takes neither a WAV file nor stereo.
        with wave.open(io.BytesIO(data)) as sound:
            audio: dict[str, Any] = {
                "num_channels": sound.getnchannels(),
                "sample_rate": sound.getframerate(),
                "length_frames": sound.getnframes(),
            }
        audio |= {"encoded_audio_string": data, "content_type": "audio/wav"}
        return summaries.Summary(value=[{"tag": tag, "audio": audio}])
