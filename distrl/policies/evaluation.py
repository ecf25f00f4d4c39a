"""Scoring a saved policy, and watching it play."""

import contextlib
import copy
import functools
import os
import sys
from collections.abc import Callable, Mapping
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any, cast

import gymnasium as gym
import numpy as np

from distrl import seeds
from distrl.arrays import MASK
from distrl.config import usercode
from distrl.config.entries import Overrides
from distrl.config.reader import changed_env
from distrl.config.settings import EnvSettings, EvalSettings
from distrl.envs.catalog import EnvFactory, parameters
from distrl.envs.confinement import confined
from distrl.envs.eval_envs import EpisodeSet, EvalEnvs
from distrl.envs.recipe import EnvRecipe
from distrl.envs.source import Env, EnvSource
from distrl.envs.spaces.codec import Codec
from distrl.envs.stepping.records import Episode
from distrl.envs.stepping.steppers import mask_of
from distrl.envs.trial.probe import probe
from distrl.errors import InputError, RunError, UserCodeError, warn
from distrl.networks.devices import torch_state
from distrl.policies.policy import Policy, load_policy
from distrl.policies.policy_file import Place
from distrl.policies.video import Film, Filmed, filming
from distrl.roles.evaluator import Series
from distrl.roles.tally import Tally

REMAKES = 3
"""How often in a row an env that raises is made anew."""

Heuristic = Callable[..., Any]


@dataclass(frozen=True)
class EvalResult:
    """What `evaluate` found."""

    mean: float
    """The mean of the episodes' scores."""
    std: float
    """The standard deviation of those scores."""
    returns: list[float]
    """Each episode's score."""
    lengths: list[int]
    """Each episode's number of steps."""
    stderr: float
    """The standard error of the mean. It is 0 if there was only one episode."""
    info: dict[str, float]
    """The mean of each number in the episodes' `info`."""
    failed_episodes: int
    """How many the env raised in, twice. Each counts with the reward that it had."""
    cutoff_steps: int | None
    """If any episode was cut, the scores are those of the first so many steps."""


def evaluate(
    policy: Policy | Place | Heuristic,
    episodes: int = 10,
    *,
    seed: int = 0,
    env: EnvFactory | str | None = None,
    overrides: Overrides = (),
    trust_code: bool = False,
    last: bool = False,
    video: str | os.PathLike[str] | None = None,
    render: bool = False,
) -> EvalResult:
    """Plays `episodes` that no run uses. Each depends only on `seed` and its index.

    Args:
        policy: A policy, or its path or URL. Or a function from an observation to an action,
            which is also given the `action_mask` if it has a parameter of that name.
        env: A class, a function or an id, in place of the policy's own env.
        overrides: Settings of the env, such as `{"env.kwargs.size": 9}`.
        trust_code: Allows importing the code that a policy file or a URL names.
        last: Takes a run's last policy in place of its best.
        video: An MP4 or a GIF to write the episodes to.
        render: Shows them in the env's own window.
    """
    if episodes < 1 or seed < 0:
        raise InputError("episodes must be at least 1, and seed at least 0.")
    if isinstance(env, str):
        is_mapping = isinstance(overrides, Mapping)
        named = (
            {"env.id": env, **cast(Any, overrides)} if is_mapping else [f"env.id={env}", *overrides]
        )
        env, overrides = None, named
    with contextlib.ExitStack() as cleanup:
        file = None if video is None else Path(video).expanduser()
        film = None if file is None else cleanup.enter_context(filming(file.absolute()))
        if isinstance(policy, str | os.PathLike):
            policy = load_policy(policy, trust_code=trust_code, last=last)
        elif last:
            raise InputError(
                "only a run has a last policy, and this is a loaded one. Give the run directory."
            )
        recipe = _recipe(policy, env, overrides, seed, trust_code)
        recipe, rng = (
            replace(recipe, max_restarts=REMAKES),
            seeds.stream(seed, seeds.Role.PLAYER, 1),
        )
        cleanup.enter_context(confined())
        cleanup.enter_context(torch_state(threads=1, seed=seed))

        def lone() -> Env:
            with seeds.global_streams(copy.deepcopy(rng)):
                env = _watched(recipe, film, render)
            return env if isinstance(policy, Policy) else Driven(env, policy, recipe.codec)

        acting = None
        if isinstance(policy, Policy):
            acting = functools.partial(policy._model.acting, policy._samples)
        if acting and recipe.source.is_stock and not (film or render):
            room = min(episodes, recipe.source.most_at_once(1))
            envs = EvalEnvs.opened(recipe, room, lambda n: recipe.open(n, rng, singly=True))
        else:
            envs = EvalEnvs.in_turn(recipe, lambda _: recipe.around(lone(), rng, remake=lone))
        cleanup.callback(envs.close)
        settings, wanted = recipe.source.settings, EpisodeSet(seed, Series.LOADED, range(episodes))
        played = envs.play(acting, wanted, settings.cutoff_steps)
        if envs.faults:
            warn(f"the env raised, so its episode was played again.\n{envs.faults[0]}")
        return _result(played, settings)


