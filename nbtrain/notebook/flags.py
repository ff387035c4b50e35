"""A magic's flags: wrong ones are a usage error, and any code after them is left as it was typed."""

from __future__ import annotations

import argparse
import keyword
import re
from typing import NoReturn

from IPython.core.error import UsageError

_WORD = re.compile(r"""\s*((?:[^\s"']|"[^"]*"|'[^']*')+)""")
_QUOTED = re.compile(r""""([^"]*)"|'([^']*)'""")


def variable_name(text: str) -> str:
    if not text.isidentifier() or keyword.iskeyword(text):
        raise argparse.ArgumentTypeError(f"{text!r} is not a name that a variable can have")
    return text


class Flags(argparse.ArgumentParser):
    def __init__(self, magic: str) -> None:
        super().__init__(prog=magic, add_help=False, allow_abbrev=False)

    def error(self, message: str) -> NoReturn:
        raise UsageError(f"{message}\n{self.format_usage().strip()}")

    def split(self, line: str) -> tuple[argparse.Namespace, str]:
        """The flags at the start of the line, and the rest of it. `--` ends the flags."""
        takes_value = {
            name for action in self._actions if action.nargs != 0 for name in action.option_strings
        }
        words: list[str] = []
        at, is_value = 0, False
        while (match := _WORD.match(line, at)) and (is_value or re.match(r"--|-[A-Za-z]", match[1])):
            at = match.end()
            if match[1] == "--" and not is_value:
                break
            # Not shlex, which would eat the backslashes of a Windows path.
            words.append(_QUOTED.sub(lambda quoted: quoted[1] or quoted[2] or "", match[1]))
            is_value = not is_value and match[1] in takes_value
        return self.parse_args(words), line[at:].strip()
