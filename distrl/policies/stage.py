"""The envs in which a loaded policy plays."""

import contextlib
import copy
import os
import sys
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from typing import Any

import gymnasium as gym

from distrl import seeds
from distrl.envs.eval_envs import EpisodeSet, EvalEnvs, Rules
from distrl.envs.players.matches import Matches
from distrl.envs.recipe import EnvRecipe
from distrl.envs.source import Env
from distrl.envs.stepping.batch import EnvBatch
from distrl.envs.stepping.records import Episode
from distrl.envs.trial.waiting import why_it_stays
from distrl.errors import warn
from distrl.policies.policy import Policy
from distrl.policies.video import Film, Filmed
from distrl.roles.opponents import Share, against

MOST_ENVS = 32
FEWEST_FOR_PROCESSES = 6
"""Episodes. Finding out whether they can be played side by side takes about so many."""


@dataclass(frozen=True)
class Stage:
    recipe: EnvRecipe
    opponents: Sequence[Share] = ()
    film: Film | None = None
    render: bool = False
    known_envs: int = 1
    """So many instances are known to open together."""

    def as_in_run(self, policy: object) -> "Stage":
        """With as many envs as the policy's run evaluated in, unless someone may be watching."""
        known = policy._header.get("eval_envs") if isinstance(policy, Policy) else None
        has_script = any(one.make and one.make.is_script for one in self.opponents)  # type: ignore[attr-defined]
        if not isinstance(known, dict) or has_script or why_it_stays(self.recipe.source):
            return self
        count = min(
            int(known["count"]), self.recipe.source.settings.max_instances or MOST_ENVS, MOST_ENVS
        )
        in_processes = bool(known["in_processes"]) and not self.recipe.source.is_stock
        if not (in_processes or self.recipe.codec.players):
            return self
        return replace(
            self, recipe=replace(self.recipe, in_processes=in_processes), known_envs=count
        )

    def play(self, acting: Any, wanted: EpisodeSet) -> list[Episode]:
        with self.opened(len(wanted.indices), wanted.seed, isinstance(acting, Rules)) as envs:
            return envs.play(acting, wanted, self.recipe.source.settings.cutoff_steps)

    @contextlib.contextmanager
    def opened(
        self, episodes: int, seed: int, in_turn: bool = False
    ) -> Iterator[EvalEnvs | Matches]:
        recipe, rng = self.recipe, seeds.stream(seed, seeds.Role.PLAYER, 1)
        has_players, room = (
            recipe.codec.players is not None,
            recipe.source.most_at_once(self.known_envs),
        )
        is_few = episodes <= FEWEST_FOR_PROCESSES and not (recipe.source.is_stock or has_players)
        in_turn = bool(in_turn or self.film or self.render or is_few or room == 1)

        def lone() -> Env:
            with seeds.global_streams(copy.deepcopy(rng)):
                return self._watched()

        def make(count: int) -> EnvBatch:
            if in_turn:
                return recipe.around(lone(), rng, remake=lone)
            return recipe.open(count, rng, must_end=has_players, singly=True, lazily=True)

        envs: EvalEnvs | Matches
        if has_players:
            envs = Matches(recipe, make(min(episodes, room)), against(self.opponents))
        else:
            envs = (
                EvalEnvs.in_turn(recipe, make)
                if in_turn
                else EvalEnvs.opened(recipe, min(episodes, room), make)
            )
        with contextlib.closing(envs):
            yield envs
        if envs.faults:
            warn(f"the env raised, so its episode was played again.\n{envs.faults[0]}")

    def _watched(self) -> Env:
        recipe, film, render = self.recipe, self.film, self.render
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
