"""A run as TensorBoard events: all at once, or piece by piece while it goes."""

from __future__ import annotations

import hashlib
import io
import struct
import sys
import threading
import time
import wave
from collections import defaultdict
from collections.abc import Iterator
from contextlib import contextmanager
from itertools import groupby, islice
from pathlib import Path
from typing import Any

import numpy as np

from nbtrain.errors import import_extra
from nbtrain.record.files import PathLike, StorageError, Unbuffered, as_path, reason
from nbtrain.record.model import RankRecord, Record
from nbtrain.record.schema import OVERRIDABLE, PHASE_COLUMNS
from nbtrain.record.table import Arrays, Cursor
from nbtrain.views.report.wording import printable

_TAGS = {
    **{name: name for name in OVERRIDABLE},
    **{name: f"time/{name}" for name in ("step_ms", *PHASE_COLUMNS, "host_step_ms")},
    **{name: f"memory/{name}" for name in ("peak_bytes", "end_bytes", "reserved_bytes")},
}


def _import(module: str) -> Any:
    return import_extra(f"tensorboard.{module}", "tensorboard", "Writing for TensorBoard")


class TensorBoardExport:
    """Writes what is new on each `flush`, from any thread. Several ranks get a subfolder each.

    Other event files in the folder are left alone; exporting the same run again replaces its own.
    """

    def __init__(self, record: Record, path: PathLike) -> None:
        self._record, self.path = record, as_path(path)
        self._events, self._framing = (
            _import("compat.proto.event_pb2"),
            _import("summary.writer.record_writer"),
        )
        self._files: dict[int, _EventFile] = {}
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
            self._closed = final
            ranks = list(self._record.ranks)
            several = max(len(ranks), self._record.meta.get("world_size", 1)) > 1
            for rank in ranks:
                if rank.rank not in self._files:
                    folder = self.path / f"rank-{rank.rank}" if several else self.path
                    self._files[rank.rank] = _EventFile(rank, folder, self._events, self._framing)
                self._files[rank.rank].write(final=final)

    @contextmanager
    def _explained(self) -> Iterator[None]:
        try:
            yield
        except OSError as error:
            self._closed = True
            why = "it is a file" if self.path.is_file() else reason(error)
            raise StorageError(f"cannot write events in {self.path}: {why}; choose another folder") from error


