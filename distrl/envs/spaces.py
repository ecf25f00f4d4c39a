"""Reading an env's spaces into a codec, or saying why they cannot be used."""

import math
from collections.abc import Iterator
from typing import Any

import numpy as np
from gymnasium import spaces

from distrl.arrays import MASK
from distrl.envs.codec import Bounds, Channels, Choices, Nest, Part, Shape
from distrl.errors import InputError

MAX_ACTIONS = 65_536
MAX_CATEGORIES = 65_536
SMALLEST_PLAIN_IMAGE = 20
"""An array of two axes with a shorter side than this is a table of features, not an image."""
UNBOUNDED = 1e30

Path = tuple[str | int, ...]


def leaves(space: spaces.Space[Any], path: Path = ()) -> Iterator[tuple[Path, spaces.Space[Any]]]:
    """Every space inside nested Dicts and Tuples, in an order that their keys decide."""
    if isinstance(space, spaces.Dict):
        for key in sorted(space.spaces, key=str):
            yield from leaves(space[key], (*path, key))
    elif isinstance(space, spaces.Tuple):
        for index, inner in enumerate(space.spaces):
            yield from leaves(inner, (*path, index))
    else:
        yield path, space


def observation_parts(space: spaces.Space[Any], layout: str) -> tuple[Part, ...]:
    parts = tuple(_part(path, leaf, layout) for path, leaf in leaves(space) if path != (MASK,))
    if not parts or any(part.nbytes == 0 for part in parts):
        raise InputError(f"observation_space is {space}, which is empty. Give it something to see.")
    if len({part.key for part in parts}) < len(parts):
        raise InputError("observation_space has a key with a dot that hides another. Rename it.")
    return parts


def image_channels(space: spaces.Space[Any], layout: str) -> Channels | None:
    """Where an image's channel axis is; None if the space is not an image."""
    if not isinstance(space, spaces.Box | spaces.MultiBinary) or layout == "flat":
        return None
    shape = space.shape
    if len(shape) == 2:
        return "none" if layout != "auto" or min(shape) >= SMALLEST_PLAIN_IMAGE else None
    if len(shape) != 3:
        return None
    if layout != "auto":
        return "first" if layout == "channels_first" else "last"
    if shape[0] == shape[1] or shape[1] == shape[2]:
        return "last" if shape[0] == shape[1] else "first"
    return "first" if shape[0] < shape[2] else "last"


def action_codec(space: spaces.Space[Any], enumerates: bool = False) -> Choices | Bounds:
    """With `enumerates`, for an agent that has only discrete actions, a Box of integers is such."""
    if isinstance(space, spaces.Box) and not (enumerates and _is_discrete(space)):
        return _bounds(space)
    found = list(leaves(space))
    if not all(_is_discrete(leaf) for _, leaf in found):
        raise InputError(
            f"action_space is {space}, which distrl cannot act in. Use one Box, or else Discrete, "
            "MultiDiscrete and MultiBinary, alone or in a Tuple or Dict. Convert in the env or a "
            "wrapper."
        )
    ranges = [_ranges(leaf) for _, leaf in found]
    starts = tuple(start for some, _ in ranges for start in some)
    sizes = tuple(size for _, some in ranges for size in some)
    if not sizes:
        raise InputError(f"action_space is {space}, which is empty. Give it something to choose.")
    if (count := math.prod(sizes)) > MAX_ACTIONS:
        shown = f"{count:,}" if count < 10**18 else f"about 10^{math.log10(count):.0f}"
        other = " naf and reinforce can act in this Box." * isinstance(space, spaces.Box)
        raise InputError(
            f"action_space has {shown} combinations, and at most {MAX_ACTIONS:,} can be "
            f"enumerated. Offer fewer, or let the env take one element a step.{other}"
        )
    if isinstance(space, spaces.Dict | spaces.Tuple):
        return Choices((len(sizes),), "int64", starts, sizes, nest=_nest(space))
    return Choices(space.shape or (), str(space.dtype), starts, sizes)


def _is_discrete(space: spaces.Space[Any]) -> bool:
    if isinstance(space, spaces.Box):
        return np.dtype(space.dtype).kind != "f"
    return isinstance(space, spaces.Discrete | spaces.MultiDiscrete | spaces.MultiBinary)


