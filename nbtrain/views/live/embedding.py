"""`run.show()`: dashboards that users place themselves, and that follow a run while it lasts."""

from __future__ import annotations

from typing import Any
from weakref import WeakKeyDictionary

from nbtrain.record.model import Record
from nbtrain.views.charts import assets
from nbtrain.views.live.displays import WidgetOutputs
from nbtrain.views.live.frontend import Output


class _Embedded:
    """A widget is gone when its kernel is. So where it is displayed alone, it leaves plain HTML behind."""

    def __init__(self, record: Record) -> None:
        from nbtrain.views.live.widget import Feed

        self.feed = Feed(record)
        self.feed.widget.on_display = self._display
        self._shown: list[WidgetOutputs] = []

    def refresh(self, record: Record) -> None:
        self.feed.refresh(record)
        for outputs in self._shown:
            outputs.refresh()

    def finish(self, record: Record) -> None:
        self.feed.finish(record)
        while self._shown:
            outputs = self._shown.pop()
            outputs.snapshot.show(self._bundle())
            outputs.widget.empty()

    def _display(self) -> None:
        if self.feed.status.status == "running":
            self._shown.append(outputs := WidgetOutputs(self.feed, Output(), Output()))
            outputs.place()
        else:
            Output().show(self._bundle())

    def _bundle(self) -> dict[str, str]:
        from nbtrain.views.charts.html import dashboard_bundle

        feed = self.feed
        return dashboard_bundle(feed.widget.key, feed.line, feed.frame, feed.status)


_following: WeakKeyDictionary[Record, list[_Embedded]] = WeakKeyDictionary()


def embeddable(record: Record) -> Any:
    """An ipywidgets widget with the run's dashboard; in a source tree that was not built, its picture."""
    if not assets.built():
        import ipywidgets

        from nbtrain.views.charts.picture import png_of

        return ipywidgets.Image(value=png_of(record), format="png")

    embedded = _Embedded(record)
    if record.status == "running":
        _following.setdefault(record, []).append(embedded)
    return embedded.feed.widget


def refresh_embedded(record: Record) -> None:
    for embedded in _following.get(record, ()):
        embedded.refresh(record)


def finish_embedded(record: Record) -> None:
    for embedded in _following.pop(record, ()):
        embedded.finish(record)
