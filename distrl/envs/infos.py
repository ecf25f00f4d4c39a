"""The numbers in an env's `info`. A key within a nested dict is named `outer/inner`."""

import math
from collections.abc import Mapping
from decimal import Decimal
from numbers import Real
from typing import Any

import numpy as np

from distrl.arrays import Array, as_numbers

BY_SEAT = "as/"
"""It leads the keys that only the games from one seat have."""
DEEPEST_INFO = 4
"""Levels of nested dicts that are searched for numbers. One may hold itself."""


def numbers(info: Mapping[Any, Any], prefix: str = "", depth: int = 0) -> dict[str, float]:
    found: dict[str, float] = {}
    for key, value in info.items():
        name = f"{prefix}{key}"
        if isinstance(value, Mapping):
            found |= numbers(value, f"{name}/", depth + 1) if depth < DEEPEST_INFO else {}
        elif (number := _number(value)) is not None:
            found[metric_name(name)] = number
    return found


def only_numbers(info: Mapping[Any, Any], depth: int = 0) -> dict[str, Any]:
    """A copy without whatever `numbers` and `number_at` pass over, which may not pickle."""
    kept: dict[str, Any] = {}
    for key, value in info.items():
        if isinstance(value, Mapping):
            kept[f"{key}"] = only_numbers(value, depth + 1) if depth < DEEPEST_INFO else {}
        elif (number := _number(value)) is not None:
            kept[f"{key}"] = number
    return kept


def metric_name(key: str) -> str:
    """`score` and `length` are the episode's own."""
    return f"info_{key}" if key in ("score", "length") else key


def number_at(info: Mapping[Any, Any], key: str) -> float:
    """NaN if there is none."""
    inner, name = _holder(info, key)
    number = _number(inner.get(name))
    return math.nan if number is None else number


def vector_numbers(info: Mapping[Any, Any], key: str, count: int) -> Array:
    """A new array [count] from a vector env's `info`, with NaN for each env that has none."""
    inner, name = _holder(info, key)
    values = as_numbers(inner.get(name))
    if values is None or values.size not in (1, count):
        return np.full(count, np.nan)
    return np.where(inner.get(f"_{name}", True), np.resize(values, count), np.nan)


def _holder(info: Mapping[Any, Any], key: str) -> tuple[Mapping[Any, Any], str]:
    outer, _, rest = key.partition("/")
    if key not in info and isinstance(inner := info.get(outer), Mapping):
        return _holder(inner, rest)
    return info, key


def _number(value: Any) -> float | None:
    """What a number, or an array or tensor of one, holds, if sums of it stay finite."""
    try:
        value = value.item() if hasattr(value, "item") else value
        number = float(value) if isinstance(value, Real | Decimal) else math.nan
    except Exception:
        return None
    return number if abs(number) < 1e300 else None
