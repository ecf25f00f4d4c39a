"""The three forms that an env's actions take inside distrl, and the way back."""

import math
from collections.abc import Iterator, Mapping
from dataclasses import dataclass, field
from functools import cached_property
from itertools import pairwise
from typing import Any, Literal, TypeAlias

import numpy as np

from distrl.arrays import Array, Shape
from distrl.envs.spaces import masks
from distrl.errors import InputError


@dataclass(frozen=True)
class Nest:
    """A Tuple or Dict of actions, or one leaf of that, whose elements lie in a flat row."""

    kind: Literal["tuple", "dict", "array", "index"]
    items: tuple["Nest", ...] = ()
    keys: tuple[str | int, ...] = ()
    shape: Shape = ()
    dtype: str = "int64"

    def build(self, elements: Iterator[Any]) -> Any:
        if self.kind == "index":
            return int(next(elements))
        if self.kind == "array":
            return np.fromiter(elements, self.dtype, math.prod(self.shape)).reshape(self.shape)
        built = tuple([item.build(elements) for item in self.items])
        return built if self.kind == "tuple" else dict(zip(self.keys, built, strict=True))

    def build_batch(self, columns: Iterator[Array]) -> Any:
        """As `build`, from one array [B] for each element."""
        if self.kind in ("index", "array"):
            own = [next(columns) for _ in range(math.prod(self.shape))]
            return np.stack(own, axis=1).astype(self.dtype).reshape(-1, *self.shape)
        built = tuple([item.build_batch(columns) for item in self.items])
        return built if self.kind == "tuple" else dict(zip(self.keys, built, strict=True))

    @property
    def has_choices(self) -> bool:
        """Whether any of its elements is discrete."""
        if self.kind in ("tuple", "dict"):
            return any(item.has_choices for item in self.items)
        return np.dtype(self.dtype).kind != "f"

    def in_order(self, mask: Any) -> Any:
        """A mask that is nested as the actions are, with lists in place of its dicts."""
        if self.kind == "dict" and isinstance(mask, Mapping):
            mask = [mask.get(key) for key in self.keys]
        if isinstance(mask, tuple | list) and len(mask) == len(self.items):
            pairs = zip(self.items, mask, strict=True)
            return [item.in_order(one) for item, one in pairs if item.has_choices]
        return mask


@dataclass(frozen=True)
class DiscreteActions:
    """Discrete actions. Every combination of the env's elements gets an index from 0."""

    shape: Shape
    dtype: str
    starts: tuple[int, ...]
    sizes: tuple[int, ...]
    kind: Literal["discrete"] = "discrete"
    nest: Nest | None = None
    """For a Tuple or a Dict. `shape` is then that of the flat row of all its elements."""
    mask_layout: masks.Layout | None = field(default=None, compare=False)
    """That of the env's masks."""

    @cached_property
    def size(self) -> int:
        return math.prod(self.sizes)

    @property
    def mask_size(self) -> int:
        return self.size

    @cached_property
    def _indices(self) -> Array:
        """[size, elements]: each element's index, for each action."""
        return np.stack(np.unravel_index(np.arange(self.size), self.sizes), axis=1)

    @cached_property
    def _table(self) -> Array:
        return (self._indices + self.starts).astype(self.dtype).reshape(self.size, *self.shape)

    def decode(self, actions: Array) -> Array:
        """A new array of the env's own actions, from indices [B]."""
        return self._table[actions]

    def for_envs(self, actions: Array) -> Any:
        """As `decode`, but each of the B is what an env's `step` takes."""
        decoded = self.decode(actions)
        if self.nest is not None:
            return [self.nest.build(iter(row)) for row in decoded.tolist()]
        return decoded if self.shape else decoded.tolist()

    def encode(self, actions: Array) -> Array:
        """The inverse of `decode`."""
        indices = _indices(actions.reshape(len(actions), -1), self.starts, self.sizes)
        return np.asarray(np.ravel_multi_index(tuple(indices.T), self.sizes))

    def encode_mask(self, mask: Any) -> Array:
        """[size] bools, from one flag per action, or one per value of each element."""
        mask = self.nest.in_order(mask) if self.nest else mask
        layout, flags = masks.read(mask, self.sizes, self.mask_layout)
        if layout == "joint" or len(self.sizes) == 1:
            return flags
        allowed: Array = flags[self._indices + np.cumsum((0, *self.sizes[:-1]))].all(axis=1)
        return allowed

    def allows_any(self, flags: Array) -> bool:
        return bool(flags.any())

    def random(self, rng: np.random.Generator, count: int, mask: Array | None = None) -> Array:
        """`count` uniform actions, each among those that its row of `mask` allows."""
        if mask is None:
            return rng.integers(self.size, size=count)
        chosen: Array = np.where(mask, rng.random(mask.shape), -1.0).argmax(axis=1)
        return chosen


