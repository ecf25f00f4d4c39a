"""The leaves of an observation, and how each is stored."""

import math
from dataclasses import dataclass
from functools import cached_property
from typing import Any, Literal

import numpy as np

from distrl.arrays import Array, Shape, as_numbers
from distrl.errors import InputError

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
    is_privileged: bool = False
    """Whether only critics see it."""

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
        if (array := as_numbers(observation)) is None:
            raise InputError(
                f"{self.name} is not an array of numbers. Return what observation_space declares."
            )
        return array

    def finite(self, array: Array) -> Array:
        if array.dtype.kind == "f" and not np.isfinite(array).all():
            where = f", in `{self.key}`" if self.path else ""
            raise InputError(f"the observation holds NaN or infinity{where}. Give finite numbers.")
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
