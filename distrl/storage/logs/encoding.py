"""From the columns of a table to observations and actions: by themselves, or as an env's."""

import math
import re

import numpy as np
from gymnasium import spaces

from distrl.arrays import MASK, Array, Observation
from distrl.envs.spaces.actions import Actions, ContinuousActions
from distrl.envs.spaces.codec import Codec
from distrl.envs.spaces.parts import Part
from distrl.envs.spaces.reading import action_codec, observation_parts
from distrl.envs.spaces.schema import CATEGORIES, NUMBERS, Column, Schema, folded
from distrl.errors import InputError
from distrl.storage.logs.columns import Block, categories_of

FEW_VALUES = 32
"""An action of at most so many whole numbers is discrete, up to its square for all columns."""
MOST_TEXTS = 1000
"""More in a column are taken for names or notes, unless it is in `data.categories`."""
ROWS_AT_ONCE = 2**16


def by_themselves(
    observation: Block, action: Block, stack: int, known: Codec | None
) -> tuple[Codec, Observation, Array]:
    """Also gives the frames and the actions of all rows. It changes the blocks' values.

    With the `known` codec of other logs, they are read as those were.
    """
    if known is not None and known.table is not None:
        columns, actions = _as_known(observation, known.table.observation), known.actions
        acted = _as_known(action, known.table.action)
        if isinstance(actions, ContinuousActions):
            action.values.clip(actions.low, actions.high, out=action.values)
    else:
        columns, (acted, actions) = _observed(observation), _acted(action)
    values, texts = observation.values, [i for i, one in enumerate(columns) if one.values]
    numbers = [place for place in range(len(columns)) if place not in texts]
    gaps = [place for place in numbers if columns[place].has_gaps]
    flags = np.isnan(values[:, gaps])
    for place, one in enumerate(columns):
        code = len(one.values or ()) * one.has_gaps
        values[np.isnan(values[:, place]), place] = code if one.values else one.fill
    sizes = [len(columns[place].values or ()) + columns[place].has_gaps for place in texts]
    space: dict[str, spaces.Space[Array]] = {}
    space |= {NUMBERS: spaces.Box(-np.inf, np.inf, (len(numbers + gaps),))} if numbers else {}
    space |= {CATEGORIES: spaces.MultiDiscrete(sizes)} if texts else {}
    parts = observation_parts(spaces.Dict(space), "flat")
    frames = {one.key: values[:, texts].astype(one.dtype) for one in parts if one.key == CATEGORIES}
    if numbers:
        frames[NUMBERS] = _rearranged(values, numbers, flags)
    codec = Codec(parts, actions, stack, table=Schema(columns, acted))
    return codec, frames, _encoded_actions(action, actions)


def for_env(observation: Block, action: Block, codec: Codec) -> tuple[Observation, Array]:
    """The frames and the actions of all rows. An empty cell gets any value."""
    _as_numbers(observation)
    _as_numbers(action)
    names, frames = [folded(one.name) for one in observation.columns], {}
    places = {part.key: _places(part, names) for part in codec.parts}
    for part in codec.parts:
        if len(own := places[part.key]) != (size := int(np.prod(part.env_shape))):
            what = f"columns named {part.key}" if part.path else "columns"
            raise InputError(
                f"data.observation has {len(own)} {what}, and {part.name} in the env has {size} "
                "values. Give a column for each, in the env's order."
            )
        values = observation.values[:, own]
        np.copyto(values, part.starts or 0, where=np.isnan(values))
        frames[part.key] = part.encode(values.reshape(-1, *part.env_shape))
    for place in set(range(len(names))).difference(*places.values()):
        raise InputError(f"the env's observation has no key `{observation.columns[place].name}`.")
    if codec.mask_source:
        frames[MASK] = np.broadcast_to(True, (len(action.values), codec.actions.mask_size))
    if (count := len(action.columns)) != (size := int(np.prod(codec.actions.shape))):
        raise InputError(f"data.action has {count} columns, and the env's action {size} values.")
    return frames, _encoded_actions(action, codec.actions)


def _as_numbers(block: Block) -> None:
    """Gives codes and flags their own values back."""
    for column, cells in zip(block.columns, block.values.T, strict=True):
        if not column.is_text:
            continue
        values, filled = categories_of(column, cells, True), ~np.isnan(cells)
        if any(isinstance(one, str) for one in values):
            raise InputError(
                f"column `{column.name}` holds text, and an env has numbers. Give the env's own "
                "values, or leave env.id out."
            )
        cells[filled] = np.array(values)[cells[filled].astype(np.int32)]


