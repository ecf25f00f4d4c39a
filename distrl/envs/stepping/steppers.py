"""Stepping several envs: the contract, and a loop over separate ones. See also `vectorized.py`.

An episode's last observation is always seen, and what an env returns is copied before anything can
overwrite it.
"""

import contextlib
import copy
import functools
import os
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple, Protocol

import numpy as np

from distrl.arrays import MASK, Array, Observation
from distrl.config import usercode
from distrl.envs.source import PORTING, Env
from distrl.envs.spaces.codec import Codec
from distrl.envs.stepping.infos import number_at
from distrl.envs.stepping.records import Rule
from distrl.envs.stepping.restarts import Restarter
from distrl.errors import DistrlError, InputError, UserCodeError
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


class Stepper(Protocol):
    restarter: Restarter

    def reset(self, seeds: Sequence[int | None]) -> StepResults:
        """Starts an episode in the first envs, one for each seed. Others may be left alone."""

    def step(self, actions: Array, ended: Array, playing: Array) -> StepResults:
        """Resets the `ended` envs and steps the rest. Those not `playing` may be left alone.

        `actions` are distrl's, which the codec turns into the env's own.
        """

    def set_attributes(self, attributes: dict[str, Any]) -> None:
        """On every env, and on each that is made anew."""

    def close(self) -> None: ...


class SerialEnvs:
    """Separate envs, one after another."""

    def __init__(
        self,
        envs: list[Env],
        codec: Codec,
        watchdog: Watchdog,
        restarter: Restarter,
        make: Callable[[int], Env],
    ) -> None:
        self.restarter, self._make = restarter, make
        self._remade: list[int] = []
        self._pid, self._attributes = os.getpid(), dict[str, Any]()
        self._envs, self._codec, self._watchdog = envs, codec, watchdog
        self._parts: list[list[Array]] = [[] for _ in envs]
        self._masks: list[Any] = [None for _ in envs]
        self._infos: list[dict[str, Any]] = [{} for _ in envs]
        self.observations: list[Any] = [None for _ in envs]
        self.actions: Sequence[Any] = ()
        """The latest of each env, in its own terms."""
        self.cases: Sequence[dict[str, Any]] = ()
        """The options for the next `reset` of the first envs."""
        self.rule: Rule | None = None
        """If set, it acts in the first env, which alone plays."""
        self._reward = 0.0

    def reset(self, seeds: Sequence[int | None]) -> StepResults:
        cases, self.cases = self.cases, ()
        for index, seed in enumerate(seeds):
            self._call(index, None, seed, copy.deepcopy(cases[index]) if cases else None)
        for index in range(len(seeds), len(self._envs)):
            self._parts[index], self._masks[index] = self._parts[0], self._masks[0]
        return self._raw([(0.0, False, False)] * len(self._envs))

    def step(self, actions: Array, ended: Array, playing: Array) -> StepResults:
        self.actions = given = self._by_rule() or self._codec.actions.for_envs(actions)
        return self._raw(
            [
                self._call(index, None if over else given[index]) if on else (0.0, False, False)
                for index, (over, on) in enumerate(
                    zip(ended.tolist(), playing.tolist(), strict=True)
                )
            ]
        )

    def set_attributes(self, attributes: dict[str, Any]) -> None:
        self._attributes |= attributes
        for env in self._envs:
            self._equip(env, attributes)

    def close(self) -> None:
        with usercode.running("closing the env"), contextlib.ExitStack() as all_of_them:
            for env in self._envs:
                all_of_them.callback(self._watchdog.timing()(env.close))

    def skip(self, seed: int) -> None:
        """A case that raises is passed over too, and must not have the env made anew."""
        with contextlib.suppress(Exception, SystemExit), self._watchdog.timing():
            self._envs[0].reset(seed=seed)

    def _by_rule(self) -> list[Any]:
        if self.rule is None:
            return []
        seen, source = self.observations[0], self._codec.mask_source
        with self._watchdog.timing():
            mask = source and mask_of(self._envs[0], source, seen, self._infos[0])
            return [self.rule(seen, self._reward, mask)]

    def _call(
        self, index: int, action: Any, seed: int | None = None, options: Any = None
    ) -> tuple[float, bool, bool]:
        """Steps one env, or with no action resets it."""
        try:
            return self._attempt(index, action, seed, options)
        except UserCodeError as error:
            self._remade.append(index)
            return self.restarter.restart(index, error, functools.partial(self._remake, index))

    def _remake(self, index: int, seed: int) -> tuple[float, bool, bool]:
        with contextlib.suppress(Exception, SystemExit), self._watchdog.timing():
            self._envs[index].close()
        self._envs[index] = self._make(index)
        self._equip(self._envs[index], self._attributes)
        return self._attempt(index, None, seed)

    def _equip(self, env: Env, attributes: dict[str, Any]) -> None:
        with usercode.running("setting an attribute of the env"):
            for name, value in attributes.items():
                if not env.set_wrapper_attr(name, copy.deepcopy(value), force=False):
                    raise lacks_attribute(name)

    def _attempt(
        self, index: int, action: Any, seed: int | None, options: Any = None
    ) -> tuple[float, bool, bool]:
        env = self._envs[index]
        self._watchdog.enter_env()
        try:
            if action is None:
                observation, info = reset(env, seed, options)
                outcome = (0.0, False, False)
            else:
                observation, reward, terminated, truncated, info = env.step(action)
                outcome = (as_reward(reward), bool(terminated), bool(truncated))
            self.observations[index] = observation
            self._infos[index] = info if isinstance(info, dict) else {}
            self._parts[index] = [part.shaped(part.pick(observation)) for part in self._codec.parts]
            if self._codec.mask_source:
                self._masks[index] = self._mask(index, observation, outcome[1] or outcome[2])
        except (Exception, SystemExit) as error:
            usercode.end_if_forked(error, self._pid)
            raise explain(error, "reset" if action is None else "step") from None
        finally:
            self._watchdog.leave_env()
        return outcome

    def _mask(self, index: int, observation: Any, over: bool) -> Array:
        source = self._codec.mask_source
        mask = mask_of(self._envs[index], source, observation, self._infos[index])
        if mask is None and over:
            mask = np.ones(self._codec.actions.mask_size)
        elif mask is None:
            raise InputError(
                f"{source}['{MASK}'] came from reset but not from step. Give it in both."
            )
        return self._codec.encode_mask(mask, episode_over=over)

    def _raw(self, outcomes: list[tuple[float, bool, bool]]) -> StepResults:
        columns = zip(self._codec.parts, zip(*self._parts, strict=True), strict=True)
        frames = {part.key: part.encode(np.array(values)) for part, values in columns}
        if self._codec.mask_source:
            frames[MASK] = np.array(self._masks)
        reward, terminated, truncated = map(np.array, zip(*outcomes, strict=True))
        self._reward = outcomes[0][0]
        lives = np.array([_lives(info) for info in self._infos])
        remade = np.isin(np.arange(len(lives)), self._remade) if self._remade else None
        self._remade = []
        infos = self._infos.__getitem__, self._numbers
        return StepResults(frames, reward, terminated, truncated, lives, *infos, remade)

    def _numbers(self, key: str) -> Array:
        return np.array([number_at(info, key) for info in self._infos])