class _EventFile:
    """One rank's events, framed by TensorBoard's `RecordWriter`. Its `EventFileWriter` adds only a thread."""

    def __init__(self, rank: RankRecord, folder: Path, events: Any, framing: Any) -> None:
        self._rank, self._protos, self._framing = rank, events, framing
        self._started = self._now = rank.state.get("started") or time.time()
        key = hashlib.sha256(f"{self._started!r} {rank.rank}".encode()).hexdigest()[:8]
        self._path = folder / f"events.out.tfevents.{int(self._started):010d}.nbtrain-{key}"
        self._first_step = sys.maxsize
        self._cursors: dict[str, Cursor] = defaultdict(Cursor)
        self._media_sent: set[tuple[int, str, int]] = set()
        self._kinds = dict.fromkeys(_TAGS.values(), "scalar")
        folder.mkdir(exist_ok=True)
        self._path.write_bytes(b"")
        self._append(iter([events.Event(wall_time=self._started, file_version="brain.Event:2")]))

    def write(self, *, final: bool) -> None:
        tables = ("steps", "metrics", "media")
        deltas = {name: self._rank[name].since(self._cursors[name]) for name in tables}
        relabelled = any(deltas[name].reset and self._cursors[name].rows for name in ("steps", "metrics"))
        if relabelled:
            deltas = {name: self._rank[name].since(Cursor()) for name in tables}
            self._take_back()
        for delta in deltas.values():
            if delta.rows:
                self._first_step = min(self._first_step, int(delta.columns["step"][0]))
        self._cursors = {name: delta.cursor for name, delta in deltas.items()}
        steps = deltas["steps"].columns
        self._append(self._step_events(steps))
        self._append(self._logged_events(deltas["metrics"].columns, steps, overridable=False))
        if final and not len(self._rank["steps"]):
            # With no steps, a logged loss has no column to come from.
            self._append(self._logged_events(self._rank["metrics"].columns(), steps, overridable=True))
        self._append(self._media_events(deltas["media"].columns, steps, reset=deltas["media"].reset))
        if len(steps["step"]):
            self._now = self._time_of(int(steps["step"][-1]), steps)

    def _take_back(self) -> None:
        """Events cannot be removed, but after this one TensorBoard forgets those from its step on."""
        restart = self._protos.SessionLog(status=self._protos.SessionLog.START)
        self._append(
            iter([self._protos.Event(wall_time=self._now, step=self._first_step, session_log=restart)])
        )
        self._media_sent.clear()

    def _append(self, events: Iterator[Any]) -> None:
        while some := list(islice(events, 500)):
            buffer = io.BytesIO()
            writer = self._framing.RecordWriter(buffer)
            for event in some:
                writer.write(event.SerializeToString())
            with Unbuffered(self._path, "a") as file:
                file.write(buffer.getvalue())

    def _time_of(self, step: int, steps: Arrays) -> float:
        row = min(int(np.searchsorted(steps["step"], step)), len(steps["step"]) - 1)
        known = row >= 0 and np.isfinite(steps["start_s"][row])
        return self._started + float(steps["start_s"][row]) if known else self._now

    def _event(self, step: int, steps: Arrays) -> Any:
        return self._protos.Event(step=step, wall_time=self._time_of(step, steps))

    def _tag(self, name: str, kind: str) -> str:
        """A tag holds one kind of data, so a name that is used for a second kind gets a suffix."""
        tag = printable(name)
        return tag if self._kinds.setdefault(tag, kind) == kind else f"{tag}/{kind}"

    def _step_events(self, steps: Arrays) -> Iterator[Any]:
        columns = [
            (tag, steps[name], known)
            for name, tag in _TAGS.items()
            if (known := ~np.isnan(steps[name]) | steps.get(f"nan_{name}", False)).any()
        ]
        for row, step in enumerate(steps["step"].tolist()):
            event = self._event(step, steps)
            for tag, values, known in columns:
                if known[row]:
                    event.summary.value.add(tag=tag, simple_value=float(values[row]))
            yield event

    def _logged_events(self, metrics: Arrays, steps: Arrays, *, overridable: bool) -> Iterator[Any]:
        rows = zip(metrics["step"].tolist(), metrics["name"], metrics["value"].tolist(), strict=True)
        wanted = (row for row in rows if (row[1] in OVERRIDABLE) == overridable)
        for step, logged in groupby(wanted, key=lambda row: row[0]):
            event = self._event(step, steps)
            for _, name, value in logged:
                event.summary.value.add(tag=self._tag(name, "scalar"), simple_value=value)
            yield event

    def _media_events(self, media: Arrays, steps: Arrays, *, reset: bool) -> Iterator[Any]:
        # Thinning resets the table to rows that were mostly sent already.
        sent = self._media_sent if reset else set()
        if reset:
            self._media_sent = set()
        for step, name, kind, data in zip(
            media["step"].tolist(), media["name"], media["kind"], media["data"], strict=True
        ):
            key = (step, name, hash(data))
            self._media_sent.add(key)
            if key not in sent and kind in _FILLERS:
                event = self._event(step, steps)
                _FILLERS[kind](event.summary.value.add(tag=self._tag(name, kind)), data)
                yield event


def _fill_text(value: Any, data: bytes) -> None:
    value.metadata.plugin_data.plugin_name = "text"
    value.tensor.dtype = "DT_STRING"
    value.tensor.tensor_shape.dim.add(size=1)
    value.tensor.string_val.append(data)


def _fill_image(value: Any, data: bytes) -> None:
    value.image.width, value.image.height, _, colour = struct.unpack(">IIBB", data[16:26])
    value.image.colorspace = {0: 1, 4: 2, 6: 4}.get(colour, 3)
    value.image.encoded_image_string = data


def _fill_audio(value: Any, data: bytes) -> None:
    with wave.open(io.BytesIO(data)) as sound:
        value.audio.num_channels, _, value.audio.sample_rate, value.audio.length_frames = sound.getparams()[
            :4
        ]
    value.audio.encoded_audio_string, value.audio.content_type = data, "audio/wav"


_FILLERS = {"text": _fill_text, "image": _fill_image, "audio": _fill_audio}
