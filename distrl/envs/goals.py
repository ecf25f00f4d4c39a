"""Goal envs: what an episode's steps would have paid, had it aimed at a goal that it achieved."""

import contextlib
import copy
import itertools
import math
from collections.abc import Callable
from typing import Any, NamedTuple

import gymnasium as gym
import numpy as np
from gymnasium import spaces
from gymnasium.utils.env_checker import data_equivalence

from distrl.arrays import Array
from distrl.envs.source import Env, EnvSource
from distrl.envs.spaces.codec import Codec
from distrl.envs.spaces.parts import Part
from distrl.envs.stepping.calls import as_reward
from distrl.envs.stepping.records import RELABELED, RelabeledSteps
from distrl.errors import InputError

ROUNDING = 1e-6
ACHIEVED, DESIRED = "achieved_goal", "desired_goal"


class Hindsight(NamedTuple):
    copies: int
    """Of each step."""
    n_step: int


def why_no_goals(env: Env) -> str | None:
    """What the env lacks of Gymnasium's goal interface, as a clause."""
    space = env.observation_space
    if not (isinstance(space, spaces.Dict) and {ACHIEVED, DESIRED} <= space.spaces.keys()):
        return f"its observation is not a Dict with {ACHIEVED} and {DESIRED}"
    return None if env.has_wrapper_attr("compute_reward") else "it has no compute_reward"


def goal_parts(codec: Codec) -> list[tuple[Part, Part]]:
    """Each part of the achieved goal, with the same part of the desired one."""
    achieved, desired = (
        {part.path[1:]: part for part in codec.parts if part.path[:1] == (key,)}
        for key in (ACHIEVED, DESIRED)
    )
    shapes = [{path: one.env_shape for path, one in side.items()} for side in (achieved, desired)]
    if shapes[0] != shapes[1]:
        raise InputError(
            f"replay.hindsight puts an {ACHIEVED} in the place of the {DESIRED}, and their "
            "spaces differ in shape. Give them the same space."
        )
    return [(achieved[path], desired[path]) for path in desired]


def require_fitting_parts(codec: Codec, source: EnvSource) -> None:
    has_image = any(part.kind == "image" for part, _ in goal_parts(codec))
    if has_image and (source.settings.grayscale is True or type(source.settings.resize) is tuple):
        raise InputError(
            "env.resize and env.grayscale change the goals' images, so compute_reward could not "
            "judge them. Prepare the images in the env, or set replay.hindsight=0."
        )


class _Step(NamedTuple):
    achieved: Any
    info: dict[str, Any]
    other_reward: float
    """What `compute_reward` leaves out of a step that fails, such as the cost of a crash."""
    has_failed: bool
    """Whether it terminated the episode for another reason than the goal."""


class _GoalFunction:
    """Calls `compute_reward` or `compute_terminated` with batches, if it takes them."""

    def __init__(self, function: Callable[..., Any]) -> None:
        self._function = function
        self._call: Callable[..., Any] | None = None

    def __call__(self, achieved: list[Any], desired: list[Any], infos: list[Any]) -> Array:
        self._call = self._call or self._way(achieved[0], desired[0], infos[0])
        return np.asarray(self._call(achieved, desired, infos), float).reshape(len(infos))

    def _way(self, achieved: Any, desired: Any, info: Any) -> Callable[..., Any]:
        """The batch has a size that no axis of a goal has, so a mistaken axis shows."""
        sizes = {size for one in _leaves(achieved) for size in np.shape(one)}
        count = next(size for size in itertools.count(3) if size not in sizes)
        for way in (self._with_infos, self._with_info_arrays):
            with contextlib.suppress(Exception):
                found = np.asarray(
                    way([achieved] * count, [desired] * count, [info] * count), float
                )
                if found.shape in ((count,), (count, 1)) and np.allclose(found, found[0]):
                    return way
        return self._singly

    def _with_infos(self, achieved: list[Any], desired: list[Any], infos: list[Any]) -> Any:
        return self._function(_stacked(achieved), _stacked(desired), np.array(infos, object))

    def _with_info_arrays(self, achieved: list[Any], desired: list[Any], infos: list[Any]) -> Any:
        keys = dict.fromkeys(key for info in infos for key in info)
        if any(info.keys() != keys.keys() for info in infos):
            return [
                self._with_info_arrays([a], [d], [i])
                for a, d, i in zip(achieved, desired, infos, strict=True)
            ]
        return self._function(_stacked(achieved), _stacked(desired), _stacked(infos))

    def _singly(self, *columns: list[Any]) -> Any:
        return [as_reward(self._function(*row)) for row in zip(*columns, strict=True)]


