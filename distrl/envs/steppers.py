"""Two ways to step several envs: in a loop, or through the env's own vector form.

Both reset an env on the call after its episode ended, so its last observation is seen like any
other, and both copy what the env returns before anything can overwrite it.
"""

import contextlib
import functools
import os
import time
from collections.abc import Callable
from typing import Any, NamedTuple, Protocol

import numpy as np
from gymnasium.vector import VectorEnv

from distrl import seeds
from distrl.arrays import MASK, Array, Observation
from distrl.config import usercode
from distrl.envs.codec import Codec
from distrl.envs.restarts import Restarter
from distrl.envs.source import PORTING, Env
from distrl.envs.watchdog import Stopwatch
from distrl.errors import DistrlError, InputError, UserCodeError


class Raw(NamedTuple):
    """What one call gave, with arrays of one entry per env."""

    frames: Observation
    reward: Array
    terminated: Array
    truncated: Array
    lives: Array
    info: Callable[[int], dict[str, Any]]
    remade: Array | None = None
    """The envs that raised, and so were made anew and reset; None if there are none."""


class Stepper(Protocol):
    restarter: Restarter

    def reset(self, rng: np.random.Generator | None) -> Raw:
        """Starts an episode in every env, seeded from `rng` if that is given."""

    def step(self, actions: Array, ended: Array, playing: Array) -> Raw:
        """Resets the `ended` envs and steps the rest. Those not `playing` may be left alone.

        `actions` are distrl's, which the codec turns into the env's own.
        """

    def close(self) -> None: ...


class Loop:
    """Separate envs, one after another."""

    def __init__(
        self,
        envs: list[Env],
        codec: Codec,
        stopwatch: Stopwatch,
        restarter: Restarter,
        make: Callable[[int], Env],
    ) -> None:
        self.restarter, self._make = restarter, make
        self._remade: list[int] = []
        self._pid = os.getpid()
        self._envs, self._codec, self._stopwatch = envs, codec, stopwatch
        self._parts: list[list[Array]] = [[] for _ in envs]
        self._masks: list[Any] = [None for _ in envs]
        self._infos: list[dict[str, Any]] = [{} for _ in envs]

    def reset(self, rng: np.random.Generator | None) -> Raw:
        for index in range(len(self._envs)):
            self._call(index, None, seeds.draw_seed(rng) if rng else None)
        return self._raw([(0.0, False, False)] * len(self._envs))

    def step(self, actions: Array, ended: Array, playing: Array) -> Raw:
        given = self._codec.actions.for_envs(actions)
        return self._raw(
            [
                self._call(index, None if over else given[index]) if on else (0.0, False, False)
                for index, (over, on) in enumerate(
                    zip(ended.tolist(), playing.tolist(), strict=True)
                )
            ]
        )

    def close(self) -> None:
        with usercode.running("closing the env"), contextlib.ExitStack() as all_of_them:
            for env in self._envs:
                all_of_them.callback(self._stopwatch.timing()(env.close))

    def _call(self, index: int, action: Any, seed: int | None = None) -> tuple[float, bool, bool]:
        """Steps one env, or with no action resets it."""
        try:
            return self._attempt(index, action, seed)
        except UserCodeError as error:
            self._remade.append(index)
            return self.restarter.restart(index, error, functools.partial(self._remake, index))

    def _remake(self, index: int, seed: int) -> tuple[float, bool, bool]:
        with contextlib.suppress(Exception, SystemExit), self._stopwatch.timing():
            self._envs[index].close()
        self._envs[index] = self._make(index)
        return self._attempt(index, None, seed)

    def _attempt(self, index: int, action: Any, seed: int | None) -> tuple[float, bool, bool]:
        env = self._envs[index]
        self._stopwatch.since = time.monotonic()
        try:
            if action is None:
                observation, info = reset(env, seed)
                outcome = (0.0, False, False)
            else:
                observation, reward, terminated, truncated, info = env.step(action)
                outcome = (as_reward(reward), bool(terminated), bool(truncated))
            self._infos[index] = info if isinstance(info, dict) else {}
            self._parts[index] = [part.shaped(part.pick(observation)) for part in self._codec.parts]
            if self._codec.mask_source:
                self._masks[index] = self._mask(index, observation, outcome[1] or outcome[2])
        except (Exception, SystemExit) as error:
            usercode.end_if_forked(error, self._pid)
            raise explain(error, "reset" if action is None else "step") from None
        finally:
            self._stopwatch.since = None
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

    def _raw(self, outcomes: list[tuple[float, bool, bool]]) -> Raw:
        columns = zip(self._codec.parts, zip(*self._parts, strict=True), strict=True)
        frames = {part.key: part.encode(np.array(values)) for part, values in columns}
        if self._codec.mask_source:
            frames[MASK] = np.array(self._masks)
        reward, terminated, truncated = map(np.array, zip(*outcomes, strict=True))
        lives = np.array([_lives(info) for info in self._infos])
        remade = np.isin(np.arange(len(lives)), self._remade) if self._remade else None
        self._remade = []
        return Raw(frames, reward, terminated, truncated, lives, self._infos.__getitem__, remade)


