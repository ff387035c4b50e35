"""`%%gputime` and `%gputime`."""

from __future__ import annotations

import argparse
import contextlib
import textwrap
from pathlib import Path
from typing import Any

from IPython.core.error import UsageError
from IPython.core.magic import Magics, line_cell_magic, magics_class, needs_local_scope, no_var_expand

from nbtrain.errors import NbtrainError
from nbtrain.notebook.always import MAX_KEPT_RUNS, RUNS_NAME, EveryCell
from nbtrain.notebook.cells import AwaitCellMagic, Cell
from nbtrain.notebook.flags import Flags, prints_help, variable_name
from nbtrain.session.flags import add_profile_flags, profile_arguments
from nbtrain.session.run import Run


def _parser() -> Flags:
    parser = Flags("%%gputime", "Run the code once, and show where its time and memory go.")
    parser.add_argument("-o", dest="output", type=variable_name, metavar="NAME", help="store the Run")
    parser.add_argument("--config", metavar="EXPR", help="a variable that holds the hyperparameters")
    add_profile_flags(parser)
    switch = parser.add_mutually_exclusive_group()
    switch.add_argument(
        "--on", action="store_true", help="profile every later cell, and show those that train"
    )
    switch.add_argument("--off", action="store_true", help="stop doing so")
    return parser


def _arguments(flags: argparse.Namespace, namespace: dict[str, Any]) -> dict[str, Any]:
    arguments = profile_arguments(flags)
    if flags.config is not None:
        try:
            arguments["config"] = eval(flags.config, namespace)
        except Exception as error:
            raise UsageError(f"--config {flags.config}: {error}; define it in an earlier cell") from None
    return arguments


def _flags_only(shell: Any, line: str, *, alone: bool = False) -> argparse.Namespace:
    parser = _parser()
    # A cell's code is not on this line, so `{folder}` and `$name` can be filled in as in other magics.
    flags, rest = parser.split(shell.var_expand(line))
    if rest and not rest.startswith("#"):
        parser.error(f"{rest!r} is not a flag; put code on the next line, and a name after --name")
    if (flags.on or flags.off) and not alone:
        parser.error(
            "--on and --off are for later cells; write %gputime --on, with one %, in a cell of its own"
        )
    parser.check_folders(flags)
    return flags


def profile_options(shell: Any, line: str) -> tuple[dict[str, Any], str | None]:
    """The arguments of `profile` that the flags after `%%gputime` set, and the name after `-o`."""
    flags = _flags_only(shell, line)
    return _arguments(flags, shell.user_ns), flags.output


def _check_for_every_cell(arguments: dict[str, Any]) -> None:
    """A wrong flag is an error now, and not in each later cell."""
    from nbtrain.session.profiling import profile

    try:
        profile(**arguments)
        if "save" in arguments:
            # Absolute, since a later cell may change folder.
            folder = arguments["save"] = Path(arguments["save"]).expanduser().absolute()
            folder.mkdir(parents=True, exist_ok=True)
    except NbtrainError as error:
        raise UsageError(str(error)) from None
    except OSError as error:
        raise UsageError(f"cannot save runs in {folder}: {error.strerror}; choose another folder") from None


@magics_class
class GpuTimeMagics(Magics):
    shell: Any

    @no_var_expand
    @needs_local_scope
    @line_cell_magic
    @prints_help
    def gputime(self, line: str, cell: str | None = None, local_ns: dict[str, Any] | None = None) -> Any:
        """Run the code once, and show where its time and memory go.

        %%gputime [flags]
        for x, y in loader: ...

        %gputime [flags] train(model)

        %gputime --on [flags]
        """
        __tracebackhide__ = True
        if cell is None:
            if {"--on", "--off"} & set(_parser().leading_words(line)[0]):
                return self._switch(_flags_only(self.shell, line, alone=True))
            flags, statement = _parser().split(line)
            if not statement:
                raise UsageError("%gputime needs code on its line; for a whole cell, write %%gputime")
            code = Cell(self.shell, statement)
            if code.awaits:
                raise UsageError("%gputime cannot await; write %%gputime on the cell's first line")
        else:
            flags = _flags_only(self.shell, line)
            code = Cell(self.shell, cell, header=f"%%gputime {line}")
            if code.awaits:
                return self._run_async(code, flags)
        with self._profiling(flags):
            return code.run(local_ns if cell is None else None)

    def _switch(self, flags: argparse.Namespace) -> None:
        arguments = {"grad_norms": "sampled", **_arguments(flags, self.shell.user_ns)}
        if flags.on:
            _check_for_every_cell(arguments)
        if earlier := EveryCell.of(self.shell):
            earlier.turn_off()
        if flags.on:
            name = flags.output or RUNS_NAME
            kept = self.shell.user_ns.get(name)
            # Turning it on again keeps the runs so far.
            is_runs = type(kept) is list and all(isinstance(each, Run) for each in kept)
            runs = self.shell.user_ns[name] = kept if is_runs else []
            EveryCell(self.shell, arguments, runs).turn_on()
            print(
                f"nbtrain profiles every later cell that trains, until %gputime --off. "
                f"The last {MAX_KEPT_RUNS} runs are in the list {name}."
                + (f" All are saved in {arguments['save']}." if "save" in arguments else "")
                + (" The flags of the earlier --on no longer apply." if earlier else "")
            )
        else:
            print("nbtrain no longer profiles every cell." if earlier else "%gputime --on was not in effect.")

    async def _run_async(self, code: Cell, flags: argparse.Namespace) -> Any:
        __tracebackhide__ = True
        with self._profiling(flags):
            return await code.run_async()

    def _profiling(self, flags: argparse.Namespace) -> contextlib.ExitStack:
        from nbtrain.session.profiling import profile

        arguments = {"name": flags.output, **_arguments(flags, self.shell.user_ns)}
        stack = contextlib.ExitStack()
        try:
            run = stack.enter_context(profile(**arguments))
        except NbtrainError as error:
            raise UsageError(str(error)) from None
        if flags.output:
            self.shell.user_ns[flags.output] = run
        return stack


def register(shell: Any) -> None:
    method = GpuTimeMagics.gputime
    if "options:" not in (method.__doc__ or ""):
        method.__doc__ = f"{method.__doc__}\n{textwrap.indent(_parser().format_help(), ' ' * 8)}"
    shell.register_magics(GpuTimeMagics)
    AwaitCellMagic(shell, "gputime").register()
