"""A first look at an env: its spaces, its mask, and whether it keeps the API."""

import time
from dataclasses import dataclass
from typing import Any, Literal

import numpy as np
from gymnasium import spaces

from distrl import seeds
from distrl.arrays import MASK, Observation
from distrl.config import usercode
from distrl.envs import steppers
from distrl.envs.batch import EnvBatch, EnvRecipe
from distrl.envs.codec import Choices, Codec
from distrl.envs.records import Episode
from distrl.envs.source import Env, EnvSource
from distrl.envs.spaces import action_codec, observation_parts
from distrl.envs.watchdog import SECONDS_TO_MAKE, Stopwatch
from distrl.errors import UserCodeError


@dataclass(frozen=True)
class Probe:
    recipe: EnvRecipe
    observation_space: str
    action_space: str
    has_limit: bool
    frames: Observation
    """Some consecutive frames."""


@dataclass(frozen=True)
class Trial:
    """What random actions gave."""

    steps: int
    seconds: float
    episodes: list[Episode]


def probe(source: EnvSource, seed: int, stopwatch: Stopwatch | None = None) -> Probe:
    """Makes one env, takes a few random steps in it, and closes it."""
    rng = seeds.stream(seed, seeds.Role.PLAYER)
    stopwatch = stopwatch or Stopwatch()
    with stopwatch.timing(SECONDS_TO_MAKE):
        env = source.make()
    try:
        parts = observation_parts(env.observation_space, source.settings.image_layout)
        actions = action_codec(env.action_space)
        try:
            with stopwatch.timing():
                _, info = steppers.reset(env, seeds.draw_seed(rng))
        except Exception as error:
            raise steppers.explain(error, "reset") from None
        masked = source.settings.use_action_mask and isinstance(actions, Choices)
        codec = Codec(parts, actions, source.stack, _mask_source(env, info) if masked else None)
        recipe = EnvRecipe(source, codec)
        frames = _sample_frames(recipe.around(env, rng, stopwatch), rng)
        shown = _brief(env.observation_space), _brief(env.action_space)
        return Probe(recipe, *shown, source.has_limit(env), frames)
    finally:
        with stopwatch.timing(), usercode.running("closing the env"):
            env.close()


def play_randomly(envs: EnvBatch, rng: np.random.Generator, episodes: int, seconds: float) -> Trial:
    """Plays until each env has ended its share of `episodes`, or `seconds` have passed."""
    envs.reset()
    steps, started = 0, time.perf_counter()
    ended: list[Episode] = []
    wanted = np.full(envs.count, -(-episodes // envs.count))
    while True:
        outcome = envs.step(envs.codec.actions.random(rng, envs.count, envs.observation.get(MASK)))
        steps += int(outcome.stepped.sum())
        for episode in outcome.episodes:
            if wanted[episode.env_index]:
                wanted[episode.env_index] -= 1
                ended.append(episode)
        if (elapsed := time.perf_counter() - started) >= seconds or not wanted.any():
            return Trial(steps, elapsed, ended)


def _sample_frames(envs: EnvBatch, rng: np.random.Generator) -> Observation:
    """One step shows whether the env keeps the API. Images take more, to show how they compress."""
    has_image = any(part.kind == "image" for part in envs.codec.parts)
    steps = 63 if has_image else 1
    envs.reset()
    seen, deadline = [envs.frames], time.monotonic() + 0.5
    for _ in range(steps):
        try:
            envs.step(envs.codec.actions.random(rng, 1, envs.observation.get(MASK)))
        except UserCodeError:
            if len(seen) == 1:
                raise
            break  # An env that raises only now and then can be trained on.
        seen.append(envs.frames)
        if time.monotonic() > deadline:
            break
    return {key: np.concatenate([frames[key] for frames in seen]) for key in envs.frames}


def _mask_source(env: Env, info: dict[str, Any]) -> Literal["observation", "info", "method"] | None:
    if isinstance(env.observation_space, spaces.Dict) and MASK in env.observation_space.spaces:
        return "observation"
    if MASK in info:
        return "info"
    return "method" if env.has_wrapper_attr("action_masks") else None


def _brief(space: spaces.Space[Any]) -> str:
    """A space on one short line: a Box without its bounds."""
    if isinstance(space, spaces.Dict):
        return f"Dict({', '.join(f'{key}: {_brief(inner)}' for key, inner in space.items())})"
    if isinstance(space, spaces.Tuple):
        return f"Tuple({', '.join(map(_brief, space.spaces))})"
    return f"Box({space.shape}, {space.dtype})" if isinstance(space, spaces.Box) else str(space)
