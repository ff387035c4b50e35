"""`--pull`: rank 0 saves its variables, and the launcher puts them into the notebook's own objects."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import torch
from torch.optim import Optimizer
from torch.optim.lr_scheduler import LRScheduler

from nbtrain.jobs.pickling import in_place, pickler
from nbtrain.jobs.pickling.diagnosis import ShippingError
from nbtrain.jobs.pickling.wrappers import unwrap_model


@dataclass
class Pulled:
    """What rank 0 saves."""

    variables: dict[str, Any]
    changes: dict[int, Any]  # see `in_place.Changes`
    missing: dict[str, str]  # why, by name
    left_behind: list[str]  # optimizers and schedulers that have state for the pulled parameters


@dataclass
class Pull:
    """Travels with the task. `parts` are those of the notebook's variables, or on a rank its copies."""

    names: list[str] = field(default_factory=list)
    parts: list[tuple[Any, type]] = field(default_factory=list)

    def link(self, variables: Mapping[str, Any]) -> None:
        """Call it before packing, with the variables that are sent."""
        self.parts = in_place.mutable_parts(variables[name] for name in self.names if name in variables)

    def save(self, namespace: Mapping[str, Any], target: Path, received: Sequence[Any]) -> None:
        """On rank 0. One value that cannot be sent must not cost the others, which may have taken hours."""
        variables = {name: namespace[name] for name in self.names if name in namespace}
        missing = {name: "rank 0 never assigned it" for name in self.names if name not in namespace}
        with suppress(ShippingError):
            return self._write(variables, missing, namespace, target, received)
        # Each is tried alone, since the error may name a global that a method uses, and not the variable.
        for name in list(variables):
            try:
                self._write({name: variables[name]}, {}, {}, target, received)
            except ShippingError as error:
                del variables[name]
                missing[name] = str(error)
        return self._write(variables, missing, namespace, target, received)

    def _write(
        self,
        variables: dict[str, Any],
        missing: dict[str, str],
        namespace: Mapping[str, Any],
        target: Path,
        received: Sequence[Any],
    ) -> None:
        changes = in_place.collect_changes(variables.values(), self.parts)
        # A list or a dict is pulled through its placeholder.
        references = {id(obj): to for (obj, _), to in zip(self.parts, changes.references, strict=True)}
        values = {
            name: value if references.get(id(value)) is None else references[id(value)]
            for name, value in variables.items()
        }
        pulled = Pulled(values, changes.contents, missing, _left_behind(variables, namespace))
        pickler.pack(pulled, target, variables, received=[*received, *changes.references])

    def load(
        self, source: Path, sent: Sequence[Any], namespace: dict[str, Any]
    ) -> tuple[list[str], list[str]]:
        """In the notebook. Returns warnings for the user, and notes that only the report needs."""
        originals = [obj for obj, _ in self.parts]
        pulled: Pulled = pickler.unpack(source, torch.device("cpu"), sent=[*sent, *originals])[0]
        before = {name: _parameters(namespace.get(name)) for name in pulled.variables}
        in_place.apply_changes(pulled.changes, originals)
        for name, value in pulled.variables.items():
            # The notebook's own `torch.compile` wrapper stays.
            if name not in namespace or unwrap_model(namespace[name]) is not value:
                namespace[name] = value
        for obj in in_place.reachable(pulled.variables.values()):
            if issubclass(type(obj), Optimizer):
                in_place.move_state_to_parameters(obj)

        warnings = [not_pulled([name], why) for name, why in pulled.missing.items()]
        warnings += _stale_optimizers(before, namespace)
        notes = []
        if kept := [name for name in pulled.left_behind if name in namespace]:
            warnings.append(
                f"The state of {_listed(kept)} stayed on the ranks, so further training will not continue "
                f"from it. `--pull {' '.join([*self.names, *kept])}` brings it back."
            )
        if others := [name for name in pulled.left_behind if name not in namespace]:
            notes.append(f"The state of {_listed(others)} stayed on the ranks.")
        return warnings, notes


def not_pulled(names: Sequence[str], why: str) -> str:
    return f"{_listed(names)} {'was' if len(names) == 1 else 'were'} not pulled: {why}."


def _listed(names: Sequence[str]) -> str:
    *others, last = (f"`{name}`" for name in names)
    return f"{', '.join(others)} and {last}" if others else last


def _parameters(value: Any) -> dict[int, Any]:
    """Those of a model or an optimizer, by id."""
    if issubclass(type(value), torch.nn.Module):
        return {id(parameter): parameter for parameter in value.parameters()}
    if issubclass(type(value), Optimizer):
        return {id(parameter): parameter for group in value.param_groups for parameter in group["params"]}
    return {}


def _left_behind(variables: Mapping[str, Any], namespace: Mapping[str, Any]) -> list[str]:
    pulled = {id(obj): obj for obj in in_place.reachable(variables.values())}

    def has_state(value: Any) -> bool:
        if issubclass(type(value), LRScheduler):
            return bool(value.last_epoch > 0 and _parameters(value.optimizer).keys() & pulled.keys())
        is_optimizer = issubclass(type(value), Optimizer)
        return is_optimizer and any(state and id(key) in pulled for key, state in value.state.items())

    return [name for name, value in namespace.items() if id(value) not in pulled and has_state(value)]


def _stale_optimizers(before: Mapping[str, dict[int, Any]], namespace: Mapping[str, Any]) -> list[str]:
    """Warnings about optimizers that hold parameters which a pulled model no longer has."""
    models = [name for name in before if issubclass(type(namespace[name]), torch.nn.Module)]
    dropped = {name: before[name].keys() - _parameters(namespace[name]).keys() for name in models}
    return [
        f"The cell gave `{model}` new parameters, and `{name}` still updates the old ones. "
        f"Create `{name}` again before you train with it."
        for name, value in list(namespace.items())
        if issubclass(type(value), Optimizer) and not name.startswith("_")
        for model in models
        if dropped[model] & _parameters(value).keys()
    ]
