"""The one conversion between an env's spaces and the flat arrays that everything else sees.

A codec is plain data, so that it is saved with a policy and works without the env.
"""

import math
from dataclasses import dataclass, field, replace
from functools import cached_property
from typing import Any, Literal

import numpy as np
from pydantic import TypeAdapter

from distrl.arrays import Array, Observation, Shape, T, as_numbers
from distrl.envs.spaces.actions import Actions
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


@dataclass(frozen=True)
class Codec:
    """An encoded *frame* is one observation of the env: {key: [..., *part.shape]}, and its mask.

    The network sees `stack` of them, oldest first: {key: [B, stack, *part.shape]}, and the mask
    of the newest, [B, actions].
    """

    parts: tuple[Part, ...]
    actions: Actions
    stack: int = 1
    mask_source: Literal["observation", "info", "method"] | None = None
    bypasses_normalizers: bool = field(default=False, compare=False)
    """It says how the envs of the run were made, and so how to make one for its policy."""

    @cached_property
    def public(self) -> "Codec":
        """Of what a policy sees."""
        return replace(self, parts=tuple(one for one in self.parts if not one.is_privileged))

    @cached_property
    def privileged(self) -> "Codec":
        return replace(self, parts=tuple(one for one in self.parts if one.is_privileged))

    def without_privileged(self, observation: dict[str, T]) -> dict[str, T]:
        hidden = [part.key for part in self.privileged.parts]
        return {key: values for key, values in observation.items() if key not in hidden}

    def encode_stacked(self, observations: Any, count: int | None = None) -> Observation:
        """From so many observations of the env that `Policy.make_env` gives; None is a lone one."""
        leading = (*([] if count is None else [count]), *([self.stack] if self.stack > 1 else []))
        encoded = {}
        for part in self.parts:
            frames = part.shaped(part.finite(part.pick(observations)), leading)
            flat = part.encode(frames.reshape(-1, *part.env_shape))
            encoded[part.key] = flat.reshape(-1, self.stack, *part.shape)
        return encoded

    def encode_mask(self, mask: Any, episode_over: bool = False) -> Array:
        if self.actions.kind == "continuous":
            raise InputError("an action mask needs discrete actions. Leave it out.")
        flags = self.actions.encode_mask(mask)
        if self.actions.allows_any(flags):
            return flags
        if episode_over:
            return np.ones_like(flags)
        raise InputError(
            "the action mask allows no action. End the episode there, or allow at least one."
        )

    def ready_masks(self, masks: Array, count: int) -> Array | None:
        """So many masks at once, if each is already in its encoded form and allows an action."""
        actions = self.actions
        if actions.kind == "continuous" or masks.shape != (count, actions.mask_size):
            return None
        flags = masks.astype(bool)
        if actions.kind == "factored":
            return flags if np.logical_or.reduceat(flags, actions.offsets, 1).all() else None
        is_for_elements = len(actions.sizes) > 1 and sum(actions.sizes) == actions.size
        is_for_elements &= actions.mask_layout != "joint"
        return flags if flags.any(1).all() and not is_for_elements else None

    @property
    def frame_bytes(self) -> int:
        return sum(part.nbytes for part in self.parts)

    def to_json(self) -> Any:
        return TypeAdapter(Codec).dump_python(self, mode="json")

    @staticmethod
    def from_json(saved: Any) -> "Codec":
        return TypeAdapter(Codec).validate_python(saved)
