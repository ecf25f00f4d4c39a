"""Reading an env's spaces into a codec, or saying why they cannot be used."""

import math
from collections.abc import Iterator, Mapping
from dataclasses import replace
from typing import Any, cast

import numpy as np
from gymnasium import spaces

from distrl.arrays import MASK, Shape
from distrl.envs.spaces import masks
from distrl.envs.spaces.actions import (
    Actions,
    ContinuousActions,
    DiscreteActions,
    FactoredActions,
    Nest,
)
from distrl.envs.spaces.codec import Codec
from distrl.envs.spaces.parts import Channels, Part
from distrl.errors import InputError, did_you_mean

MAX_ACTIONS = 65_536
MAX_CATEGORIES = 65_536
MOST_VALUES = 2**24
SMALLEST_PLAIN_IMAGE = 20
"""An array of two axes with a shorter side than this is a table of features, not an image."""
UNBOUNDED = 1e30

Path = tuple[str | int, ...]
Kinds = tuple[str, ...]
PLAIN_KINDS = ("discrete", "continuous")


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
        raise InputError(
            f"observation_space is {space}, which is empty. Give it at least one element."
        )
    if (count := sum(math.prod(part.env_shape) for part in parts)) > MOST_VALUES:
        raise InputError(
            f"an observation has {count:,} values, and the limit is {MOST_VALUES:,}. Make it "
            "smaller in the env or, for an image, with env.resize."
        )
    if len({part.key for part in parts}) < len(parts):
        raise InputError(
            "observation_space has a key with a dot that clashes with a nested key. Rename it."
        )
    return parts


def with_privileged(parts: tuple[Part, ...], keys: list[str]) -> tuple[Part, ...]:
    """A key of a nested Dict is written `outer.inner`."""

    def is_under(part: Part, key: str) -> bool:
        return bool(part.path) and f"{part.key}.".startswith(f"{key}.")

    for key in keys:
        if not any(is_under(part, key) for part in parts):
            known = [part.key for part in parts if part.path]
            remedy = f" Its keys are: {', '.join(known)}." if known else " Make that a Dict."
            raise InputError(
                f"env.privileged names {key}, which observation_space lacks."
                + (did_you_mean(key, known) or remedy)
            )
    marked = [replace(one, is_privileged=any(is_under(one, key) for key in keys)) for one in parts]
    if all(part.is_privileged for part in marked):
        raise InputError("env.privileged leaves the policy nothing to see. Name fewer keys.")
    return tuple(marked)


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


def action_codec(space: spaces.Space[Any], kinds: Kinds = PLAIN_KINDS) -> Actions:
    """In the first of the agent's `kinds` that fits the space; or else in the usual one."""
    if isinstance(space, spaces.Box) and ("continuous" in kinds or not _is_discrete(space)):
        return _bounds(space)
    found = [leaf for _, leaf in leaves(space)]
    if not all(_is_discrete(leaf) or isinstance(leaf, spaces.Box) for leaf in found):
        raise InputError(
            f"action_space is {space}, which distrl cannot act in. Use Box, Discrete, "
            "MultiDiscrete and MultiBinary, alone or in a Tuple or Dict. Convert in the env or a "
            "wrapper."
        )
    factors = _factors(space, found)
    if not factors.size:
        raise InputError(f"action_space is {space}, which is empty. Give it at least one element.")
    count = math.prod(factors.sizes)
    can_enumerate = not factors.low and count <= MAX_ACTIONS
    prefers_factors = "factored" in kinds and "discrete" not in kinds[: kinds.index("factored")]
    if can_enumerate and not (prefers_factors and (factors.size > 1 or "discrete" not in kinds)):
        return DiscreteActions(
            factors.shape, factors.dtype, factors.starts, factors.sizes, nest=factors.nest
        )
    if "factored" in kinds and factors.mask_size <= MAX_ACTIONS:
        return factors
    if factors.mask_size > MAX_ACTIONS:
        raise InputError(
            f"the elements of action_space have {factors.mask_size:,} values in all, and at most "
            f"{MAX_ACTIONS:,} can be chosen from. Split a large element into several small ones."
        )
    if factors.low:
        raise InputError(
            f"action_space is {space}, whose parts this agent cannot choose together. Use ppo, "
            "which has a head for each, or join them into one Box in the env."
        )
    shown = f"{count:,}" if count < 10**18 else f"about 10^{math.log10(count):.0f}"
    raise InputError(
        f"action_space has {shown} combinations, and at most {MAX_ACTIONS:,} can be enumerated. "
        "Use ppo, which has a head for each element of the action."
    )


def kinds_of(codec: Codec) -> Kinds:
    """Those with which an env's actions are read as they were for this codec."""
    is_padded = codec.players is not None and codec.players.has_unused_elements
    return (codec.actions.kind, "factored") if is_padded else (codec.actions.kind,)


