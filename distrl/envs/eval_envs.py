"""The envs of an evaluation, in which an episode depends on its seed and its index alone."""

import hashlib
import math
import time
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import numpy as np

from distrl import seeds
from distrl.arrays import MASK, Array
from distrl.envs.recipe import EnvRecipe
from distrl.envs.stepping import traces
from distrl.envs.stepping.batch import EnvBatch
from distrl.envs.stepping.records import Act, Episode, Rule, Trace
from distrl.errors import UserCodeError

Acting = Callable[[list[np.random.Generator]], Act]
"""Starts acting in as many envs as there are generators, each with its own for any draws."""


class Rules(NamedTuple):
    """What acts on an env's own observations, and so in one episode at a time."""

    start: Callable[[np.random.Generator], Rule]


FEWEST_TRIAL_STEPS, MOST_TRIAL_STEPS, TRIAL_SECONDS = 20, 1000, 1.0
TRIAL_RESETS = (0, 4, 10, 12)
"""Between its repeats, since an env's first cases may be alike."""


class Kept(NamedTuple):
    """Each episode keeps its actions, and so many of the first keep a trace of so many steps."""

    traces: int
    steps: float


class EpisodeSet(NamedTuple):
    seed: int
    series: int
    """Tells the sets of one seed apart."""
    indices: range
    cases: Sequence[dict[str, Any]] = ()
    """Options for `reset`, which the indices go round."""
    kept: Kept | None = None

    def rng(self, index: int) -> np.random.Generator:
        return seeds.stream(self.seed, seeds.Role.EPISODE, self.series, index)


class Interruption(Exception):
    """The episodes were not all played."""


