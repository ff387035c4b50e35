"""Turns settings into edits of the user's own lines."""

from __future__ import annotations

import ast
import functools
import linecache
import re
import textwrap
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import NamedTuple

from nbtrain.jobs.output.stacks import Frame
from nbtrain.tuning.survey import LoaderFacts, ModelFacts, Origin, Stack, Survey

_LOADER_PARAMETERS = (
    *("dataset", "batch_size", "shuffle", "sampler", "batch_sampler", "num_workers", "collate_fn"),
    "pin_memory",
)
_DEFAULTS = {"persistent_workers": "False", "prefetch_factor": "None", "foreach": "None"}
_TRAINER_CALLS = {"transformers": r"\w*TrainingArguments|[A-Z]{3,4}Config", "lightning": "Trainer"}
_FUNCTIONS = (ast.FunctionDef, ast.AsyncFunctionDef)


@dataclass(frozen=True)
class Source:
    """A cell or a file. `label` is "cell 3" or "train.py"."""

    label: str
    text: str

    @classmethod
    def of(cls, frame: Frame) -> Source:
        linecache.checkcache(frame.filename)  # a file may have been edited since it was last read
        return cls(frame.place.rpartition(", line")[0], "".join(linecache.getlines(frame.filename)))

    @functools.cached_property
    def tree(self) -> ast.Module:
        try:
            return ast.parse(self.text)
        except (SyntaxError, ValueError):
            return ast.Module([], [])

    @functools.cached_property
    def lines(self) -> list[str]:
        return self.text.split("\n")

    def offset(self, line: int, utf8_column: int) -> int:
        before = self.lines[line - 1].encode()[:utf8_column].decode()
        return sum(len(earlier) + 1 for earlier in self.lines[: line - 1]) + len(before)

    def span(self, node: ast.expr | ast.stmt | ast.keyword) -> tuple[int, int]:
        end = self.offset(node.end_lineno or 0, node.end_col_offset or 0)
        return self.offset(node.lineno, node.col_offset), end

    def code(self, node: ast.expr | ast.stmt | ast.keyword) -> str:
        return self.text[slice(*self.span(node))]

    def indent(self, line: int) -> str:
        return self.lines[line - 1].removesuffix(self.lines[line - 1].lstrip())

    def calls(self, pattern: str) -> Iterator[ast.Call]:
        """The calls of functions whose last name matches, the latest first."""
        calls = [node for node in ast.walk(self.tree) if isinstance(node, ast.Call)]
        for call in sorted(calls, key=lambda call: -call.lineno):
            if re.fullmatch(pattern, getattr(call.func, "attr", getattr(call.func, "id", ""))):
                yield call

    def statements_at(self, line: int) -> list[tuple[list[ast.stmt], ast.stmt]]:
        """The statements around a line, outermost first and each with its block, within its function."""
        found: list[tuple[list[ast.stmt], ast.stmt]] = []
        for node in ast.walk(self.tree):
            for block in (getattr(node, name, None) for name in ("body", "orelse", "finalbody")):
                for statement in block if isinstance(block, list) else ():
                    if _covers(statement, line):
                        found = [] if isinstance(statement, _FUNCTIONS) else [*found, (block, statement)]  # type: ignore[list-item]
        return found


class Edit(NamedTuple):
    """`text` replaces lines `first` to `last`; where `last` is less than `first`, it goes before `first`."""

    label: str
    first: int
    last: int
    text: str

    def __str__(self) -> str:
        if self.last < self.first:
            return f"# {self.label}: add before line {self.first}\n{self.text}"
        lines = f"line {self.first}" if self.first == self.last else f"lines {self.first} to {self.last}"
        return f"# {self.label}: replace {lines}\n{self.text}"


def _covers(node: ast.expr | ast.stmt, line: int) -> bool:
    return node.lineno <= line <= (node.end_lineno or 0)


def _names(root: ast.AST) -> set[str]:
    return {node.id for node in ast.walk(root) if isinstance(node, ast.Name)}


def _assigns(statement: ast.AST, name: str) -> bool:
    if not isinstance(statement, ast.Assign | ast.AnnAssign):
        return False
    targets = statement.targets if isinstance(statement, ast.Assign) else [statement.target]
    parts = (part for target in targets for part in getattr(target, "elts", [target]))
    return any(isinstance(part, ast.Name) and part.id == name for part in parts)