@dataclass(frozen=True)
class ContinuousActions:
    """Continuous actions. Inside distrl each dimension runs from −1 to 1."""

    shape: Shape
    dtype: str
    low: tuple[float, ...]
    high: tuple[float, ...]
    kind: Literal["continuous"] = "continuous"
    nest = None
    mask_size = 0

    @property
    def size(self) -> int:
        return len(self.low)

    @cached_property
    def _limits(self) -> tuple[Array, Array]:
        return np.array(self.low), np.array(self.high)

    def decode(self, actions: Array) -> Array:
        """A new array of the env's own actions, within its bounds, from vectors [B, size]."""
        low, high = self._limits
        scaled: Array = (low + (actions + 1.0) * (high - low) / 2).clip(low, high)
        if np.dtype(self.dtype).kind != "f":
            scaled = scaled.round()
        return scaled.astype(self.dtype).reshape(len(actions), *self.shape)

    def for_envs(self, actions: Array) -> Any:
        """As `decode`, but each of the B is what an env's `step` takes."""
        decoded = self.decode(actions)
        return decoded.tolist() if decoded.ndim == 1 and decoded.dtype.kind == "i" else decoded

    def encode(self, actions: Array) -> Array:
        """The inverse of `decode`."""
        given, (low, high) = actions.reshape(len(actions), -1), self._limits
        scaled: Array = (2 * given - low - high) / np.where(high > low, high - low, 1)
        if (outside := np.abs(scaled) > 1 + 1e-4).any():
            raise InputError(f"{given[outside][0]} is outside the env's bounds. Clip it to them.")
        return scaled.clip(-1, 1).astype(np.float32)

    def random(self, rng: np.random.Generator, count: int, mask: Array | None = None) -> Array:
        return rng.uniform(-1, 1, (count, self.size)).astype(np.float32)


@dataclass(frozen=True)
class FactoredActions:
    """Actions of several elements, each chosen on its own, as one row of floats.

    The row has an index from 0 for each discrete element, and then each continuous one, from −1 to
    1. A mask has a flag for each value of each discrete element.
    """

    shape: Shape
    dtype: str
    starts: tuple[int, ...]
    sizes: tuple[int, ...]
    low: tuple[float, ...]
    high: tuple[float, ...]
    columns: tuple[int, ...]
    """Where each of the env's elements lies in the row."""
    kind: Literal["factored"]
    nest: Nest | None = None
    mask_layout: masks.Layout | None = field(default=None, compare=False)
    """Both as for `DiscreteActions`."""

    @property
    def size(self) -> int:
        return len(self.columns)

    @property
    def mask_size(self) -> int:
        return sum(self.sizes)

    @cached_property
    def offsets(self) -> Array:
        """Of each discrete element's flags in a mask."""
        return np.cumsum((0, *self.sizes))[:-1]

    @cached_property
    def _bounds(self) -> ContinuousActions:
        return ContinuousActions((len(self.low),), "float64", self.low, self.high)

    def decode(self, actions: Array) -> Array:
        indices, rest = np.split(actions, [len(self.sizes)], axis=1)
        row = indices.astype(np.int64) + np.array(self.starts, np.int64)
        row = np.hstack([row, self._bounds.decode(rest)]) if self.low else row
        return row[:, self.columns].astype(self.dtype).reshape(len(actions), *self.shape)

    def for_envs(self, actions: Array) -> Any:
        decoded = self.decode(actions)
        return [self.nest.build(iter(row)) for row in decoded.tolist()] if self.nest else decoded

    def encode(self, actions: Array) -> Array:
        row = actions.reshape(len(actions), -1)[:, np.argsort(self.columns)]
        given, rest = np.split(row, [len(self.sizes)], axis=1)
        indices = _indices(given, self.starts, self.sizes)
        return np.hstack([indices, self._bounds.encode(rest) if self.low else rest]).astype("f4")

    def encode_mask(self, mask: Any) -> Array:
        mask = self.nest.in_order(mask) if self.nest else mask
        layout, flags = masks.read(mask, self.sizes, self.mask_layout)
        if layout == "joint":
            raise InputError(
                f"the action mask has {len(flags)} entries. Give one flag for each value of each "
                f"discrete element of the action: {self.mask_size} in all."
            )
        return flags

    def allows_any(self, flags: Array) -> bool:
        return bool(np.logical_or.reduceat(flags, self.offsets).all())

    def random(self, rng: np.random.Generator, count: int, mask: Array | None = None) -> Array:
        row = rng.uniform(-1, 1, (count, self.size)).astype(np.float32)
        draws = rng.random((count, self.mask_size))
        draws = draws if mask is None else np.where(mask, draws, -1.0)
        for element, (first, end) in enumerate(pairwise([*self.offsets, self.mask_size])):
            row[:, element] = draws[:, first:end].argmax(axis=1)
        return row


Actions: TypeAlias = DiscreteActions | ContinuousActions | FactoredActions


def _indices(given: Array, starts: tuple[int, ...], sizes: tuple[int, ...]) -> Array:
    indices = given - np.array(starts)
    if (outside := (indices < 0) | (indices >= sizes) | (indices % 1 != 0)).any():
        raise InputError(f"{given[outside][0]} is not in the env's action space.")
    return np.asarray(indices, np.int64)
