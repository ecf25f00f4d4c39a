"""The one conversion between an env's spaces and the flat arrays that everything else sees.

A codec is plain data, so that it is saved with a policy and works without the env.
"""

import math
from collections.abc import Iterator, Mapping
from dataclasses import dataclass, field
from functools import cached_property
from typing import Any, Literal

import numpy as np
from pydantic import TypeAdapter

from distrl.arrays import MASK, Array, Observation
from distrl.errors import InputError

Shape = tuple[int, ...]
Channels = Literal["first", "last", "none"]


def converted(array: Array, dtype: Any, name: str) -> Array:
    """A new array of `dtype`. Floats may be rounded; no other value may change."""
    if array.dtype == dtype:
        return array.copy()
    with np.errstate(all="ignore"):
        kept = array.astype(dtype, order="C")
    if kept.dtype.kind == "f":
        if not np.isinf(kept).any():
            return kept
        lost, remedy = np.isinf(kept) & np.isfinite(array), "Scale it down in the env."
    else:
        lost = kept != array
        remedy = (
            "Return values of that dtype, or give observation_space the dtype and the bounds that "
            "they really have, such as float32 from 0 to 1."
        )
    if lost.any():
        value = array[lost][0]
        remedy = remedy if np.isfinite(value) else "Give finite numbers only."
        raise InputError(f"{name} holds {value}, which {kept.dtype} cannot hold. {remedy}")
    return kept


@dataclass(frozen=True)
class Part:
    """One leaf of the observation space."""

    path: tuple[str | int, ...]
    """Keys and indices that lead to it from the whole observation."""
    kind: Literal["vector", "category", "image"]
    env_shape: Shape
    dtype: str
    """As stored. The network converts to float32."""
    starts: tuple[int, ...] = ()
    sizes: tuple[int, ...] = ()
    """For a category: the first value, and the number of values, of each element."""
    channels: Channels = "none"
    """For an image: where the env puts that axis."""
    scale: float = 1.0
    """For an image: what brings its values to at most 1."""

    @cached_property
    def key(self) -> str:
        return ".".join(map(str, self.path)) or "observation"

    @cached_property
    def shape(self) -> Shape:
        """As stored: (channels, height, width) for an image, and otherwise flat."""
        if self.kind != "image":
            return (math.prod(self.env_shape),)
        if self.channels == "none":
            return (1, *self.env_shape)
        return (
            self.env_shape if self.channels == "first" else (self.env_shape[2], *self.env_shape[:2])
        )

    @property
    def nbytes(self) -> int:
        return math.prod(self.shape) * np.dtype(self.dtype).itemsize

    @property
    def env_dtype(self) -> str:
        """In exported files. It differs from the env's own where that is wider than is stored."""
        return "int64" if self.kind == "category" else self.dtype

    def pick(self, observation: Any) -> Array:
        """A copy of this part of an observation, which the env may go on to overwrite."""
        try:
            for step in self.path:
                observation = observation[step]
        except (LookupError, TypeError, ValueError):
            raise InputError(
                f"the observation has no part `{self.key}`, which observation_space declares. "
                "Make them agree."
            ) from None
        if (array := _numbers(observation)) is None:
            raise InputError(
                f"{self.name} is not an array of numbers. Return what observation_space declares."
            )
        return array

    def shaped(self, array: Array, leading: Shape = ()) -> Array:
        """`array`, if its shape is [*leading, *env_shape]. A lone number may have any."""
        expected = leading + self.env_shape
        if array.shape == expected:
            return array
        if self.shape == (1,) and array.size == math.prod(leading):
            return array.reshape(expected)
        raise InputError(
            f"{self.name} has shape {array.shape}, and should have {expected} by its space. "
            "Make them agree."
        )

    def encode(self, array: Array) -> Array:
        """A new array [B, *shape] from the env's values [B, *env_shape]."""
        if self.kind == "category":
            given = array.reshape(len(array), -1)
            array = given - np.array(self.starts)
            outside = (array < 0) | (array >= self.sizes)
            if given.dtype.kind == "f" and (broken := given != np.floor(given)).any():
                raise InputError(
                    f"{self.name} holds {given[broken][0]}, which is not a whole number. "
                    "Return whole numbers, or make that space a Box of floats."
                )
            if outside.any():
                raise InputError(
                    f"{self.name} holds {given[outside][0]}, which is outside its space. "
                    "Correct observation_space: its size, or its `start`."
                )
            return np.asarray(array.astype(self.dtype))
        if self.channels == "last":
            array = np.moveaxis(array, -1, 1)
        return converted(array, self.dtype, self.name).reshape(len(array), *self.shape)

    def decode(self, frames: Array) -> Array:
        """The inverse of `encode`."""
        if self.kind == "category":
            frames = frames + np.array(self.starts, np.int64)
        elif self.channels == "last":
            frames = np.moveaxis(frames, 1, -1)
        return frames.reshape(len(frames), *self.env_shape)

    @cached_property
    def name(self) -> str:
        return f"the observation's `{self.key}`" if self.path else "the observation"


