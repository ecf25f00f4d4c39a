"""Logs that were written for reinforcement learning: distrl's own Parquet, and Minari's."""

from collections.abc import Iterator
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
import pyarrow.parquet as pq
from gymnasium import spaces

from distrl.arrays import MASK, Array, Observation
from distrl.config import extras
from distrl.envs.spaces.codec import Codec
from distrl.envs.spaces.reading import action_codec, leaves, observation_parts
from distrl.envs.spaces.schema import folded
from distrl.errors import InputError, first_line
from distrl.replay.logs import Layout, Logs
from distrl.storage.logs import sources
from distrl.storage.logs.encoding import FEW_VALUES
from distrl.storage.transitions.columns import from_column, shapes_in
from distrl.storage.transitions.reading import TransitionFile
from distrl.storage.transitions.stitching import episode_rows


class _Episode(NamedTuple):
    frames: Observation
    """They have one more row than the rest."""
    action: Array
    reward: Array
    terminated: bool


def own_parquet(place: str, codec: Codec | None) -> tuple[Logs, Codec]:
    codec = codec or _codec_of(sources.files_at(place))
    chunks = list(TransitionFile(Path(place), codec).chunks())
    frames = {
        k: np.concatenate([one.plain_frames()[k] for one in chunks]) for k in chunks[0].frames
    }
    action, reward, terminated = (
        np.concatenate([getattr(one, name) for one in chunks])
        for name in ("action", "reward", "terminated")
    )

    def episode(rows: Array) -> _Episode:
        shown, steps = {key: values[rows] for key, values in frames.items()}, rows[:-1]
        return _Episode(shown, action[steps], reward[steps], terminated[steps[-1]])

    return _joined(map(episode, episode_rows(chunks, codec.stack))), codec


def has_next_observations(place: str) -> bool:
    try:
        names = pq.read_schema(sources.files_at(place)[0]).names
    except (InputError, OSError, ValueError):
        return False
    return any(folded(name).startswith("nextobservation") for name in names)


def minari_dataset(name: str, codec: Codec | None, stack: int) -> tuple[Logs, Codec]:
    minari = extras.require("minari", "a Minari dataset")
    try:
        dataset = minari.load_dataset(name, download=False)
    except (OSError, ValueError) as error:
        raise InputError(f"{first_line(error)}. To fetch it: minari download {name}") from None
    seen, acted = dataset.observation_space, dataset.action_space
    own = Codec(observation_parts(seen, "auto"), action_codec(acted), stack)
    if _outline(codec := codec or own) != _outline(own):
        raise InputError(f"its spaces, {seen} and {acted}, are not the env's.")

    def encoded(episode: Any) -> _Episode:
        frames = {x.key: x.encode(x.finite(x.pick(episode.observations))) for x in codec.parts}
        if codec.mask_source:
            frames[MASK] = np.ones((len(episode) + 1, codec.actions.mask_size), bool)
        columns = [
            _at(episode.actions, path).reshape(len(episode), -1) for path, _ in leaves(acted)
        ]
        action = codec.actions.encode(np.hstack(columns))
        return _Episode(frames, action, episode.rewards, bool(episode.terminations[-1]))

    return _joined(encoded(one) for one in dataset.iterate_episodes() if len(one)), codec


def _outline(codec: Codec) -> list[Any]:
    return [codec.actions.shape, *((one.path, one.env_shape) for one in codec.parts)]


def _at(nested: Any, path: tuple[str | int, ...]) -> Array:
    return _at(nested[path[0]], path[1:]) if path else np.asarray(nested)


def _joined(found: Iterator[_Episode]) -> Logs:
    if not (episodes := list(found)):
        raise InputError("it has no steps.")
    lengths = np.array([len(one.reward) + 1 for one in episodes])
    number = np.arange(len(episodes)).repeat(lengths)
    stepped = np.diff(number, append=-1) == 0
    terminated = np.roll(~stepped, -1) & np.array([one.terminated for one in episodes])[number]
    return Logs(
        {k: np.concatenate([one.frames[k] for one in episodes]) for k in episodes[0].frames},
        np.concatenate([part for one in episodes for part in (one.action, one.action[:1])]),
        np.concatenate([np.append(one.reward, 0) for one in episodes]),
        None,
        Layout(np.arange(len(number)), number, stepped, terminated, np.roll(~stepped, 1)),
    )


def _codec_of(files: list[Path]) -> Codec:
    """Such a file has no spaces, so they are those that its values show."""
    remedy = "Name its columns, with data.observation, data.action and data.reward."
    try:
        names, shapes = shapes_in(files[0])
        columns = (pq.read_table(one, columns=["action"])[0].combine_chunks() for one in files)
        actions = np.concatenate([from_column(one, "action", shapes["action"]) for one in columns])
    except (KeyError, OSError, ValueError):
        raise InputError(f"it is not distrl's own Parquet. {remedy}") from None
    seen: dict[str, spaces.Space[Any]] = {}
    for name in (one for one in names if one.partition(".")[0] == "observation"):
        bounds = (
            (0, 255, shapes[name], np.uint8) if names[name] else (-np.inf, np.inf, shapes[name])
        )
        seen[name.partition(".")[2]] = spaces.Box(*bounds)
    if not seen:
        raise InputError(f"it has no column `observation`. {remedy}")
    low, high = np.asarray(actions.min(0)), np.asarray(actions.max(0))
    is_discrete = actions.dtype.kind in "iu" and (not low.ndim or (high - low < FEW_VALUES).all())
    space = spaces.Box(low, high, dtype=actions.dtype)
    parts = observation_parts(seen[""] if "" in seen else spaces.Dict(seen), "auto")
    kinds = ("discrete" if is_discrete else "continuous",)
    return Codec(parts, action_codec(space, kinds), mask_source="info" if MASK in names else None)