def _observed(block: Block) -> tuple[Column, ...]:
    columns = []
    for wanted, cells in zip(block.columns, block.values.T, strict=True):
        if (empty := np.isnan(cells)).all():
            raise InputError(f"column `{wanted.name}` is empty. Leave it out of data.observation.")
        if not wanted.is_text:
            fill = float(np.median(cells[~empty])) if empty.any() else 0.0
            columns.append(Column(wanted.name, None, bool(empty.any()), fill))
            continue
        if wanted.role == "any" and len(wanted.texts) > MOST_TEXTS:
            raise InputError(
                f"column `{wanted.name}` has {len(wanted.texts):,} different texts. Leave it out "
                f"or, if they are categories, add data.categories=[{wanted.name}]."
            )
        values = categories_of(wanted, cells, wanted.role == "text")
        columns.append(Column(wanted.name, values, bool(empty.any())))
    return tuple(columns)


def _as_known(block: Block, columns: tuple[Column, ...]) -> tuple[Column, ...]:
    """It turns the block's categories into the indices that they have in those `columns`."""
    if [folded(one.name) for one in block.columns] != [folded(one.name) for one in columns]:
        raise InputError(f"the policy has the columns {', '.join(one.name for one in columns)}.")
    for wanted, column, cells in zip(block.columns, columns, block.values.T, strict=True):
        filled = ~np.isnan(cells)
        if column.values is not None:
            seen = categories_of(wanted, cells, True) if wanted.is_text else None
            found, places = np.unique(cells[filled], return_inverse=True)
            own = [seen[int(one)] if seen else one for one in found.tolist()]
            cells[filled] = np.array([column.index(one) for one in own])[places]
        elif wanted.is_text:
            raise InputError(f"column `{column.name}` holds text, where the policy takes numbers.")
    return columns


def _rearranged(values: Array, places: list[int], flags: Array) -> Array:
    """Those columns and then the flags, in the array's own memory."""
    (rows, width), new = values.shape, len(places) + flags.shape[1]
    if len(places) == new == width:
        return values
    values.resize(rows * max(width, new), refcheck=False)
    for first in range(0, rows, ROWS_AT_ONCE)[:: -1 if new > width else 1]:
        end = min(rows, first + ROWS_AT_ONCE)
        old = values[first * width : end * width].reshape(-1, width)
        values[first * new : end * new] = np.hstack([old[:, places], flags[first:end]]).ravel()
    values.resize((rows, new), refcheck=False)
    return values


def _acted(block: Block) -> tuple[tuple[Column, ...], Actions]:
    """For discrete actions, it turns the block's values into indices."""
    found = [np.unique(cells[~np.isnan(cells)]) for cells in block.values.T]
    pairs = list(zip(block.columns, found, strict=True))
    numbers = [seen for one, seen in pairs if not one.is_text]
    are_many = math.prod(map(len, numbers)) > FEW_VALUES**2
    if are_many or any(len(seen) > FEW_VALUES or (seen % 1).any() for seen in numbers):
        for wanted in (one for one in block.columns if one.is_text):
            raise InputError(
                f"data.action has a category, `{wanted.name}`, beside continuous columns. Round "
                "those to a few levels, and add them to data.categories."
            )
        low, high = (tuple(float(seen[end]) for seen in found) for end in (0, -1))
        columns = tuple(Column(one.name) for one in block.columns)
        return columns, ContinuousActions((len(low),), "float64", low, high)
    listed = []
    for (wanted, seen), cells in zip(pairs, block.values.T, strict=True):
        if wanted.is_text:
            listed.append(Column(wanted.name, categories_of(wanted, cells, wanted.role == "text")))
        else:
            np.copyto(cells, seen.searchsorted(cells), where=~np.isnan(cells))
            listed.append(Column(wanted.name, tuple(map(int, seen))))
    sizes = [len(one.values or ()) for one in listed]
    space = spaces.MultiDiscrete(sizes) if len(sizes) > 1 else spaces.Discrete(sizes[0])
    return tuple(listed), action_codec(space)


def _encoded_actions(block: Block, actions: Actions) -> Array:
    any_action = actions.random(np.random.default_rng(0), 1)
    encoded = any_action.repeat(len(block.values), axis=0)
    for first in range(0, len(encoded), ROWS_AT_ONCE):
        values, into = (one[first : first + ROWS_AT_ONCE] for one in (block.values, encoded))
        try:
            if (is_whole := ~np.isnan(values).any(1)).any():
                into[is_whole] = actions.encode(values[is_whole])
        except InputError as error:
            raise InputError(f"in data.action, {error}") from None
    return encoded


def _places(part: Part, names: list[str]) -> list[int]:
    """A key of several values takes the columns `key0`, `key1`, and so on."""
    pattern = rf"{re.escape(folded(part.key))}\.?\d*" if part.path else "(?s).*"
    exact = [place for place, name in enumerate(names) if part.path and name == folded(part.key)]
    return exact or [place for place, name in enumerate(names) if re.fullmatch(pattern, name)]