@dataclass(frozen=True)
class Nest:
    """A Tuple or Dict of actions, or one leaf of that, whose elements lie in a flat row."""

    kind: Literal["tuple", "dict", "array", "index"]
    items: tuple["Nest", ...] = ()
    keys: tuple[str | int, ...] = ()
    shape: Shape = ()
    dtype: str = "int64"

    def build(self, elements: Iterator[int]) -> Any:
        if self.kind == "index":
            return next(elements)
        if self.kind == "array":
            return np.fromiter(elements, self.dtype, math.prod(self.shape)).reshape(self.shape)
        built = tuple([item.build(elements) for item in self.items])
        return built if self.kind == "tuple" else dict(zip(self.keys, built, strict=True))

    def in_order(self, mask: Any) -> Any:
        """A mask that is nested as the actions are, with lists in place of its dicts."""
        if self.kind == "dict" and isinstance(mask, Mapping):
            mask = [mask.get(key) for key in self.keys]
        if isinstance(mask, tuple | list) and len(mask) == len(self.items):
            return [item.in_order(one) for item, one in zip(self.items, mask, strict=True)]
        return mask


@dataclass(frozen=True)
class Choices:
    """Discrete actions. Every combination of the env's elements gets an index from 0."""

    shape: Shape
    dtype: str
    starts: tuple[int, ...]
    sizes: tuple[int, ...]
    kind: Literal["discrete"] = "discrete"
    nest: Nest | None = None
    """For a Tuple or a Dict. `shape` is then that of the flat row of all its elements."""

    @cached_property
    def size(self) -> int:
        return math.prod(self.sizes)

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
        given = actions.reshape(len(actions), -1)
        indices = given - np.array(self.starts)
        if (outside := (indices < 0) | (indices >= self.sizes) | (indices % 1 != 0)).any():
            raise InputError(f"{given[outside][0]} is not in the env's action space.")
        return np.asarray(np.ravel_multi_index(tuple(indices.T.astype(np.int64)), self.sizes))

    def encode_mask(self, mask: Any) -> Array:
        """[size] bools, from one flag per action, or one per value of each element."""
        flags = _flags(self.nest.in_order(mask) if self.nest else mask)
        if len(self.sizes) > 1 and len(flags) == sum(self.sizes):
            offsets = np.cumsum((0, *self.sizes[:-1]))
            allowed: Array = flags[self._indices + offsets].all(axis=1)
            return allowed
        if len(flags) != self.size:
            raise InputError(
                f"the action mask has {len(flags)} entries, and there are {self.size} actions. "
                "Give one flag for each."
            )
        return flags

    def random(self, rng: np.random.Generator, count: int, mask: Array | None = None) -> Array:
        """`count` uniform actions, each among those that its row of `mask` allows."""
        if mask is None:
            return rng.integers(self.size, size=count)
        chosen: Array = np.where(mask, rng.random(mask.shape), -1.0).argmax(axis=1)
        return chosen


@dataclass(frozen=True)
class Bounds:
    """Continuous actions. Inside distrl each dimension runs from −1 to 1."""

    shape: Shape
    dtype: str
    low: tuple[float, ...]
    high: tuple[float, ...]
    kind: Literal["continuous"] = "continuous"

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
class Codec:
    """An encoded *frame* is one observation of the env: {key: [..., *part.shape]}, and its mask.

    The network sees `stack` of them, oldest first: {key: [B, stack, *part.shape]}, and the mask
    of the newest, [B, actions].
    """

    parts: tuple[Part, ...]
    actions: Choices | Bounds
    stack: int = 1
    mask_source: Literal["observation", "info", "method"] | None = None
    # These two say how the envs of the run were made, and so how to make one for its policy.
    bypasses_normalizers: bool = field(default=False, compare=False)
    envs_each: int = field(default=1, compare=False)
    """How many instances a process is known to hold."""

    def encode_stacked(self, observation: Any, mask: Any = None) -> Observation:
        """A batch of one, from an observation of the env that `Policy.make_env` gives."""
        encoded = {}
        for part in self.parts:
            frames = part.shaped(part.pick(observation), (self.stack,) if self.stack > 1 else ())
            encoded[part.key] = part.encode(frames.reshape(self.stack, *part.env_shape))[None]
        if mask is None and self.mask_source == "observation":
            try:
                mask = observation[MASK][-1] if self.stack > 1 else observation[MASK]
            except (LookupError, TypeError, ValueError):
                raise InputError(
                    f"the observation has no `{MASK}`. Give it as the env does."
                ) from None
        if mask is not None:
            encoded[MASK] = self.encode_mask(mask)[None]
        return encoded

    def encode_mask(self, mask: Any, episode_over: bool = False) -> Array:
        if not isinstance(self.actions, Choices):
            raise InputError("an action mask needs discrete actions. Leave it out.")
        flags = self.actions.encode_mask(mask)
        if flags.any():
            return flags
        if episode_over:
            return ~flags
        raise InputError(
            "the action mask allows no action. End the episode there, or allow at least one."
        )

    @property
    def frame_bytes(self) -> int:
        return sum(part.nbytes for part in self.parts)

    def to_json(self) -> Any:
        return TypeAdapter(Codec).dump_python(self, mode="json")

    @staticmethod
    def from_json(saved: Any) -> "Codec":
        return TypeAdapter(Codec).validate_python(saved)


def _numbers(value: Any) -> Array | None:
    """A new array, if that is what `value` makes."""
    try:
        array = np.array(value)
    except (ValueError, TypeError, OverflowError, RuntimeError):
        return None
    return array if array.dtype.kind in "biuf" else None


def _flags(mask: Any) -> Array:
    """Flat bools, from an array or from nested lists of arrays of any lengths."""
    if (array := _numbers(mask)) is not None:
        return array.ravel().astype(bool)
    if isinstance(mask, np.ndarray) and mask.dtype == object and mask.ndim:
        mask = mask.tolist()
    if not isinstance(mask, tuple | list):
        raise InputError("the action mask is not an array of flags. Give one for each action.")
    return np.concatenate([np.zeros(0, bool), *map(_flags, mask)])
