"""Validates a dataclass of settings against its annotations, because Python callers bypass the argument parser."""

import math
import os
from collections.abc import Callable
from dataclasses import dataclass
from inspect import signature
from numbers import Integral, Real
from pathlib import Path
from types import NoneType, UnionType
from typing import Literal, Union, get_args, get_origin, get_type_hints

from torchrl_suf.errors import InputError


@dataclass(frozen=True)
class Constraint:
    """A condition on the value of a setting, attached to its type with `Annotated`.

    Attributes:
        is_satisfied: The predicate. It receives the converted value, never `None`.
        description: The text that follows "must be" in the error message.
    """

    is_satisfied: Callable[..., bool]
    description: str


POSITIVE = Constraint(lambda value: 0 < value < math.inf, "a finite number above zero")
NON_NEGATIVE = Constraint(lambda value: 0 <= value < math.inf, "a finite, non-negative number")
NON_EMPTY = Constraint(bool, "non-empty")
FRACTION = Constraint(lambda value: 0 <= value <= 1, "between 0 and 1")
BELOW_ONE = Constraint(lambda value: 0 <= value < 1, "at least 0 and below 1")
FINITE = Constraint(lambda values: all(isinstance(x, Real) and math.isfinite(x) for x in values), "finite numbers")
BOUNDS = Constraint(
    lambda values: FINITE.is_satisfied(values) and any(values) and min(values) >= 0,
    "finite, non-negative numbers, not all zero",
)
MAX_STEPS = Constraint(lambda value: value <= 10**9, "at most 1,000,000,000")
MAX_BATCH = Constraint(lambda value: value <= 10**6, "at most 1,000,000")
MAX_COUNT = Constraint(lambda value: value <= 16_384, "at most 16,384")
MAX_LAYERS = Constraint(lambda value: value <= 32, "at most 32")
ENSEMBLE = Constraint(lambda value: 2 <= value <= 256, "from 2 to 256")
WIDTHS = Constraint(
    lambda widths: 0 < len(widths) <= 32 and all(isinstance(width, int) and 0 < width <= 16_384 for width in widths),
    "1 to 32 integers, each from 1 to 16,384",
)

# Maps an annotation to the types that it accepts, and to the function that converts them for `config.json`.
CONVERSIONS: dict[type, tuple[type | UnionType, Callable[..., object]]] = {
    bool: (bool, bool),
    int: (Integral, int),
    float: (Real, float),
    str: (str | os.PathLike, os.fspath),
    Path: (str | os.PathLike, lambda value: Path(value).expanduser()),
    tuple: (tuple | list, tuple),
    dict: (dict, lambda value: {key: _convert_scalar(item) for key, item in value.items()}),
}


def create_settings[Settings](settings_class: Callable[..., Settings], /, **values: object) -> Settings:
    """Instantiate `settings_class` from a caller's keyword arguments, and validate it with `validate_settings`."""
    known_names = signature(settings_class).parameters
    if "hyperparameters" in known_names and (unknown_names := sorted(values.keys() - known_names)):
        raise InputError(
            f"{unknown_names[0]} is not a setting; one that has no flag belongs in hyperparameters={{...}}"
        )
    return validate_settings(settings_class(**values))


def validate_settings[Settings](settings: Settings) -> Settings:
    """Return a copy of the dataclass `settings` with each value converted to its annotated type.

    Raises:
        InputError: A value has the wrong type, or violates a `Constraint`.
    """
    annotations = get_type_hints(type(settings), include_extras=True)
    values = {}
    for name, hint in get_type_hints(type(settings)).items():
        options = get_args(hint) if get_origin(hint) in (Union, UnionType) else (hint,)
        values[name] = getattr(settings, name)
        if values[name] is None and NoneType in options:
            continue
        values[name] = _convert_value(name, values[name], options[0])
        for constraint in get_args(annotations[name]):
            if isinstance(constraint, Constraint) and not constraint.is_satisfied(values[name]):
                raise InputError(f"{name} must be {constraint.description}, not {values[name]}")
    return type(settings)(**values)


def _convert_scalar(value: object) -> object:
    """JSON cannot hold NumPy's numbers."""
    return value.item() if isinstance(value, Real) and hasattr(value, "item") else value


def _convert_value(name: str, value: object, hint: type) -> object:
    if get_origin(hint) is Literal:
        if value not in get_args(hint):
            raise InputError(f"{name} must be one of {', '.join(get_args(hint))}, not {value!r}")
        return value
    accepted_types, convert = CONVERSIONS[get_origin(hint) or hint]
    if not isinstance(value, accepted_types):
        raise InputError(f"{name} must be of type {hint.__name__}, not {type(value).__name__}")
    if isinstance(value, Real) and math.isnan(value):
        raise InputError(f"{name} must be a number, not NaN")
    return convert(value)