class EvalEnvs:
    """Episodes that follow their seeds are played side by side. Others take turns in one env.

    An env may instead go through its cases in order, whatever the seed. Episode i is then the one
    that follows i resets of a new instance.
    """

    def __init__(self, recipe: EnvRecipe, envs: EnvBatch) -> None:
        """It plays in the first of these envs alone, and never closes them."""
        self._recipe, self._envs, self.at_once = recipe, envs, 1
        self._open: Callable[[int], EnvBatch] | None = None
        self._goes_in_order, self._resets = False, 0.0
        self.faults: list[str] = []
        """What the envs have raised. The caller may empty it."""

    @classmethod
    def in_turn(cls, recipe: EnvRecipe, make: Callable[[int], EnvBatch]) -> "EvalEnvs":
        """For one set of episodes from the first on. It is right for any env, and tries nothing."""
        self = cls(recipe, make(1))
        self._open, self._goes_in_order = make, True
        return self

    @classmethod
    def opened(cls, recipe: EnvRecipe, most: int, make: Callable[[int], EnvBatch]) -> "EvalEnvs":
        """Tries how the env's episodes come about. `make` must open envs only as they are used."""
        is_known = recipe.source.is_stock
        self = cls(recipe, make(most))
        self._open, self.at_once = make, most if is_known else 1
        try:
            if not is_known:
                self._try(most)
        except BaseException:
            self.close()
            raise
        return self

    def play(
        self,
        acting: Acting | Rules | None,
        episodes: EpisodeSet,
        cutoff: int,
        epsilon: float = 0.0,
        interrupted: Callable[[], bool] = lambda: False,
    ) -> list[Episode]:
        """In the order of their indices. With no `acting`, every action is random.

        If the env has no time limit, they are cut after `cutoff` steps. One in which the env raises
        is played again, and the second time counts.
        """
        played, waiting = dict[int, Episode](), list(episodes.indices)
        limit = math.inf if self._recipe.has_limit else cutoff
        cases, at_once = episodes.cases, 1 if isinstance(acting, Rules) else self.at_once
        while waiting:
            some, waiting = waiting[:at_once], waiting[at_once:]
            self._wind_to(some[0])
            self._envs.singles.cases = [cases[index % len(cases)] for index in some if cases]
            traced = episodes.indices[: kept.traces] if (kept := episodes.kept) else ()
            lengths = [kept.steps if one in traced else 0 for one in some] if kept else []
            rngs = list(map(episodes.rng, some))
            try:
                found = self._together(acting, rngs, limit, epsilon, interrupted, traced=lengths)
            finally:
                self._envs.singles.rule = None
            self.faults += self._envs.take_faults()
            again = [i for i, one in zip(some, found, strict=True) if one.has_failed]
            waiting = [index for index in again if index not in played] + waiting
            played |= zip(some, found, strict=True)
        if not any(one.length for one in played.values()):
            raise UserCodeError(f"{self.faults[-1]}\nNo episode of the evaluation took a step.")
        return [played[index] for index in episodes.indices]

    def close(self) -> None:
        if self._open is not None:
            self._open = None
            self._envs.close()

    def _try(self, most: int) -> None:
        """Plays the start of one episode at random: again, in a new env, and in company."""
        first = self._trace(0)
        if not all(self._after(resets) == first for resets in TRIAL_RESETS):
            self._reopen(1)
            self._goes_in_order = self._trace(0) == first
        elif most > 1:
            indices = (0, 1, 0) if most > 2 else (0, 0)
            traces = self._trace(*indices)
            if traces[0] == traces[-1] == first[0]:
                self.at_once = most
            else:
                self._reopen(1)

    def _after(self, resets: int) -> list[bytes]:
        deadline = time.monotonic() + TRIAL_SECONDS
        for skipped in range(resets):
            if time.monotonic() < deadline:
                self._envs.singles.skip(skipped)
        return self._trace(0)

    def _trace(self, *indices: int) -> list[bytes]:
        steps = TRIAL_SECONDS / max(self._recipe.step_seconds, TRIAL_SECONDS / MOST_TRIAL_STEPS)
        rngs = [seeds.stream(0, seeds.Role.PLAYER, 2, index) for index in indices]
        digests = [hashlib.sha256() for _ in indices]
        ends = self._together(None, rngs, max(FEWEST_TRIAL_STEPS, steps), digests=digests)
        self._envs.take_faults()
        return [
            one.digest() + repr(end.score).encode() for one, end in zip(digests, ends, strict=True)
        ]

    def _reopen(self, count: int) -> None:
        make = self._open
        assert make is not None
        self.close()
        self._envs, self._resets, self._open = make(count), 0, make

    def _wind_to(self, index: int) -> None:
        if self._goes_in_order:
            if self._resets > index:
                self._reopen(1)
            for skipped in range(int(self._resets), index):
                self._envs.singles.skip(skipped)
            self._resets = index

    def _together(
        self,
        acting: Acting | Rules | None,
        rngs: list[np.random.Generator],
        limit: float,
        epsilon: float = 0.0,
        interrupted: Callable[[], bool] = lambda: False,
        digests: Sequence[Any] = (),
        traced: Sequence[float] = (),
    ) -> list[Episode]:
        """One episode in each of the first envs. All are played out, short or long.

        With `traced`, each keeps its actions, and a trace of so many steps.
        """
        envs, ended, steps = self._envs, dict[int, Episode](), np.zeros(self._envs.count, int)
        playing, epsilon = np.arange(envs.count) < len(rngs), epsilon if acting else 1.0
        act, rows, taken = None, [Trace() for _ in rngs], [list[Any]() for _ in rngs]
        if isinstance(acting, Rules):
            envs.singles.rule = acting.start(rngs[0])
        elif acting is not None:
            act = acting(rngs + rngs[:1] * (envs.count - len(rngs)))
        action = envs.codec.actions.random(np.random.default_rng(0), envs.count)
        seen: dict[int, dict[str, float]] = {}
        with seeds.global_streams(rngs[0].spawn(1)[0]):
            envs.forgive()
            envs.reset([seeds.draw_seed(rng) for rng in rngs])
            self._resets += 1
            over = envs.lost
            while True:
                for episode in over:
                    if playing[episode.env_index]:
                        ended[episode.env_index], playing[episode.env_index] = episode, False
                        self._resets += math.inf if episode.has_failed else 0
                if not playing.any():
                    kept = zip(map(ended.__getitem__, range(len(rngs))), rows, taken, strict=True)
                    return [one._replace(trace=trace, actions=own) for one, trace, own in kept]
                if interrupted():
                    raise Interruption
                due = playing if envs.ready is None else playing & envs.ready
                self._choose(action, act, due, epsilon, rngs)
                for index in due.nonzero()[0].tolist() if digests or traced else ():
                    for frames in (*envs.frames.values(), envs.reward * (steps > 0)) * bool(
                        digests
                    ):
                        digests[index].update(frames[index].tobytes())
                    if traced and steps[index] < traced[index]:
                        observation = envs.singles.latest[index].observation
                        seen[index] = traces.flattened("observation", observation)
                outcome = envs.step(action, playing)
                steps += outcome.stepped
                for i in outcome.stepped.nonzero()[0].tolist() if traced else ():
                    taken[i].append(own := envs.singles.actions[i])
                    if i in seen:
                        followed = traces.what_followed(own, outcome, i, envs.info(i))
                        rows[i].append(seen.pop(i) | followed)
                over = envs.lost + outcome.episodes
                for i in (playing & (steps >= limit)).nonzero()[0].tolist():
                    own_end = next((one for one in over if one.env_index == i), None)
                    if own_end is None or outcome.truncated[i]:
                        over.insert(0, (own_end or envs.so_far(i))._replace(is_cut=True))

    def _choose(
        self,
        action: Array,
        act: Act | None,
        playing: Array,
        epsilon: float,
        rngs: list[np.random.Generator],
    ) -> None:
        envs = self._envs
        actions, mask = envs.codec.actions, envs.observation.get(MASK)
        if act is not None and epsilon < 1 and playing.any():
            seen = {key: values[playing] for key, values in envs.observation.items()}
            action[playing] = act(seen, playing, envs.first & playing, envs.reward)
        for index in playing.nonzero()[0].tolist() if epsilon else ():
            if rngs[index].random() < epsilon:
                own = None if mask is None else mask[index : index + 1]
                action[index] = actions.random(rngs[index], 1, own)[0]