class Native:
    """A vector env that resets on the next step."""

    def __init__(
        self,
        vector: VectorEnv[Any, Any, Any],
        codec: Codec,
        stopwatch: Stopwatch,
        restarter: Restarter,
        make: Callable[[], Any],
    ) -> None:
        self.restarter, self._make = restarter, make
        self._vector, self._codec, self._stopwatch = vector, codec, stopwatch
        self._no_lives = np.zeros(vector.num_envs, int)

    def reset(self, rng: np.random.Generator | None) -> Raw:
        # Its envs take the seeds s, s + 1, ..., which must all stay within 31 bits.
        try:
            return self._reset(seeds.draw_seed(rng) // 2 if rng else None)
        except UserCodeError as error:
            return self.restarter.restart(slice(None), error, self._remake)

    def step(self, actions: Array, ended: Array, playing: Array) -> Raw:
        try:
            return self._raw(*self._call("step", self._codec.actions.decode(actions)))
        except UserCodeError as error:
            return self.restarter.restart(slice(None), error, self._remake)

    def close(self) -> None:
        self._call("close")

    def _reset(self, seed: int | None) -> Raw:
        observation, info = self._call("reset", seed=seed)
        zeros = np.zeros(self._vector.num_envs)
        return self._raw(observation, zeros, zeros, zeros, info)

    def _remake(self, seed: int) -> Raw:
        with contextlib.suppress(DistrlError):
            self.close()
        with usercode.running("making the env"):
            self._vector = self._make()
        return self._reset(seed)._replace(remade=np.ones(self._vector.num_envs, bool))

    def _call(self, method: str, *arguments: Any, **keywords: Any) -> Any:
        self._stopwatch.since = time.monotonic()
        try:
            return getattr(self._vector, method)(*arguments, **keywords)
        except (Exception, SystemExit) as error:
            raise explain(error, method) from None
        finally:
            self._stopwatch.since = None

    def _raw(
        self, observation: Any, reward: Any, terminated: Any, truncated: Any, info: Any
    ) -> Raw:
        count = self._vector.num_envs
        return Raw(
            {
                part.key: part.encode(part.pick(observation).reshape(count, *part.env_shape))
                for part in self._codec.parts
            },
            np.array(reward, float),
            np.array(terminated, bool),
            np.array(truncated, bool),
            np.array(info.get("lives", self._no_lives)),
            functools.partial(_info_of, info),
        )


def mask_of(env: Env, source: str | None, observation: Any, info: dict[str, Any]) -> Any:
    if source == "method":
        return env.get_wrapper_attr("action_masks")()
    return (observation if source == "observation" else info).get(MASK)


def _info_of(info: dict[str, Any], index: int) -> dict[str, Any]:
    """One env's share of a vector env's `info`."""
    return {
        key: _info_of(values, index) if isinstance(values, dict) else values[index]
        for key, values in info.items()
        if f"_{key}" in info and info[f"_{key}"][index]
    }


def reset(env: Env, seed: int | None) -> tuple[Any, dict[str, Any]]:
    result: Any = env.reset(seed=seed)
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
