"""`%%ranks`."""

from __future__ import annotations

import argparse
import re
import shlex
import textwrap
from typing import Any

from IPython.core.error import UsageError
from IPython.core.magic import Magics, cell_magic, magics_class, no_var_expand

from nbtrain.errors import NbtrainError
from nbtrain.notebook.cells import Cell
from nbtrain.notebook.flags import Flags, prints_help, variable_name
from nbtrain.notebook.gputime import profile_options
from nbtrain.session.flags import add_profile_flags, profile_arguments

_GPUTIME_LINE = re.compile(r"(\s*)(%%gputime(?:[ \t]+(.*))?)$", re.MULTILINE)
# These flags of `%%gputime` are about the whole job; the others are about each rank's profile.
_JOB_OPTIONS = ("device", "save", "live", "report")


def _variable_names(text: str) -> list[str]:
    # A number is N, which argparse takes for one more name when it comes after `--pull`.
    return [text] if text.isdecimal() else [variable_name(name) for name in text.split(",") if name]


def _parser() -> Flags:
    parser = Flags("%%ranks", "Run the cell on N processes that form a process group, and profile each.")
    add = parser.add_argument
    add("nprocs", nargs="?", type=int, metavar="N", help="how many ranks; by default, one for each GPU")
    add("-o", dest="output", type=variable_name, metavar="NAME", help="store the Job")
    add(
        "--pull",
        nargs="+",
        action="extend",
        default=[],
        type=_variable_names,
        metavar="NAME",
        help="bring rank 0's variable back",
    )
    add("--backend", help="nccl or gloo; by default, nccl when each rank has a GPU")
    add("--timeout", type=float, metavar="SECONDS", help="stop the job then, and show where it was")
    add("--no-wait", dest="wait", action="store_false", help="leave the notebook usable while it trains")
    add("--no-init-group", dest="init_group", action="store_false", help="start no process group")
    add("--engine", help="torchrun, slurm, or a variable that holds an engine's options")
    add_profile_flags(parser)
    return parser


def _parse(line: str) -> argparse.Namespace:
    parser = _parser()
    try:
        flags = parser.parse_words(shlex.split(line, comments=True))
    except ValueError as error:
        parser.error(str(error))
    parser.check_folders(flags)
    words = [word for group in flags.pull for word in group]
    flags.pull = [word for word in words if not word.isdecimal()]
    if words and not flags.pull:
        parser.error("--pull needs the name of a variable")
    for number in filter(str.isdecimal, words):
        if flags.nprocs is not None:
            parser.error(f"the number of ranks is given twice, as {flags.nprocs} and {number}; keep one")
        flags.nprocs = int(number)
    return flags


@magics_class
class RankMagics(Magics):
    shell: Any

    @no_var_expand
    @cell_magic
    @prints_help
    def ranks(self, line: str, cell: str) -> Any:
        """Run the cell on N processes that form a process group, and profile each.

        It can use what earlier cells defined. What it assigns stays on the ranks, unless it is pulled.

        %%ranks 2 --pull model
        model = nbtrain.distributed.wrap_ddp(Net())
        ...
        """
        __tracebackhide__ = True
        flags, namespace = _parse(self.shell.var_expand(line)), self.shell.user_ns
        options, run_name = profile_arguments(flags), None
        if match := _GPUTIME_LINE.match(cell):
            from_gputime, run_name = profile_options(self.shell, match[3] or "")
            options |= from_gputime
            cell = f"{match[1]}# {match[2]}{cell[match.end() :]}"
        code = Cell(self.shell, cell, header=f"%%ranks {line}")
        if code.awaits:
            raise UsageError("ranks have no event loop to await on; call asyncio.run(...) instead")
        try:
            job = self._start(code, flags, {"name": run_name or flags.output, **options})
        except NbtrainError as error:
            raise UsageError(str(error)) from None
        if flags.output:
            namespace[flags.output] = job
        if run_name:
            namespace[run_name] = job.run
        if not flags.wait:
            return None if flags.output else job
        results = job.wait().results
        return None if code.quiet or all(result is None for result in results) else results

    def _start(self, code: Cell, flags: argparse.Namespace, options: dict[str, Any]) -> Any:
        from nbtrain.jobs.cells import cell_task
        from nbtrain.jobs.launch import start_job

        namespace = self.shell.user_ns
        task = cell_task(code.tree, code.filename, namespace, flags.pull)
        named = flags.engine in ("torchrun", "slurm", "local")
        return start_job(
            task,
            flags.nprocs,
            backend=flags.backend,
            timeout=flags.timeout,
            wait=flags.wait,
            init_group=flags.init_group,
            engine=flags.engine if named else namespace.get(flags.engine, flags.engine),
            profile={name: value for name, value in options.items() if name not in _JOB_OPTIONS},
            namespace=namespace,
            notes=task.unpulled_note(),
            **{name: value for name, value in options.items() if name in _JOB_OPTIONS},
        )


def register(shell: Any) -> None:
    method = RankMagics.ranks
    if "options:" not in (method.__doc__ or ""):
        method.__doc__ = f"{method.__doc__}\n{textwrap.indent(_parser().format_help(), ' ' * 8)}"
    shell.register_magics(RankMagics)
