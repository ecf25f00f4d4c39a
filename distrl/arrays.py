"""Names for the data that every layer passes around."""

from collections.abc import Mapping
from typing import Any, TypeAlias, TypeVar

import numpy as np

Array: TypeAlias = np.ndarray[Any, np.dtype[Any]]

Shape: TypeAlias = tuple[int, ...]

Observation: TypeAlias = dict[str, Array]
"""A flat dict of arrays that share their leading axes."""

State: TypeAlias = dict[str, Any]
"""What `state_dict` returns: arrays and JSON values, in nested dicts and lists."""

Changes: TypeAlias = dict[str, Any]
"""Published arrays, or dicts of them, that have changed, by name. None is for one that is gone."""

MASK = "action_mask"
"""The key under which an observation carries its action mask, if the env has one."""
EXTRAS = "extras"
"""The prefix of the columns that a policy records for its learner."""
INFO, TOTALS = "info", "totals"
"""Those of the columns with numbers of the env's `info`, and with their sums over the episode."""
BATCHED = (f"{EXTRAS}/", f"{INFO}/")
"""The columns that come back in a batch of any kind."""
LAST_REWARD = "last_reward"
"""The key of a policy's state that is given the last step's reward, if the state has it."""
WEIGHTS, SAVED_ONLY = "weights", "saved_only"
"""The names of a policy's published `state_dict`, and of the part that actors do without."""

T = TypeVar("T")


def prefixed(group: str, named: Mapping[str, T]) -> dict[str, T]:
    return {f"{group}/{name}": value for name, value in named.items()}


def under(group: str, named: Mapping[str, T]) -> dict[str, T]:
    """The inverse of `prefixed`, which leaves out the other groups."""
    prefix = f"{group}/"
    return {name[len(prefix) :]: value for name, value in named.items() if name.startswith(prefix)}


def as_numbers(value: Any) -> Array | None:
    """A new array, if that is what `value` makes."""
    try:
        array = np.array(value)
    except (ValueError, TypeError, OverflowError, RuntimeError):
        return None
    return array if array.dtype.kind in "biuf" else None
