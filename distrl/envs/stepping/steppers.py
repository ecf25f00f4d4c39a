"""Stepping several envs: the contract, and what `serial.py` and `children.py` share.

An episode's last observation is always seen, and what an env returns is copied before anything can
overwrite it.
"""

import contextlib
import copy
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple, Protocol

import numpy as np

from distrl.arrays import MASK, Array, Observation
from distrl.envs.infos import number_at
from distrl.envs.spaces.codec import Codec
from distrl.envs.stepping.calls import Answer, Call
from distrl.envs.stepping.records import Rule
from distrl.envs.stepping.restarts import Restarter
from distrl.errors import DistrlError
from distrl.watchdog import Watchdog


class StepResults(NamedTuple):
    """What one call gave, with arrays of one entry per env."""

    frames: Observation
    reward: Array
    terminated: Array
    truncated: Array
    lives: Array
    info: Callable[[int], dict[str, Any]]
    numbers: Callable[[str], Array]
    """What each env's `info` holds under a key; NaN where it has no number."""
    remade: Array | None = None
    """The envs that raised, and so were made anew and reset; None if there are none."""
    reset_frames: Observation | None = None
    """If the envs that ended have been reset already: all frames as they are now."""
    ready: Array | None = None
    """The envs that have answered, or do not play; None if all have. Others show what they did."""


class Stepper(Protocol):
    restarter: Restarter

    def reset(self, seeds: Sequence[int | None]) -> StepResults:
        """Starts an episode in the first envs, one for each seed. Others may be left alone."""

    def step(self, actions: Array, ended: Array, playing: Array) -> StepResults:
        """Resets the `ended` envs and steps the rest. Those not `playing` may be left alone.

        `actions` are distrl's, which the codec turns into the env's own. An env that was not
        `ready` goes on with the call that it has.
        """

    def set_attributes(self, attributes: dict[str, Any]) -> None:
        """On every env, and on each that is made anew."""

    def close(self) -> None: ...


class SingleEnvs:
    """Separate envs, each with its own seeds. Each is made when it is first reset."""

    def __init__(self, count: int, codec: Codec, watchdog: Watchdog, restarter: Restarter) -> None:
        self.restarter, self.codec, self._watchdog = restarter, codec, watchdog
        self.latest: list[Answer] = [Answer([], None, None, None, {}, 0)] * count
        self.actions: list[Any] = [None] * count
        """The latest of each env, in its own terms."""
        self.cases: Sequence[dict[str, Any]] = ()
        """The options for the next `reset` of the first envs."""
        self.rule: Rule | None = None
        """If set, it acts in the first env, which alone plays."""
        self._remade: list[int] = []
        self._attributes: dict[str, Any] = {}

    def open(self, count: int) -> None:
        """Makes those of the first envs that are not yet made."""
        raise NotImplementedError

    def attempt(self, index: int, call: Call) -> Answer:
        """One call, apart from the others. An env that raises in it is not made anew."""
        raise NotImplementedError

    def reset(self, seeds: Sequence[int | None]) -> StepResults:
        cases, self.cases = copy.deepcopy(self.cases), ()
        self.open(len(seeds))
        self._reset([Call(None, seed, cases[i] if cases else None) for i, seed in enumerate(seeds)])
        self.latest[len(seeds) :] = self.latest[:1] * (len(self.latest) - len(seeds))
        return self._results()

    def step(self, actions: Array, ended: Array, playing: Array) -> StepResults:
        raise NotImplementedError

    def exchange(self, calls: dict[int, Call]) -> list[int]:
        """Begins these calls, and gives the envs that have answered theirs, or an earlier one."""
        raise NotImplementedError

    def settle(self) -> None:
        """Waits for the calls that are open, and forgets them."""
        self._remade = []

    def take_remade(self) -> list[int]:
        """The envs whose latest answers are those of a reset, after they were made anew."""
        remade, self._remade = self._remade, []
        return remade

    def frames(self, answers: Sequence[Answer]) -> Observation:
        columns = zip(
            self.codec.parts, zip(*(one.parts for one in answers), strict=True), strict=True
        )
        frames = {part.key: part.encode(np.array(values)) for part, values in columns}
        return frames | (
            {MASK: np.array([one.mask for one in answers])} if self.codec.mask_source else {}
        )

    def set_attributes(self, attributes: dict[str, Any]) -> None:
        raise NotImplementedError

    def close(self) -> None:
        raise NotImplementedError

    def skip(self, seed: int) -> None:
        """A case that raises is passed over too, and must not have the env made anew."""
        self.open(1)
        with contextlib.suppress(DistrlError):
            self.attempt(0, Call(None, seed))

    def _reset(self, calls: list[Call]) -> None:
        raise NotImplementedError

    def _for_envs(self, actions: Array) -> list[Any]:
        if self.rule is None:
            return list(self.codec.actions.for_envs(actions))
        with self._watchdog.timing():
            answer = self.latest[0]
            return [self.rule(answer.observation, answer.reward, answer.own_mask)]

    def _results(self, ready: Array | None = None) -> StepResults:
        frames, (infos, *numbers) = (
            self.frames(self.latest),
            list(zip(*self.latest, strict=True))[4:],
        )
        lives, reward, terminated, truncated = map(np.array, numbers)
        remade = np.isin(np.arange(len(lives)), self.take_remade()) if self._remade else None

        def under(key: str) -> Array:
            return np.array([number_at(info, key) for info in infos])

        outcome = reward, terminated, truncated, lives
        return StepResults(frames, *outcome, infos.__getitem__, under, remade, ready=ready)
