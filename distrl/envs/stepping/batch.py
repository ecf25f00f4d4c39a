"""Several envs as one, in the terms of the rest of distrl."""

import math
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

from distrl import seeds
from distrl.arrays import INFO, MASK, TOTALS, Array, Observation
from distrl.envs import infos
from distrl.envs.spaces.codec import Codec
from distrl.envs.stepping.records import RELABELED, Episode, Outcome
from distrl.envs.stepping.rows import Last
from distrl.envs.stepping.steppers import SingleEnvs, Stepper, StepResults
from distrl.envs.stepping.vectorized import VectorizedEnvs
from distrl.errors import InputError, RunError

STEPS_TO_FORGIVE = 100
"""An env's faults are forgiven when it ends an episode or, if it need not, lasts this long."""
LARGEST_REWARD = float(np.finfo(np.float32).max)


class EnvBatch:
    """`Rows`, of which each is an env, or a slot of a vector env.

    An env that raises is made anew, and its row counts as `ended`: the episode is cut, but not
    terminated, and has no score.
    """

    def __init__(
        self,
        stepper: Stepper,
        codec: Codec,
        count: int,
        rng: np.random.Generator,
        must_end: bool = False,
        summed: Sequence[str] = (),
        relabels: bool = False,
        recorded: Sequence[str] = (),
        last_only: Sequence[str] = (),
    ) -> None:
        """The keys of `info` are `summed` for each episode, `recorded` for each step, or allowed
        `last_only` at an episode's last step."""
        self._relabels, self._last_only = relabels, last_only
        self._totals = {key: np.zeros(count) for key in recorded}
        self._sums = {key: np.full(count, np.nan) for key in summed}
        """Of keys of `info`, over each env's episode. NaN until it has given one."""
        self.last: Last | None = None
        self.ready: Array | None = None
        self.count, self.codec, self._must_end = count, codec, must_end
        self.frames: Observation = {}
        self.observation: Observation = {}
        self.info: Callable[[int], dict[str, Any]]
        """The newest of one env."""
        self.ended = np.ones(count, bool)
        self.first = np.ones(count, bool)
        self.reward = np.zeros(count)
        self._stepper = stepper
        self.lost: list[Episode] = []
        """What the latest call had played of the episodes whose envs raised in it."""
        self._rng, self._is_seeded = rng, False
        self._everyone = np.ones(count, bool)
        self._scores = np.zeros(count)
        self._lengths = np.zeros(count, int)
        self._lives = np.zeros(count, int)

    @property
    def answered(self) -> Array | None:
        return self.ready

    @property
    def is_native(self) -> bool:
        return isinstance(self._stepper, VectorizedEnvs)

    def reset(self, given: Sequence[int] = ()) -> None:
        """Starts a new episode in every env, or in as many as there are `given` seeds.

        Without those, it seeds the envs only if they do not go on from seeds of its own.
        """
        own = (None if self._is_seeded else seeds.draw_seed(self._rng) for _ in range(self.count))
        raw, self._is_seeded = self._stepper.reset(given or list(own)), not given
        self._forget(slice(None))
        self._note_lost(raw)
        self.first, self.ended = self._everyone, ~self._everyone
        self._show(raw)

    def step(self, actions: Array, playing: Array | None = None) -> Outcome:
        """An env that is left out of `playing` is of no more use until the next `reset`."""
        playing = self._everyone if playing is None else playing
        raw = self._stepper.step(actions, self.ended, playing)
        self._note_lost(raw)
        if raw.remade is not None:
            self.ended = self.ended | raw.remade
            self._forget(raw.remade)
        stepped = playing & ~self.ended
        if raw.ready is not None:
            stepped &= raw.ready
        reward = np.where(stepped, raw.reward, 0.0)
        if np.count_nonzero(np.abs(reward) <= LARGEST_REWARD) < self.count:
            if not np.isfinite(reward).all():
                raise _not_finite("reward", reward)
            raise InputError(
                f"the env gave a reward of {reward[np.abs(reward).argmax()]:.3g}, which float32 "
                "cannot hold. Scale it down in the env."
            )
        terminated = raw.terminated & stepped
        truncated = raw.truncated & stepped & ~terminated
        life_lost = (raw.lives < self._lives) & stepped
        self._scores, self.reward = self._scores + reward, _where(raw.ready, reward, self.reward)
        self._lengths += stepped
        for key, sums in self._sums.items():
            adds = stepped & np.isfinite(values := raw.numbers(key))
            sums[adds] = np.nan_to_num(sums[adds]) + values[adds]
        self.first, ends = _where(raw.ready, self.ended, self.first), terminated | truncated
        self.ended = _where(raw.ready, ends, self.ended)
        info = self._record(raw, stepped)
        episodes = [self._finish(index, raw) for index in ends.nonzero()[0].tolist()]
        relabeled = {
            index: (raw.info(index)[RELABELED], raw.frames)
            for index, *_ in (episodes if self._relabels else ())
        }
        if self._stepper.restarter.has_streaks:
            has_lasted = (self._lengths >= STEPS_TO_FORGIVE) & (not self._must_end)
            self._stepper.restarter.forgive(ends | has_lasted)
        self._show(raw)
        if raw.reset_frames is not None:
            self._begin_again(raw, raw.reset_frames)
        return Outcome(stepped, reward, terminated, truncated, life_lost, episodes, relabeled, info)

    @property
    def singles(self) -> SingleEnvs:
        """Evaluation never has a vector env."""
        assert isinstance(self._stepper, SingleEnvs)
        return self._stepper

    def so_far(self, index: int) -> Episode:
        """An episode that is under way."""
        return self._episode(index, self.info(index))

    def forgive(self) -> None:
        self._stepper.restarter.forgive(self._everyone)

    def set_attributes(self, attributes: dict[str, Any]) -> None:
        self._stepper.set_attributes(attributes)

    def take_faults(self) -> list[str]:
        return self._stepper.restarter.take_faults()

    def close(self) -> None:
        self._stepper.close()

    def _record(self, raw: StepResults, stepped: Array) -> dict[str, Array]:
        for key in self._last_only:
            if np.isfinite(raw.numbers(key)[stepped & ~self.ended]).any():
                raise InputError(
                    f"eval.at_most limits {key}, which info holds before an episode's last step. "
                    f"To limit its sum, set env.summed_info=[{', '.join([*self._sums, key])}]. "
                    "Otherwise give it only at the last step."
                )
        columns = {}
        for key, totals in self._totals.items():
            totals += (values := np.where(stepped, np.nan_to_num(raw.numbers(key)), 0))
            columns[f"{INFO}/{key}"] = values.astype(np.float32)
            columns[f"{TOTALS}/{key}"] = totals.astype(np.float32)
        return columns

    def _finish(self, index: int, raw: StepResults) -> Episode:
        episode = self._episode(index, raw.info(index))
        self._forget(index)
        return episode

    def _note_lost(self, raw: StepResults) -> None:
        remade = () if raw.remade is None else raw.remade.nonzero()[0].tolist()
        self.lost = [self._episode(index, {})._replace(has_failed=True) for index in remade]

    def _episode(self, index: int, last_info: dict[str, Any]) -> Episode:
        score, length = float(self._scores[index]), int(self._lengths[index])
        info = infos.numbers(last_info)
        for key, sums in self._sums.items():
            if not math.isnan(sums[index]):
                info[infos.metric_name(key)] = float(sums[index])
        return Episode(index, score, length, info)

    def _forget(self, envs: int | slice | Array) -> None:
        self._scores[envs], self._lengths[envs] = 0, 0
        for sums in self._sums.values():
            sums[envs] = np.nan
        for totals in self._totals.values():
            totals[envs] = 0

    def _begin_again(self, raw: StepResults, frames: Observation) -> None:
        """Shows the first observations of the envs that have already been reset."""
        last, again = (
            Last(self.ended, self.frames, self.observation),
            raw.terminated | raw.truncated,
        )
        self.observation = {key: values.copy() for key, values in last.observation.items()}
        for key, values in frames.items():
            require_finite(key, values)
            self.observation[key][again] = values[again] if key == MASK else values[again, None]
        self.frames, self.first, self.ended, self.last = frames, again, ~self._everyone, last

    def _show(self, raw: StepResults) -> None:
        observation, self.ready = {}, raw.ready
        for key, frames in raw.frames.items():
            require_finite(key, frames)
            observation[key] = frames if key == MASK else self._stacked(key, frames[:, None])
        self.frames, self.observation, self._lives = raw.frames, observation, raw.lives
        self.info, self.last = raw.info, None

    def _stacked(self, key: str, newest: Array) -> Array:
        if self.codec.stack == 1:
            return newest
        if key not in self.observation:
            return newest.repeat(self.codec.stack, axis=1)
        stack = np.concatenate([self.observation[key][:, 1:], newest], axis=1)
        stack[self.first] = newest[self.first]
        if self.ready is not None:
            stack[~self.ready] = self.observation[key][~self.ready]
        return stack


def _where(ready: Array | None, new: Array, old: Array) -> Array:
    return new if ready is None else np.where(ready, new, old)


def require_finite(key: str, frames: Array) -> None:
    if frames.dtype.kind == "f" and np.count_nonzero(np.isfinite(frames)) < frames.size:
        raise _not_finite(key if key == "observation" else f"observation `{key}`", frames)


def _not_finite(what: str, values: Array) -> RunError:
    worst = values.flat[np.argmax(np.nan_to_num(np.abs(values), nan=np.inf, posinf=np.inf))]
    return RunError(f"the env gave {worst} in its {what}. Make it return finite numbers only.")
