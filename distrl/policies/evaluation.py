"""Scoring a saved policy, and watching it play."""

import contextlib
import os
import sys
from dataclasses import dataclass
from pathlib import Path

import gymnasium as gym
import numpy as np

from distrl import seeds
from distrl.envs.batch import EnvBatch, EnvRecipe
from distrl.envs.catalog import EnvFactory
from distrl.envs.confinement import confined
from distrl.envs.probe import probe
from distrl.errors import InputError, warn
from distrl.networks.devices import torch_state
from distrl.policies.policy import Policy, load_policy
from distrl.policies.policy_file import Place
from distrl.policies.video import Film, Filmed, filming
from distrl.roles.evaluator import play

ENVS_AT_ONCE = 8


@dataclass(frozen=True)
class EvalResult:
    mean: float
    std: float
    returns: list[float]
    lengths: list[int]


def evaluate(
    policy: Policy | Place,
    episodes: int = 10,
    *,
    seed: int = 0,
    env: EnvFactory | None = None,
    trust_code: bool = False,
    last: bool = False,
    video: str | os.PathLike[str] | None = None,
    render: bool = False,
) -> EvalResult:
    """Plays `episodes` greedily. No seed gives episodes that a run trained or was scored on.

    `video` is an MP4 or a GIF to write them to, and `render` shows them in the env's own window.
    """
    if episodes < 1 or seed < 0:
        raise InputError("episodes must be at least 1, and seed at least 0.")
    with contextlib.ExitStack() as cleanup:
        file = None if video is None else Path(video).expanduser()
        film = None if file is None else cleanup.enter_context(filming(file.absolute()))
        if not isinstance(policy, Policy):
            policy = load_policy(policy, env=env, trust_code=trust_code, last=last)
        elif last:
            raise InputError("a loaded policy has no last. Give its run directory.")
        source = policy._source(env, trust_code)
        recipe = probe(source, seed, kinds=(policy._codec.actions.kind,)).recipe
        if recipe.codec != policy._codec:
            raise InputError(
                f"{source.name} has other spaces or masks than this policy was trained on. "
                "Use the env as it was then."
            )
        env_rng, rng, globals_rng = seeds.stream(seed, seeds.Role.PLAYER, index=1).spawn(3)
        cleanup.enter_context(confined())
        cleanup.enter_context(seeds.global_streams(globals_rng))
        if film or render:
            with seeds.global_streams(globals_rng):
                envs = _watched(recipe, env_rng, film, render)
        else:
            room = ENVS_AT_ONCE if source.is_stock else policy._codec.envs_each
            count = min(episodes, ENVS_AT_ONCE, room)
            envs = recipe.open(1 if source.settings.exclusive else count, env_rng, must_end=True)
        with contextlib.closing(envs), torch_state(threads=1, seed=seed):
            played = play(policy._model, envs, episodes, 0.0, rng)
    returns = [episode.score for episode in played]
    lengths = [episode.length for episode in played]
    return EvalResult(float(np.mean(returns)), float(np.std(returns)), returns, lengths)


def _watched(
    recipe: EnvRecipe, rng: np.random.Generator, film: Film | None, render: bool
) -> EnvBatch:
    screens = ("DISPLAY", "WAYLAND_DISPLAY", "SDL_VIDEODRIVER")
    if render and sys.platform == "linux" and not any(map(os.environ.get, screens)):
        warn("there is no display for a window. --video needs none.")
    env = recipe.source.make(must_end=True, render_mode="rgb_array" if film else "human")
    if film:
        env = Filmed(env, film)
    if film and render:
        env = gym.wrappers.HumanRendering(env)
    return recipe.around(env, rng)