def mask_of(env: Env, source: str | None, observation: Any, info: dict[str, Any]) -> Any:
    if source == "method":
        return env.get_wrapper_attr("action_masks")()
    return (observation if source == "observation" else info).get(MASK)


def lacks_attribute(name: str) -> InputError:
    return InputError(
        f"set_env_attr names {name!r}, and the env has no such attribute. Correct the name, or "
        "give the attribute a first value in the env's __init__."
    )


def reset(env: Env, seed: int | None, options: Any = None) -> tuple[Any, dict[str, Any]]:
    result: Any = env.reset(seed=seed, **{} if options is None else {"options": options})
    if not (isinstance(result, tuple) and len(result) == 2 and isinstance(result[1], dict)):
        raise InputError(f"the env's reset did not return (observation, info). {PORTING}")
    return result


def explain(error: Exception | SystemExit, method: str) -> DistrlError:
    """The user's traceback; or, if the call itself failed, what the env has to look like."""
    explained = usercode.user_error(error, f"the env's {method}")
    if isinstance(explained, InputError) and explained is not error:
        return InputError(f"{explained}. Is it written for the old gym? {PORTING}")
    return explained


def as_reward(value: Any) -> float:
    if type(value) is float:
        return value
    array = np.asarray(value)
    if array.size != 1 or array.dtype.kind not in "biuf":
        raise InputError(f"the env's reward is {value!r:.60}. Return one number.")
    return float(array.item())


def _lives(info: dict[str, Any]) -> int:
    lives = info.get("lives", 0)
    return int(lives) if isinstance(lives, int | np.integer) else 0