def _nest(space: spaces.Space[Any]) -> Nest:
    """In the order of `leaves`."""
    if isinstance(space, spaces.Dict):
        keys = tuple(sorted(space.spaces, key=str))
        if not all(isinstance(key, str | int) for key in keys):
            raise InputError(f"action_space has the keys {keys}. Use text for them.")
        return Nest("dict", tuple(_nest(space[key]) for key in keys), keys)
    if isinstance(space, spaces.Tuple):
        return Nest("tuple", tuple(map(_nest, space.spaces)))
    if isinstance(space, spaces.Discrete):
        return Nest("index")
    return Nest("array", shape=space.shape or (), dtype=str(space.dtype))


def _ranges(space: spaces.Space[Any]) -> tuple[tuple[int, ...], tuple[int, ...]]:
    """The first value and the number of values of each element of a discrete space."""
    if isinstance(space, spaces.Discrete):
        return (int(space.start),), (int(space.n),)
    if isinstance(space, spaces.MultiDiscrete):
        return tuple(space.start.ravel().tolist()), tuple(space.nvec.ravel().tolist())
    if isinstance(space, spaces.Box):
        lows, highs = ([int(one) for one in bound.flat] for bound in (space.low, space.high))
        return tuple(lows), tuple(high - low + 1 for low, high in zip(lows, highs, strict=True))
    count = math.prod(space.shape or ())
    return (0,) * count, (2,) * count


def _bounds(space: spaces.Box) -> Bounds:
    low, high = space.low.ravel().astype(float), space.high.ravel().astype(float)
    for dimension in np.flatnonzero((low < -UNBOUNDED) | (high > UNBOUNDED)):
        raise InputError(
            f"action dimension {dimension} runs from {low[dimension]:.3g} to "
            f"{high[dimension]:.3g}. Give action_space the finite bounds that are useful in it."
        )
    return Bounds(space.shape, str(space.dtype), tuple(low.tolist()), tuple(high.tolist()))


def _part(path: Path, space: spaces.Space[Any], layout: str) -> Part:
    name = f"observation_space{''.join(f'[{step!r}]' for step in path)}"
    shape: Shape = tuple(int(size) for size in space.shape or ())
    if isinstance(space, spaces.Discrete | spaces.MultiDiscrete):
        starts, sizes = _ranges(space)
        if sum(sizes) > MAX_CATEGORIES:
            raise InputError(
                f"{name} has {sum(sizes):,} values, and at most {MAX_CATEGORIES:,} are encoded "
                "one-hot. Describe the state by its features, in a Box or a MultiDiscrete."
            )
        return Part(
            path, "category", shape, "uint8" if max(sizes) <= 256 else "int32", starts, sizes
        )
    if type(space).__name__ == "MissionSpace":
        raise InputError(
            f"{name} is MiniGrid's text, which distrl cannot read. To learn from the image alone, "
            "add env.wrappers=[minigrid.wrappers:ImgObsWrapper]."
        )
    if not isinstance(space, spaces.Box | spaces.MultiBinary):
        raise InputError(
            f"{name} is a {type(space).__name__} space, which has no fixed size. Turn it into a "
            "Box, or drop it, with a wrapper in env.wrappers."
        )
    if len(shape) > 3 and layout != "flat":
        raise InputError(
            f"{name} has {len(shape)} axes. To stack images, use env.frame_stack and not a "
            "wrapper; to read it as a vector, set env.image_layout=flat."
        )
    dtype = np.dtype(bool if isinstance(space, spaces.MultiBinary) else space.dtype)
    stored = str(dtype) if dtype.itemsize <= 2 else "float32"
    channels = image_channels(space, layout)
    if channels is None:
        return Part(path, "vector", shape, stored)
    largest = 1.0
    if isinstance(space, spaces.Box):
        largest = max(float(space.high.max(initial=0)), -float(space.low.min(initial=0)))
    scale = 1 / largest if 1 < largest < UNBOUNDED else 1.0
    return Part(path, "image", shape, stored, channels=channels, scale=scale)
