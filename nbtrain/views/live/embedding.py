"""Dashboards that users place in layouts of their own, and that follow a run while it lasts."""

from __future__ import annotations

from typing import TYPE_CHECKING, Any
from weakref import WeakKeyDictionary

from nbtrain.record.model import Record
from nbtrain.views.charts import assets

if TYPE_CHECKING:
    from nbtrain.views.live.widget import Feed

_following: WeakKeyDictionary[Record, list[Feed]] = WeakKeyDictionary()


def embeddable(record: Record) -> Any:
    """An ipywidgets widget with the run's dashboard; in a source tree that was not built, its picture."""
    if not assets.built():
        import ipywidgets

        from nbtrain.views.charts.picture import png_of

        return ipywidgets.Image(value=png_of(record), format="png")

    from nbtrain.views.live.widget import Feed

    feed = Feed(record)
    if record.status == "running":
        _following.setdefault(record, []).append(feed)
    return feed.widget


def refresh_embedded(record: Record) -> None:
    for feed in _following.get(record, ()):
        feed.refresh(record)


def finish_embedded(record: Record) -> None:
    for feed in _following.pop(record, ()):
        feed.finish(record)
