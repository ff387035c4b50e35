"""The dashboard's scripts and styles, each joined into one text that needs no server."""

from __future__ import annotations

import re
from functools import cache
from pathlib import Path

from nbtrain.views.palette import theme_css

STATIC = Path(__file__).parent / "static"
_LIBRARY = STATIC / "vendor" / "uPlot.iife.min.js"
_LIBRARY_CSS = STATIC / "vendor" / "uPlot.min.css"
_IMPORT = re.compile(r'^import .* from "\./(.+)";$', re.MULTILINE)
_EXPORT = re.compile(r"^export (?!default)")

MISSING = "the chart library is not in this copy of nbtrain; install nbtrain with pip, whose build fetches it"


def built() -> bool:
    """False in a bare source tree, where the build has not copied uPlot in."""
    return _LIBRARY.is_file() and _LIBRARY_CSS.is_file()


@cache
def script(entry: str) -> str:
    """uPlot, then the module `entry` after all that it imports.

    The modules end up in one scope, so their top-level names must differ.
    """
    sources: dict[str, str] = {}

    def visit(name: str) -> None:
        if name not in sources:
            text = (STATIC / name).read_text(encoding="utf-8")
            for imported in _IMPORT.findall(text):
                visit(imported)
            sources[name] = " ".join(_EXPORT.sub("", line) for line in _lines(_IMPORT.sub("", text)))

    visit(entry)
    return "\n".join((_LIBRARY.read_text(encoding="utf-8").strip(), *sources.values()))


@cache
def styles() -> str:
    own = "".join(_lines((STATIC / "dashboard.css").read_text(encoding="utf-8")))
    return "\n".join((theme_css(), _LIBRARY_CSS.read_text(encoding="utf-8"), own))


def _lines(text: str) -> list[str]:
    """Without indentation and comments, which in these files take whole lines: every report holds a copy."""
    stripped = (line.strip() for line in text.splitlines())
    return [line for line in stripped if line and not line.startswith(("//", "/*"))]
