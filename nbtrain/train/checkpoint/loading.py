"""Putting named tensors into a module, whatever wrappers it has now or had when they were saved."""

from __future__ import annotations

import re
from collections import OrderedDict
from collections.abc import Iterable, Mapping
from dataclasses import dataclass
from typing import Any

from torch import Tensor, nn
from torch.nn.parameter import is_lazy

from nbtrain.devices.torch_compat import COMPILED_CHILD
from nbtrain.devices.torch_compat.training import EXTRA_STATE, copy_layer_versions
from nbtrain.train.checkpoint.formats import WeightsError
from nbtrain.train.checkpoint.prefixes import sample_of
from nbtrain.train.wrappers import PARALLEL, plain_name
from nbtrain.units import format_count

_WEIGHT_NORM = re.compile(r"\bparametrizations\.(\w+)\.original([01])$")


@dataclass(frozen=True)
class MatchedWeights:
    """Tensors under the module's own keys, checked but not yet loaded."""

    module: nn.Module
    state: Mapping[str, Any]
    missing: list[str]
    unexpected: list[str]

    def load(self) -> None:
        self.module.load_state_dict(self.state, strict=False)


def match_weights(
    module: nn.Module, given: Mapping[str, Any], source: str, *, strict: bool, left_out: Iterable[str] = ()
) -> MatchedWeights:
    """Match `given` to the module without changing it. Keys `left_out` on purpose may be missing."""
    own = module.state_dict(keep_vars=True)
    plain = {key: plain_name(module, key) for key in own}
    key_of = {_legacy_name(name): key for key, name in plain.items()}
    key_of |= {name: key for key, name in plain.items()} | {key: key for key in own}
    # A module may have a real child called "module", so strip as many prefixes as give the best match.
    wrappers = max(
        range(3), key=lambda count: sum(_without_wrappers(name, count) in key_of for name in given)
    )

    def find(name: str) -> str | None:
        return key_of.get(_without_wrappers(name, wrappers)) or key_of.get(name)

    state = OrderedDict((key, value) for name, value in given.items() if (key := find(name)))
    copy_layer_versions(own, state)
    unexpected = [name for name in given if not find(name)]
    if given and not state:
        raise WeightsError(
            f"no key of {source} matches the module: it has {sample_of(given, 3)}, and the module has "
            f"{sample_of(plain.values(), 3) or 'none'}; {_advice(given, list(plain.values()))}"
        )
    if on_meta := [plain[key] for key in state if getattr(own[key], "is_meta", False)]:
        raise WeightsError(f"{on_meta[0]} is on the meta device; call module.to_empty(device=...) first")
    _require_shapes(own, state, plain, source)
    # A tied weight may be saved under one name only, and old files lack BatchNorm's counter.
    filled = {id(own[key]) for key in state if isinstance(own[key], Tensor)}
    missing = [
        key
        for key, value in own.items()
        if key not in state and id(value) not in filled and not key.endswith("num_batches_tracked")
    ]
    excused = {find(name) for name in left_out}
    lacking = [plain[key] for key in missing if key not in excused]
    if strict and (lacking or unexpected):
        counts = [
            f"{format_count(len(names), f'{kind} key')} ({sample_of(names)})"
            for kind, names in (("missing", lacking), ("unexpected", unexpected))
            if names
        ]
        raise WeightsError(
            f"{source} does not fit the module: {' and '.join(counts)}; "
            "load_weights takes rename= and ignore=, or strict=False to load what matches"
        )
    return MatchedWeights(module, state, [plain[key] for key in missing], unexpected)


def _legacy_name(name: str) -> str:
    """The name that the deprecated `weight_norm` gave a parameter, which torch itself still loads."""
    return _WEIGHT_NORM.sub(lambda found: f"{found[1]}_{'gv'[int(found[2])]}", name)


def _without_wrappers(name: str, count: int) -> str:
    name = ".".join(part for part in name.split(".") if part != COMPILED_CHILD)
    for _ in range(count):
        name = name.removeprefix(f"{PARALLEL}.")
    return name


def _advice(given: Iterable[str], wanted: list[str]) -> str:
    for name in given if wanted else ():
        if name.endswith(f".{wanted[0]}"):
            prefix = name.removesuffix(f".{wanted[0]}")
            return f"load_weights with only={prefix!r}, strip_prefix={prefix!r} may fit"
    return "load_weights takes strip_prefix= and rename="


def _require_shapes(
    own: Mapping[str, Any], state: Mapping[str, Any], plain: Mapping[str, str], source: str
) -> None:
    clashes = [
        f"{plain[key]} is {list(value.shape)} there and {list(own[key].shape)} here"
        for key, value in state.items()
        if isinstance(own[key], Tensor) and isinstance(value, Tensor) and not key.endswith(EXTRA_STATE)
        if not is_lazy(own[key]) and _must_match(own[key]) and value.shape != own[key].shape
    ]
    if clashes:
        raise WeightsError(
            f"shapes in {source} differ from the module's: {sample_of(clashes, 4)}; "
            "load_weights can leave those out with ignore="
        )


def _must_match(own: Tensor) -> bool:
    # Buffers that start with at most one element, such as a quantisation observer's, resize as they load.
    return isinstance(own, nn.Parameter) or own.numel() > 1