class Editor:
    """Collects the changes of all settings, so that two to one call make one edit.

    `earlier` is the code that ran before the trials, the latest first. What cannot be placed is a comment.
    """

    def __init__(self, survey: Survey, earlier: Sequence[Source] = ()) -> None:
        self._survey = survey
        self._sources: dict[str, Source] = {}
        for source in (*map(Source.of, reversed(survey.loop)), *earlier):
            self._sources.setdefault(source.label, source)
        self._arguments: dict[tuple[str, ast.Call], dict[str | int, str | None]] = {}
        self._splices: list[tuple[str, int, int, str]] = []
        self._additions: dict[tuple[str, int], list[str]] = {}
        self._comments: list[str] = []
        self._workers = {loader.key: loader.num_workers for loader in survey.loaders}

    def edits(self) -> list[Edit]:
        splices = list(self._splices)
        for (label, call), arguments in self._arguments.items():
            splices += [(label, *splice) for splice in _change_call(self._sources[label], call, arguments)]
        edits = [
            Edit(label, line, line - 1, "\n".join(text)) for (label, line), text in self._additions.items()
        ]
        for label, source in self._sources.items():
            edits += _as_edits(source, sorted(splice[1:] for splice in splices if splice[0] == label))
        return sorted(edits, key=lambda edit: (len(edit.label), edit))

    def code(self) -> str:
        edits = self.edits()
        parts = [*map(str, edits), *(["\n".join(dict.fromkeys(self._comments))] if self._comments else [])]
        imported = any(
            re.search(r"\bimport (.*, )?torch(\.[\w.]+)? *(,|#|;|$)", s.text, re.M)
            for s in self._sources.values()
        )
        if not imported and any(re.search(r"(?<!from )\btorch\.", edit.text) for edit in edits):
            parts.insert(0, "import torch")
        return "\n\n".join(parts)

    def add_comment(self, *lines: str) -> None:
        self._comments += [f"# {line}" for line in lines]

    def _source(self, frame: Frame) -> Source:
        source = Source.of(frame)
        return self._sources.setdefault(source.label, source)

    def _find(self, origin: Origin) -> tuple[Source, ast.Call] | None:
        pattern = r"\w*Loader" if origin.class_name.endswith("Loader") else re.escape(origin.class_name)
        if origin.made_at is not None:
            source = self._source(origin.made_at)
            calls = [call for call in source.calls(pattern) if _covers(call, origin.made_at.line)]
            if len(calls) == 1:
                return source, calls[0]
        every = [(source, call) for source in self._sources.values() for call in source.calls(pattern)]
        if (value := self._assigned_value(origin.variables)) is not None:
            # The call is on the right-hand side, or in a function that is called there.
            called = _names(value)
            functions = {
                node.name: node
                for source in reversed(self._sources.values())
                for node in source.tree.body
                if isinstance(node, ast.FunctionDef) and node.name in called
            }
            inside = {id(node) for root in (value, *functions.values()) for node in ast.walk(root)}
            every = [(source, call) for source, call in every if id(call) in inside]
        elif origin.variables or origin.made_at is not None:
            return None
        return every[0] if len({source.code(call) for source, call in every}) == 1 else None

    def _assigned_value(self, variables: list[str]) -> ast.expr | None:
        """The right side of the variables' latest assignment, other than one like `x = prepare(x)`."""
        found = [
            (node.col_offset > 0, rank, -node.lineno, node.value)
            for rank, source in enumerate(self._sources.values())
            for node in ast.walk(source.tree)
            if isinstance(node, ast.Assign | ast.AnnAssign)
            and node.value is not None
            and any(_assigns(node, name) for name in variables)
            and _names(node.value).isdisjoint(variables)
        ]
        return min(found, key=lambda entry: entry[:3])[3] if found else None

    def _find_batch_sampler(self, value: ast.expr) -> tuple[Source, ast.Call] | None:
        made = self._assigned_value([value.id]) if isinstance(value, ast.Name) else value
        every = ((source, call) for source in self._sources.values() for call in source.calls("BatchSampler"))
        return next((found for found in every if found[1] is made), None)

    def can_find(self, origin: Origin) -> bool:
        return self._find(origin) is not None

    def set_argument(self, origin: Origin, name: str, value: str | None) -> None:
        """Change the call that made an object. A value of None takes the argument out."""
        if (found := self._find(origin)) is None:
            if value is not None:
                subject = f"`{origin.variables[0]}`" if origin.variables else f"the {origin.class_name}"
                self.add_comment(f"Pass {name}={value} where {subject} is made.")
            return
        source, call = found
        if value is None and any(keyword.arg is None for keyword in call.keywords):
            value = _DEFAULTS.get(name)  # it cannot be taken out of `**options`
        position = _LOADER_PARAMETERS.index(name) if name in _LOADER_PARAMETERS else len(call.args)
        sampler = next((keyword.value for keyword in call.keywords if keyword.arg == "batch_sampler"), None)
        if name == "batch_size" and sampler is not None:
            # A DataLoader takes only one of the two. In a BatchSampler the size has the same position.
            if (found := self._find_batch_sampler(sampler)) is None:
                self.add_comment(f"Give the loader's batch_sampler a batch size of {value}.")
                return
            source, call = found
        key = position if position < len(call.args) else name
        self._arguments.setdefault((source.label, call), {})[key] = value

    def set_loader_argument(self, loader: LoaderFacts, name: str, value: str | None) -> None:
        if name == "num_workers":
            self._workers[loader.key] = int(value or 0)
        if self._survey.framework != "transformers":
            self.set_argument(loader.origin, name, value)
        elif name == "batch_size":
            self.set_trainer_argument("per_device_train_batch_size", value)
        else:
            self.set_trainer_argument(f"dataloader_{name}", value)

    def has_workers(self, loader: LoaderFacts) -> bool:
        """After the changes so far."""
        return self._workers[loader.key] > 0

    def _latest_call(self, pattern: str) -> tuple[Source, ast.Call] | None:
        return next(
            ((source, call) for source in self._sources.values() for call in source.calls(pattern)), None
        )

    def set_trainer_argument(self, name: str, value: str | None) -> None:
        """An argument of Transformers' `TrainingArguments`, or of Lightning's `Trainer`."""
        framework = self._survey.framework or ""
        if found := self._latest_call(_TRAINER_CALLS[framework]):
            self._arguments.setdefault((found[0].label, found[1]), {})[name] = value
        elif value is not None:
            self.add_comment(
                f"Pass {name}={value} to {'Trainer' if framework == 'lightning' else 'TrainingArguments'}."
            )

    def set_argument_of(self, function: str, value: str) -> bool:
        """Change the only argument in the latest call of a function. False if there is no such call."""
        found = self._latest_call(re.escape(function))
        if found is None or len(found[1].args) != 1:
            return False
        self._arguments.setdefault((found[0].label, found[1]), {})[0] = value
        return True

    def set_variable(self, name: str, value: str) -> None:
        """Change the constant in the variable's latest assignment."""
        constant = self._assigned_value([name])
        for source in self._sources.values():
            if isinstance(constant, ast.Constant) and constant in ast.walk(source.tree):
                self._splices.append((source.label, *source.span(constant), value))
                return
        self.add_comment(f"Set {name} to {value}.")

    def _add(self, source: Source, line: int, indent: str, lines: Sequence[str]) -> None:
        self._additions.setdefault((source.label, line), []).extend(indent + text for text in lines)

    def add_before_loop(self, *lines: str) -> None:
        frame = next(iter(self._survey.loop), None)
        around = self._source(frame).statements_at(frame.line) if frame else []
        if frame is None or not around:
            self.add_comment("Before the training loop:", *(f"    {line}" for line in lines))
            return
        source, outermost = self._source(frame), around[0][1]
        self._add(source, outermost.lineno, source.indent(outermost.lineno), lines)

    def add_for_model(self, model: ModelFacts, *templates: str) -> None:
        """Lines that change a model before it trains. "{model}" in them stands for it."""
        lines = [line.replace("{model}", model.expression or "model") for line in templates]
        frame = model.named_at
        around = self._source(frame).statements_at(frame.line) if frame else []
        if frame is None or not around:
            self.add_comment(f"After the {model.class_name} is made:", *(f"    {line}" for line in lines))
            return
        source, name = self._source(frame), re.split(r"\W", model.expression or "")[0]
        # Before the loop, but inside an outer loop that makes a new model each time round.
        made_inside = (
            statement
            for block, statement in reversed(around)
            if any(_assigns(node, name) for s in block[: block.index(statement)] for node in ast.walk(s))
        )
        statement = next(made_inside, around[0][1])
        self._add(source, statement.lineno, source.indent(statement.lineno), lines)

    def wrap_forward(self, header: str) -> None:
        """Put the statements from each forward pass up to its backward pass under a `with` line."""
        wrapped = [self._wrap(header, forward, backward) for forward, backward in self._survey.passes]
        if not wrapped or None in wrapped:
            self.add_comment("Run the forward pass and the loss, but not backward, under", f"    {header}")
        else:
            self._splices += list(dict.fromkeys(splice for splice in wrapped if splice))

    def _wrap(self, header: str, forward: Stack, backward: Stack) -> tuple[str, int, int, str] | None:
        pairs = list(zip(forward, backward, strict=False))
        if not pairs:
            return None
        start, end = next((pair for pair in pairs if pair[0] != pair[1]), pairs[-1])
        if (start.filename, start.function) != (end.filename, end.function):
            return None
        source = self._source(start)
        firsts, lasts = source.statements_at(start.line), source.statements_at(end.line)
        block = next((one for one, _ in reversed(firsts) if any(one is other for other, _ in lasts)), [])
        first = next((statement for one, statement in firsts if one is block), None)
        ends = [statement for one, statement in lasts if one is block]
        last = next((statement for statement in ends if "backward" in source.code(statement)), None)
        if first is None or last is None:
            return None
        indent = source.indent(first.lineno)
        if source.span(first)[0] != source.offset(first.lineno, len(indent)):
            return None  # it shares its line with a `for`
        inside = source.text[source.span(first)[0] : source.span(last)[0]].rstrip("; \t\n")
        body, rest = [inside] if inside else [], source.code(last)
        method = getattr(getattr(last, "value", None), "func", None)
        if (
            isinstance(method, ast.Attribute)
            and method.attr == "backward"
            and "(" in (computed := source.code(method.value))
            and "loss" not in _names(method)
        ):
            # The loss is computed in the statement that calls backward: `criterion(output, y).backward()`.
            body.append(f"loss = ({computed})" if "\n" in computed else f"loss = {computed}")
            rest = "loss.backward" + source.text[source.span(method)[1] : source.span(last)[1]]
        elif first is last:
            return None
        text = textwrap.indent("\n".join(indent + part for part in body), "    ")
        return source.label, source.span(first)[0], source.span(last)[1], f"{header}\n{text}\n{indent}{rest}"


