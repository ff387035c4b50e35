"""Arithmetic and imports for OmegaConf's `${name:...}` references."""

from __future__ import annotations

import inspect
import math
import pkgutil
from collections.abc import Callable
from typing import Any

from nbtrain.errors import ArgumentError, import_extra

MAX_RANGE_LENGTH = 100_000
MAX_BITS = 4096


def omegaconf() -> Any:
    """The omegaconf module, or an error that says how to install it."""
    return import_extra("omegaconf", "config", "Working with configs")


def register_resolvers(*, imports: bool = False) -> None:
    """Give OmegaConf add, subtract, times, divide, pow, range, int, ceil_int and merge.

    `imports=True` adds get_class and get_method, with which a config can import any module, and so run
    code. A name that is already registered is left as it is. `load_config` calls this by itself.

    register_resolvers()
    OmegaConf.create({"steps": "${times:100,3}"}).steps
    """
    api = omegaconf().OmegaConf
    resolvers = _ARITHMETIC | (IMPORTING if imports else {})
    # OmegaConf 2.4 gave the modern call the name that the legacy one has in 2.3.
    renamed = "replace" in inspect.signature(api.register_resolver).parameters
    register = api.register_resolver if renamed else api.register_new_resolver
    for name, resolver in resolvers.items():
        if not api.has_resolver(name):
            register(name, resolver)


def _number(value: Any) -> Any:
    if isinstance(value, int | float):
        return value
    # `oc.env` and quoted values give text.
    for kind in (int, float) if isinstance(value, str) else ():
        try:
            return kind(value)
        except ValueError:
            continue
    raise ArgumentError(f"{value!r} is not a number; to use a key's value, write ${{key}}")


def _bounded(value: Any) -> Any:
    if isinstance(value, int) and value.bit_length() > MAX_BITS:
        raise ArgumentError(f"the result has more than {MAX_BITS} bits; check the numbers")
    return value


def _power(base: Any, exponent: Any) -> Any:
    if abs(base) > 1 and exponent * math.log2(abs(base)) > MAX_BITS:
        raise ArgumentError(f"{base} to the power {exponent} is too large; check the numbers")
    if isinstance(result := base**exponent, complex):
        raise ArgumentError(f"{base} to the power {exponent} is not a real number; check the numbers")
    return result


def _range(*limits: Any) -> list[int]:
    numbers = [_number(limit) for limit in limits]
    if any(number != int(number) for number in numbers):
        raise ArgumentError(f"range got {numbers}; pass whole numbers")
    values = range(*map(int, numbers))
    if values[MAX_RANGE_LENGTH:]:
        raise ArgumentError(f"{values} has more than {MAX_RANGE_LENGTH:,} items; pass a shorter one")
    return list(values)


def _resolved(part: Any) -> Any:
    # A merged copy has no parent, so its references must be followed while it still has one.
    api = omegaconf().OmegaConf
    return api.to_container(part, resolve=True) if api.is_config(part) else part


def _imported(name: str, fits: Callable[[Any], bool], kind: str) -> Any:
    found = pkgutil.resolve_name(name)
    if not fits(found):
        raise ArgumentError(f"{name} is {type(found).__name__}; name a {kind}")
    return found


# Lambdas, because OmegaConf checks a resolver's arguments against its annotations.
_ARITHMETIC: dict[str, Any] = {
    "add": lambda *terms: sum(map(_number, terms)),
    "subtract": lambda a, b: _number(a) - _number(b),
    # Python's own integers, which cannot overflow as NumPy's do.
    "times": lambda *factors: _bounded(math.prod(map(_number, factors))),
    "divide": lambda a, b: _number(a) / _number(b),
    "pow": lambda base, exponent: _power(_number(base), _number(exponent)),
    "range": lambda *limits: _range(*limits),
    "int": lambda value: int(_number(value)),
    "ceil_int": lambda value: math.ceil(_number(value)),
    "merge": lambda *parts: omegaconf().OmegaConf.merge(*map(_resolved, parts)),
}
IMPORTING: dict[str, Any] = {
    "get_class": lambda name: _imported(name, inspect.isclass, "class"),
    "get_method": lambda name: _imported(name, callable, "function"),
}