class Relabeler(gym.Wrapper[Any, Any, Any, Any]):
    """Puts `RelabeledSteps` into an episode's last `info`. It must be the outermost wrapper.

    Without `compute_terminated`, a copy terminates where it reaches its goal, until the env has
    once gone on after reaching its own.
    """

    def __init__(self, env: Env, hindsight: Hindsight) -> None:
        super().__init__(env)
        _require_goals(env)
        self._hindsight = hindsight
        self._compute_reward = _GoalFunction(env.get_wrapper_attr("compute_reward"))
        self._compute_terminated = None
        if env.has_wrapper_attr("compute_terminated"):
            self._compute_terminated = _GoalFunction(env.get_wrapper_attr("compute_terminated"))
        self._steps: list[_Step] = []
        self._rng = np.random.default_rng(0)
        self._ends_at_goal, self._lowest_reward = True, math.inf

    def reset(self, *, seed: int | None = None, options: Any = None) -> Any:
        if seed is not None:
            self._rng = np.random.default_rng([seed, 1])
        result = self.env.reset(seed=seed, options=options)
        self._steps, self._desired = [], copy.deepcopy(result[0][DESIRED])
        return result

    def step(self, action: Any) -> Any:
        observation, reward, terminated, truncated, info = self.env.step(action)
        self._record(observation, as_reward(reward), bool(terminated), dict(info))
        if terminated or truncated:
            info = {**info, RELABELED: self._copies()}
        return observation, reward, terminated, truncated, info

    def _record(self, seen: Any, reward: float, terminated: bool, info: dict[str, Any]) -> None:
        """Raises `InputError` unless the step's own goal gives what the env gave."""
        achieved, desired = copy.deepcopy(seen[ACHIEVED]), copy.deepcopy(seen[DESIRED])
        # The env may have moved on to its next goal.
        goals, self._desired = [desired, self._desired], desired
        rewards, reached = self._judged([achieved] * 2, goals, [info] * 2)
        own = int(not _is_close(rewards[0], reward) and _is_close(rewards[1], reward))
        is_there = bool(np.all(info.get("is_success", False))) or bool(reached[own])
        self._ends_at_goal &= terminated or not is_there
        if self._compute_terminated is not None:
            ends = self._compute_terminated([achieved], [goals[own]], [info])[0]
            if ends and not terminated:
                raise _disagreement("compute_terminated", True, False)
            is_there |= bool(ends)
        has_failed = terminated and not is_there
        is_cost = has_failed and reward < rewards[own]
        if not (
            is_cost
            or _is_close(rewards[own], reward)
            or self._is_rounded(achieved, goals[own], info, reward)
        ):
            raise _disagreement("compute_reward", f"{rewards[own]:.6g}", f"{reward:.6g}")
        self._steps.append(_Step(achieved, info, has_failed * (reward - rewards[own]), has_failed))

    def _is_rounded(self, achieved: Any, goal: Any, info: Any, reward: float) -> bool:
        """Whether rounding the goals, as to float32, could account for the env's reward."""
        nudged = [_nudged(achieved, goal, way * ROUNDING) for way in (-1, 0, 1)]
        rewards = self._compute_reward(nudged, [goal] * 3, [info] * 3)
        return bool(rewards.min() <= reward <= rewards.max())

    def _copies(self) -> RelabeledSteps:
        (count, n_step), total = self._hindsight, len(self._steps)
        first = np.arange(total).repeat(count)
        goal = self._rng.integers(first, total)
        window = first[:, None] + np.arange(min(n_step, total))
        pairs, places = np.unique(
            window.clip(max=total - 1) * total + goal[:, None], return_inverse=True
        )
        steps, aims = ([self._steps[one] for one in some.tolist()] for some in divmod(pairs, total))
        given = (
            [one.achieved for one in steps],
            [one.achieved for one in aims],
            [one.info for one in steps],
        )
        paid, ends = self._judged(*given)
        ends = (
            self._compute_terminated(*given) > 0
            if self._compute_terminated
            else ends & self._ends_at_goal
        )
        places, exists = places.reshape(window.shape), window < total
        ends = (ends | [one.has_failed for one in steps])[places] & exists
        counts = exists & (ends.cumsum(1) - ends == 0)
        rewards = np.where(counts, (paid + [one.other_reward for one in steps])[places], 0)
        return RelabeledSteps(first, goal + 1, counts.sum(1), rewards, ends.any(1))

    def _judged(
        self, achieved: list[Any], goals: list[Any], infos: list[Any]
    ) -> tuple[Array, Array]:
        """The rewards, and whether each reaches its goal.

        One does if it is paid as the goal itself is; or, if all are paid alike, if it is the goal.
        """
        both = self._compute_reward(achieved + goals, goals * 2, infos * 2)
        if not np.isfinite(both).all():
            raise InputError("compute_reward gave NaN or infinity. Make it finite for every goal.")
        (rewards, best), self._lowest_reward = (
            np.split(both, 2),
            min(self._lowest_reward, both.min()),
        )
        reached = rewards >= best
        for index in np.flatnonzero(reached & (best <= self._lowest_reward)):
            reached[index] = data_equivalence(achieved[index], goals[index])
        return rewards, reached


