"""The dashboard's scripts and styles, as the build bundled them (see hatch_build.py)."""

from __future__ import annotations

from functools import cache
from pathlib import Path
from typing import Literal

from nbtrain.views.palette import theme_css

STATIC = Path(__file__).parent / "static"
_BUNDLES = STATIC / "vendor"

MISSING = "this copy of nbtrain has no chart scripts; install nbtrain with pip, which builds them"


def built() -> bool:
    """False in a source tree that was never installed."""
    return all((_BUNDLES / name).is_file() for name in ("widget.js", "saved.js", "dashboard.css"))


@cache
def script(entry: Literal["widget.js", "saved.js"]) -> str:
    return (_BUNDLES / entry).read_text(encoding="utf-8")


@cache
def styles() -> str:
    return theme_css() + (_BUNDLES / "dashboard.css").read_text(encoding="utf-8")
