"""An episode's steps as rows of named numbers, in the env's own units."""

from collections.abc import Mapping
from typing import Any

from distrl.arrays import as_numbers
from distrl.envs import infos
from distrl.envs.stepping.records import Outcome

MOST_ELEMENTS = 512
"""A larger array, such as an image, is left out."""


def flattened(name: str, value: Any) -> dict[str, float]:
    """Keys and positions are joined to the name with dots."""
    if isinstance(value, Mapping | tuple):
        inner = value.items() if isinstance(value, Mapping) else enumerate(value)
        return {k: v for key, one in inner for k, v in flattened(f"{name}.{key}", one).items()}
    if (array := as_numbers(value)) is None or array.size > MOST_ELEMENTS:
        return {}
    if array.size == 1:
        return {name: array.item()}
    return {f"{name}.{place}": one for place, one in enumerate(array.ravel().tolist())}


def what_followed(action: Any, outcome: Outcome, env: int, info: Any) -> dict[str, float]:
    ends = {
        name: getattr(outcome, name)[env].item() for name in ("reward", "terminated", "truncated")
    }
    numbers = {f"info.{key}": one for key, one in infos.numbers(info).items()}
    return flattened("action", action) | ends | numbers