def masked_actions(
    space: spaces.Space[Any], kinds: Kinds, mask: Any, asked: str, earlier: Actions | None = None
) -> Actions:
    """As `action_codec`, with the layout of this first mask. `asked` is the setting for that."""
    actions = action_codec(space, kinds)
    assert actions.kind != "continuous"
    require_clear_order(space, mask)
    is_named, sizes = masks.names_elements(mask), actions.sizes
    found = masks.readings(mask := actions.nest.in_order(mask) if actions.nest else mask, sizes)
    layout: masks.Layout
    if asked == "auto" and earlier is not None and earlier.kind != "continuous":
        layout = masks.read(mask, sizes, earlier.mask_layout)[0]
        if layout not in found:  # It goes on being read by its number of flags.
            return earlier
    elif not found:
        raise masks.misfit(mask, sizes)
    elif asked != "auto" and len(sizes) > 1:
        if (layout := cast(masks.Layout, asked)) not in found:
            raise InputError(
                f"env.action_mask_layout is {asked}, and the mask's shape fits only "
                f"{next(iter(found))}. Set it to auto."
            )
    elif is_named and "per_element" in found:
        layout = "per_element"
    elif len(found) == 1 or found["joint"].sum() > found["per_element"].sum():
        layout = next(iter(found))  # Padding holds no flag that is true.
    else:
        raise InputError(
            f"the action mask, of shape {np.shape(mask)}, could have a flag for each combination "
            f"of the action's elements, or for each value of each. For the first, set "
            "env.action_mask_layout=joint; for the second, env.action_mask_layout=per_element."
        )
    # A flag for each combination can forbid what separate heads would choose together.
    if layout == "joint" and actions.kind == "factored":
        if "discrete" not in kinds or actions.low:
            raise InputError(
                "the action mask has a flag for each combination of the action's elements, and "
                "here each is chosen on its own. Give one flag for each value of each element."
            )
        actions = action_codec(space)
    return replace(cast(DiscreteActions, actions), mask_layout=layout)


def require_clear_order(space: spaces.Space[Any], mask: Any) -> None:
    """A mask that names no keys could follow a Dict's own order, or the sorted one of `leaves`."""
    if isinstance(space, spaces.Dict):
        keys = [key for key in space.spaces if _nest(space[key]).has_choices]
        if not isinstance(mask, Mapping) and keys != sorted(keys, key=str):
            raise InputError(
                f"the action mask does not say which flags are for which of the keys {keys}. Give "
                "it as a dict with those keys, or put the keys of action_space in sorted order."
            )
        for key in keys:
            require_clear_order(space[key], mask.get(key) if isinstance(mask, Mapping) else None)
    elif isinstance(space, spaces.Tuple):
        is_nested = isinstance(mask, tuple | list) and len(mask) == len(space)
        for index, inner in enumerate(space.spaces):
            require_clear_order(inner, mask[index] if is_nested else None)


def _factors(space: spaces.Space[Any], found: list[spaces.Space[Any]]) -> FactoredActions:
    starts, sizes, low, high, is_continuous = [], [], [], [], []  # type: ignore[var-annotated]
    for leaf in found:
        if isinstance(leaf, spaces.Box) and not _is_discrete(leaf):
            bounds = _bounds(leaf)
            low, high = [*low, *bounds.low], [*high, *bounds.high]
        else:
            firsts, counts = _ranges(leaf)
            starts, sizes = [*starts, *firsts], [*sizes, *counts]
        is_continuous += [not _is_discrete(leaf)] * math.prod(leaf.shape or ())
    columns = np.argsort(np.argsort(is_continuous, kind="stable")).tolist()
    ranges = tuple(starts), tuple(sizes), tuple(low), tuple(high), tuple(columns)
    if isinstance(space, spaces.Dict | spaces.Tuple):
        dtype = "float64" if low else "int64"
        return FactoredActions((len(columns),), dtype, *ranges, "factored", _nest(space))
    return FactoredActions(space.shape or (), str(space.dtype), *ranges, "factored")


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


def _bounds(space: spaces.Box) -> ContinuousActions:
    low, high = space.low.ravel().astype(float), space.high.ravel().astype(float)
    for dimension in np.flatnonzero((low < -UNBOUNDED) | (high > UNBOUNDED)):
        raise InputError(
            f"action dimension {dimension} runs from {low[dimension]:.3g} to "
            f"{high[dimension]:.3g}. Give action_space the finite bounds that are useful in it."
        )
    return ContinuousActions(
        space.shape, str(space.dtype), tuple(low.tolist()), tuple(high.tolist())
    )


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