def _change_call(
    source: Source, call: ast.Call, arguments: dict[str | int, str | None]
) -> Iterator[tuple[int, int, str]]:
    """Splices that leave the rest of the call as it was typed."""
    given: list[ast.expr | ast.keyword] = [*call.args, *call.keywords]
    given.sort(key=source.span)
    keywords = {keyword.arg: keyword for keyword in call.keywords}
    added: dict[str, str] = {}
    for name, value in arguments.items():
        if isinstance(name, int):
            yield *source.span(call.args[name]), str(value)
        elif name not in keywords:
            added |= {} if value is None else {name: value}
        elif value is not None:
            yield *source.span(keywords[name].value), value
        elif at := given.index(keywords[name]):
            yield source.span(given[at - 1])[1], source.span(keywords[name])[1], ""
        else:
            yield *source.span(keywords[name].value), "None"
    if not added:
        return
    end = source.span(call)[1]
    if None in keywords:
        # The dict may hold the same names.
        entries = "".join(f', "{name}": {value}' for name, value in added.items())
        yield *source.span(keywords[None].value), f"{{**{source.code(keywords[None].value)}{entries}}}"
    elif given and given[-1].lineno != call.lineno and call.end_lineno != given[-1].end_lineno:
        separator, at = f",\n{source.indent(given[-1].lineno)}", source.span(given[-1])[1]
        yield at, at, "".join(f"{separator}{name}={value}" for name, value in added.items())
    else:
        text = ", ".join(f"{name}={value}" for name, value in added.items())
        comma = ", " if given and not source.text[: end - 1].rstrip().endswith(",") else ""
        yield end - 1, end - 1, comma + text


def _as_edits(source: Source, splices: list[tuple[int, int, str]]) -> Iterator[Edit]:
    """Whole statements: splices are grouped by the lines of the simple statement that holds them."""
    groups: list[tuple[int, int, list[tuple[int, int, str]]]] = []
    for splice in splices:
        first, last = (source.text.count("\n", 0, offset) + 1 for offset in splice[:2])
        for _, statement in source.statements_at(first)[-1:]:
            if not hasattr(statement, "body"):
                first, last = statement.lineno, max(last, statement.end_lineno or 0)
        if groups and first <= groups[-1][1]:
            groups[-1] = groups[-1][0], max(last, groups[-1][1]), [*groups[-1][2], splice]
        else:
            groups.append((first, last, [splice]))
    for first, last, group in groups:
        at, end = source.offset(first, 0), source.offset(last, 0) + len(source.lines[last - 1])
        text = ""
        for start, stop, replacement in group:
            if start >= at:
                text, at = text + source.text[at:start] + replacement, stop
        yield Edit(source.label, first, last, text + source.text[at:end])
