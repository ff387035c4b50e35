"""The `%gputimeit` and `%%gputimeit` magics."""

from __future__ import annotations

import argparse
import ast
import dataclasses
import sys
import types
from collections.abc import Callable, Mapping
from typing import Any

from IPython.core.error import UsageError
from IPython.core.magic import Magics, line_cell_magic, magics_class, needs_local_scope, no_var_expand
from IPython.display import display

from nbtrain.errors import ArgumentError
from nbtrain.notebook.cells import cell_number
from nbtrain.notebook.flags import Flags, device_name, prints_help, variable_name


@magics_class
class BenchMagics(Magics):
    @no_var_expand
    @needs_local_scope
    @line_cell_magic
    @prints_help
    def gputimeit(self, line: str, cell: str | None = None, local_ns: dict[str, Any] | None = None) -> None:
        """Time a statement or a cell over many calls, as %timeit does, but waiting for the GPU.

        Usage:
          %gputimeit [flags] statement
          %%gputimeit [flags] [setup statement]
          code

        -r, --repeat N   timed calls; by default, as many as fit half a second
        -n, --number N   the same; given with -r, the two are multiplied
        -w, --warmup N   untimed calls after the first
        -d, --device D   "cpu", "cuda:1", ...; by default, the one that the code keeps busy
        -o, --output V   store the Benchmark in the variable V
        -q, --quiet      show nothing

        The setup statement runs once, untimed. Names that the code assigns do not outlive the magic.
        """
        from nbtrain.devices import resolve
        from nbtrain.session.benchmark import bench

        shell: Any = self.shell
        flags = _flags("%gputimeit" if cell is None else "%%gputimeit")
        options, rest = flags.split(line)
        if not (rest if cell is None else cell).strip():
            flags.error("there is no code to time")
        try:
            resolve(options.device)
        except ArgumentError as error:
            raise UsageError(str(error)) from None

        __tracebackhide__ = True
        call = _compile(shell, rest, cell, local_ns or {})
        number, repeat = options.number, options.repeat
        calls = number * repeat if number and repeat else number or repeat
        result = bench(call, warmup=options.warmup, repeat=calls, device=options.device)
        result = dataclasses.replace(result, name=options.output)
        if options.output:
            shell.user_ns[options.output] = result
        if not options.quiet:
            display(result)


def _flags(magic: str) -> Flags:
    def at_least(minimum: int) -> Callable[[str], int]:
        def count(text: str) -> int:
            if not text.isdecimal() or int(text) < minimum:
                raise argparse.ArgumentTypeError(f"{text!r} is not a whole number from {minimum} up")
            return int(text)

        return count

    flags = Flags(magic, "Time a statement or a cell over many calls, waiting for the GPU.")
    add = flags.add_argument
    add("-r", "--repeat", type=at_least(1), metavar="N", help="timed calls; by default, half a second's")
    add("-n", "--number", type=at_least(1), metavar="N", help="the same; with -r, the two are multiplied")
    add("-w", "--warmup", type=at_least(0), metavar="N", help="untimed calls after the first")
    add("-d", "--device", type=device_name, help="by default, the one that the code keeps busy")
    add("-o", "--output", type=variable_name, metavar="NAME", help="store the Benchmark")
    add("-q", "--quiet", action="store_true", help="show nothing")
    return flags


def _compile(
    shell: Any, first_line: str, cell: str | None, local_ns: Mapping[str, Any]
) -> Callable[[], None]:
    """Run any setup, and make a function of the code. Its lines keep their numbers in the cell."""
    source = first_line if cell is None else f"{first_line or '# %%gputimeit'}\n{cell}"
    filename = shell.compile.cache(source, cell_number(shell), raw_code=f"%gputimeit {source}")
    first = _statements(shell, first_line, filename, 0)
    setup, body = ([], first) if cell is None else (first, _statements(shell, cell, filename, 1))

    # Names that the code assigns start with the user's values, so that `x = x @ w` works and keeps `x`.
    assigned = _assigned([*setup, *body], filename)
    inherited = {name: shell.user_ns[name] for name in assigned if name in shell.user_ns}
    if local_ns is not shell.user_ns:
        declared = {name for node in (*setup, *body) if isinstance(node, ast.Global) for name in node.names}
        inherited |= {
            name: value for name, value in local_ns.items() if name.isidentifier() and name not in declared
        }
    kept = (inherited.keys() | _assigned(setup, filename)) & _assigned(body, filename)

    module = ast.parse(f"def setup({', '.join(inherited)}):\n def timed(): pass\n return timed")
    outer: Any = module.body[0]
    inner = outer.body[0]
    # Under any other name, a traceback would look for a `def` in the cell, and show the wrong lines.
    outer.name = inner.name = outer.body[1].value.id = "<module>"
    inner.lineno = 1
    inner.body = [
        *([ast.Nonlocal(sorted(kept))] if kept else []),
        *map(_without_annotation, body),
        ast.Pass(),
    ]
    outer.body[:0] = setup
    made: dict[str, Any] = {}
    exec(
        compile(ast.fix_missing_locations(module), filename, "exec", dont_inherit=True),
        shell.user_global_ns,
        made,
    )
    call: Callable[[], None] = made["<module>"](**inherited)
    if sys.version_info >= (3, 11):
        call.__code__ = call.__code__.replace(co_qualname="<module>")
    return call


def _statements(shell: Any, text: str, filename: str, lines_before: int) -> list[ast.stmt]:
    # IPython drops leading blank lines.
    blank = text[: len(text) - len(text.lstrip())].count("\n")
    tree = shell.transform_ast(
        ast.parse("\n" * (lines_before + blank) + shell.transform_cell(text), filename)
    )
    # A `return` or `yield` would be legal inside our function, and would change what is timed.
    compile(tree, filename, "exec", dont_inherit=True)
    statements: list[ast.stmt] = tree.body
    return statements


def _assigned(statements: list[ast.stmt], filename: str) -> set[str]:
    module: Any = ast.parse("def scope(): pass")
    module.body[0].body += statements
    constants = compile(module, filename, "exec", dont_inherit=True).co_consts
    code = next(constant for constant in constants if isinstance(constant, types.CodeType))
    return {name for name in (*code.co_varnames, *code.co_cellvars) if name.isidentifier()}


def _without_annotation(statement: ast.stmt) -> ast.stmt:
    """Python refuses an annotation on a `nonlocal` name."""
    if not isinstance(statement, ast.AnnAssign):
        return statement
    plain = ast.Pass() if statement.value is None else ast.Assign([statement.target], statement.value)
    return ast.copy_location(plain, statement)


def register(shell: Any) -> None:
    shell.register_magics(BenchMagics)