def _disagreement(function: str, computed: object, given: object) -> InputError:
    return InputError(
        f"for a step's own goal, {function} gives {computed} and the env gave {given}, so "
        "hindsight would learn wrong values. If a wrapper changes the goals, give it its own "
        f"{function}. Pass anything else that it depends on through `info`."
    )


def _stacked(items: list[Any]) -> Any:
    if isinstance(items[0], dict):
        return {key: _stacked([one[key] for one in items]) for key in items[0]}
    if isinstance(items[0], tuple):
        return tuple(_stacked(list(some)) for some in zip(*items, strict=True))
    return np.array(items)


def _nudged(achieved: Any, goal: Any, share: float) -> Any:
    """Towards the goal, by this share of their size."""
    if isinstance(achieved, dict):
        return {key: _nudged(one, goal[key], share) for key, one in achieved.items()}
    if isinstance(achieved, tuple):
        return tuple(_nudged(*pair, share) for pair in zip(achieved, goal, strict=True))
    if np.asarray(achieved).dtype.kind != "f":
        return achieved
    gap, size = np.subtract(goal, achieved), np.maximum(np.abs(achieved), np.abs(goal))
    return achieved + np.where(gap < 0, -share, share) * size


def _leaves(goal: Any) -> list[Any]:
    inner = goal.values() if isinstance(goal, dict) else goal if isinstance(goal, tuple) else None
    return [goal] if inner is None else [leaf for one in inner for leaf in _leaves(one)]


def _require_goals(env: Env) -> None:
    if why := why_no_goals(env):
        raise InputError(f"replay.hindsight needs a goal env, and {why}. Set it to 0, or add that.")
    while isinstance(env, gym.Wrapper) and not hasattr(env, "compute_reward"):
        if isinstance(env, gym.RewardWrapper):
            raise InputError(
                f"replay.hindsight takes rewards from compute_reward, which {type(env).__name__} "
                "does not change. Remove that wrapper, or give it a compute_reward of its own."
            )
        env = env.env


def _is_close(one: float, other: float) -> bool:
    return math.isclose(one, other, rel_tol=1e-5, abs_tol=1e-7)
