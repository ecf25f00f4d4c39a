"""Logs of any kind, as steps."""

from collections.abc import Iterator
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

from distrl.config.data import COLUMNS, IN_PYTHON, MINARI, DataSettings
from distrl.envs.spaces.codec import Codec
from distrl.envs.spaces.schema import folded
from distrl.errors import InputError
from distrl.replay.chunk import Chunk
from distrl.replay.logs import Logs
from distrl.storage.logs import datasets, encoding
from distrl.storage.logs.columns import read_columns
from distrl.storage.logs.episodes import Reading, laid_out
from distrl.storage.transitions.reading import MOST_ROWS, TransitionFile


class Loaded(NamedTuple):
    logs: Logs
    codec: Codec
    reading: Reading


def is_own_parquet(place: Any, settings: DataSettings) -> bool:
    """Whether no column is named, or each only as such a file names it."""
    if not isinstance(place, str) or place.startswith(MINARI):
        return False
    return not settings.names_columns or (
        not _changed_names(settings) and datasets.has_next_observations(place)
    )


def _changed_names(settings: DataSettings) -> list[str]:
    usual = DataSettings()
    given = {key: getattr(settings, key) for key in (*COLUMNS, "categories")}
    return [key for key, one in given.items() if one not in (getattr(usual, key), key, [key])]


def read_logs(
    place: Any, settings: DataSettings, codec: Codec | None, stack: int = 1, name: str = "data.path"
) -> Loaded:
    """`place` is a path or a table, which came from the setting `name`.

    The steps are in the terms of `codec`, which is an env's or that of other logs, if there is one.
    """
    path = place if isinstance(place, str) else ""
    if path == IN_PYTHON:
        raise InputError("these logs were a table in Python. Pass it as data=, or set data.path.")
    if not (is_dataset := is_own_parquet(place, settings) or path.startswith(MINARI)):
        usual = {key: [key] for key in ("observation", "action") if not getattr(settings, key)}
        settings = settings.model_copy(update=usual)
    _require_columns(settings, is_dataset)
    try:
        if path.startswith(MINARI):
            logs, codec = datasets.minari_dataset(path.removeprefix(MINARI), codec, stack)
        elif is_dataset:
            logs, codec = datasets.own_parquet(path, codec)
        else:
            return _table(place, settings, codec, stack)
    except InputError as error:
        lead = f"{name} is {path}" if path else "the table in data="
        raise InputError(f"{lead}: {error}") from error.__cause__
    reading = Reading(logs.steps, len(logs.episodes), int(logs.layout.terminated.sum()))
    return Loaded(logs, codec, reading)


def read_demonstrations(
    place: str, settings: DataSettings, codec: Codec, most_steps: float
) -> Iterator[Chunk]:
    """distrl's own Parquet keeps the order of its rows, and is never all in memory at once."""
    logs = None
    if not is_own_parquet(place, settings):
        logs = read_logs(place, settings, codec, name="replay.prefill").logs
    try:
        file = logs or TransitionFile(Path(place), codec)
        if (steps := file.steps if isinstance(file, Logs) else file.rows) > most_steps:
            raise InputError(f"it has {steps:,} rows. Raise replay.capacity to hold them.")
        yield from (
            file.chunks(1, codec.stack, MOST_ROWS) if isinstance(file, Logs) else file.chunks()
        )
    except InputError as error:
        raise InputError(f"replay.prefill is {place}: {error}") from None


def _require_columns(settings: DataSettings, is_dataset: bool) -> None:
    for key in _changed_names(settings) if is_dataset else ():
        raise InputError(
            f"data.{key} is for a table whose columns are named by data.observation, data.action "
            "and data.reward. Set those, or remove it."
        )
    if not (is_dataset or settings.reward):
        raise InputError("data.reward is not set. Give the name of its column.")
    used = [*settings.observation, *settings.action]
    for name in (one for one in settings.categories if folded(one) not in map(folded, used)):
        raise InputError(f"data.categories has `{name}`, which is no observation and no action.")
    used += [settings.reward or ""]
    for name in (one for one in used if used.count(one) > 1):
        raise InputError(
            f"`{name}` is named twice among data.observation, data.action and data.reward. A row's "
            "observation must hold only what was known before its action."
        )
    for key in ("max_gap", "dates") if settings.time is None else ():
        if getattr(settings, key) not in ("auto", None):
            raise InputError(f"data.{key} needs data.time. Set that, or remove it.")


def _table(place: Any, settings: DataSettings, codec: Codec | None, stack: int) -> Loaded:
    blocks = read_columns(place, settings)
    seen, acted, reward = blocks["observation"], blocks["action"], blocks["reward"].values[:, 0]
    has_env = codec is not None and codec.table is None
    known = codec.table.observation if codec and codec.table else ()
    is_seen = np.ones(len(reward), bool)
    for place, cells in enumerate(seen.values.T):
        if has_env or (place < len(known) and not known[place].has_gaps):
            is_seen &= ~np.isnan(cells)
    layout, reading = laid_out(blocks, is_seen, settings)
    if codec is not None and has_env:
        frames, action = encoding.for_env(seen, acted, codec)
    else:
        codec, frames, action = encoding.by_themselves(seen, acted, stack, codec)
    chance = blocks["probability"].values[:, 0] if "probability" in blocks else None
    if chance is not None:
        if codec.actions.kind != "discrete":
            raise InputError("data.probability is for discrete actions. Remove it.")
        stepped = layout.source[layout.stepped]
        if len(odd := stepped[~((chance[stepped] > 0) & (chance[stepped] <= 1))]):
            raise InputError(
                f"row {odd[0] + 1} has {chance[odd[0]]} in column `{settings.probability}`. Give "
                "the chance that its action had: above 0, and at most 1."
            )
    return Loaded(Logs(frames, action, reward, chance, layout), codec, reading)