def _recipe(
    policy: Policy | Heuristic,
    env: EnvFactory | None,
    overrides: Overrides,
    seed: int,
    trusts: bool,
) -> EnvRecipe:
    if not isinstance(policy, Policy):
        if not callable(policy) or (env is None and not overrides):
            raise InputError("evaluate takes a policy or its path; or a function, and its env=.")
        source = EnvSource(changed_env(EnvSettings(), overrides)[0], env)
        return probe(source, seed, kinds=("factored", "discrete", "continuous")).recipe
    source = policy._source(env, trusts, overrides, evaluates=True)
    recipe = probe(source, seed, kinds=(policy._codec.actions.kind,)).recipe
    if recipe.codec != policy._codec:
        raise InputError(
            f"{source.name} has other spaces or masks than this policy was trained on. "
            "Use the env as it was then."
        )
    return recipe


def _result(played: list[Episode], settings: EnvSettings) -> EvalResult:
    tally = Tally(EvalSettings(), settings.summed_info)
    known, score = tally.known(played), tally.score(played)
    returns = [episode.score for episode in played]
    return EvalResult(
        float(np.mean(returns)),
        float(np.std(returns)),
        returns,
        [episode.length for episode in played],
        score.stderr or 0.0,
        {key: float(np.mean(known[key])) for key in sorted(tally.is_flag)},
        score.failed,
        score.cutoff_steps,
    )


class Driven(gym.Wrapper[Any, Any, Any, Any]):
    """A function chooses the actions, from the env's own observations. Others are ignored."""

    def __init__(self, env: Env, function: Heuristic, codec: Codec) -> None:
        super().__init__(env)
        self._function, self._mask_source = function, codec.mask_source
        self._takes_mask = MASK in parameters(function)

    def reset(self, *, seed: int | None = None, options: Any = None) -> Any:
        self._observation, self._info = self.env.reset(seed=seed, options=options)
        return self._observation, self._info

    def step(self, action: Any) -> Any:
        seen, source = self._observation, self._mask_source
        mask = (
            {MASK: source and mask_of(self.env, source, seen, self._info)}
            if self._takes_mask
            else {}
        )
        try:
            with usercode.running("the function that is evaluated"):
                action = self._function(seen, **mask)
        except UserCodeError as error:  # It must not pass for a fault of the env's.
            raise RunError(str(error)) from None
        self._observation, *outcome, self._info = self.env.step(action)
        return self._observation, *outcome, self._info


def _watched(recipe: EnvRecipe, film: Film | None, render: bool) -> Env:
    screens = ("DISPLAY", "WAYLAND_DISPLAY", "SDL_VIDEODRIVER")
    if render and sys.platform == "linux" and not any(map(os.environ.get, screens)):
        warn("there is no display for a window. --video needs none.")
    env = recipe.source.make(
        must_end=True, render_mode="rgb_array" if film else "human" if render else None
    )
    if film:
        env = Filmed(env, film)
    if film and render:
        env = gym.wrappers.HumanRendering(env)
    return env
