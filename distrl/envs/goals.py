"""Goal envs: what an episode's steps would have paid, had it aimed at a goal that it achieved."""

import copy
import math
from collections.abc import Callable
from typing import Any, NamedTuple

import gymnasium as gym
import numpy as np
from gymnasium import spaces
from gymnasium.utils.env_checker import data_equivalence

from distrl.envs.codec import Codec, Part
from distrl.envs.records import COPIES, Copies
from distrl.envs.source import Env, EnvSource
from distrl.envs.steppers import as_reward
from distrl.errors import InputError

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
    """What `compute_reward` leaves out, such as the cost of a crash."""
    has_failed: bool
    """Whether it terminated the episode for another reason than the goal."""


class Relabeler(gym.Wrapper[Any, Any, Any, Any]):
    """Puts `Copies` into the `info` of each episode's last step. It must be the outermost wrapper.

    Without `compute_terminated`, a copy terminates where it reaches its goal, until the env has
    once gone on after reaching its own.
    """

    def __init__(self, env: Env, hindsight: Hindsight) -> None:
        super().__init__(env)
        _require_goals(env)
        self._hindsight, self._compute_reward = hindsight, env.get_wrapper_attr("compute_reward")
        self._compute_terminated: Callable[..., Any] | None = None
        if env.has_wrapper_attr("compute_terminated"):
            self._compute_terminated = env.get_wrapper_attr("compute_terminated")
        self._steps: list[_Step] = []
        self._rng = np.random.default_rng(0)
        self._ends_at_goal, self._lowest_reward = True, math.inf
        self.has_other_reward = False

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
            info = {**info, COPIES: self._copies()}
        return observation, reward, terminated, truncated, info

    def _record(self, seen: Any, reward: float, terminated: bool, info: dict[str, Any]) -> None:
        achieved, desired = copy.deepcopy(seen[ACHIEVED]), copy.deepcopy(seen[DESIRED])
        goal, own = desired, self._reward(achieved, desired, info)
        if not _is_close(own, reward):  # The env may have moved on to its next goal.
            earlier = self._reward(achieved, self._desired, info)
            goal, own = (self._desired, earlier) if _is_close(earlier, reward) else (goal, own)
        self._desired = desired
        is_there = bool(np.all(info.get("is_success", False)))
        is_there = is_there or self._reaches(achieved, goal, own, info)
        self._ends_at_goal &= terminated or not is_there
        # At its goal an env may pay a bonus, which no other goal has earned.
        other = 0.0 if is_there or _is_close(own, reward) else reward - own
        self.has_other_reward |= other != 0
        if terminated and self._compute_terminated is not None:
            is_there = is_there or bool(self._compute_terminated(achieved, goal, info))
        self._steps.append(_Step(achieved, info, other, terminated and not is_there))

    def _copies(self) -> Copies:
        (count, n_step), total = self._hindsight, len(self._steps)
        first = np.arange(total).repeat(count)
        goal = self._rng.integers(first, total)
        rewards = np.zeros((len(first), min(n_step, total)))
        lengths, terminated = np.zeros(len(first), int), np.zeros(len(first), bool)
        known: dict[tuple[int, int], tuple[float, bool]] = {}
        for index, (start, aim) in enumerate(zip(first.tolist(), goal.tolist(), strict=True)):
            for step in range(start, min(start + n_step, total)):
                if (step, aim) not in known:
                    known[step, aim] = self._outcome(self._steps[step], self._steps[aim].achieved)
                rewards[index, step - start], terminated[index] = known[step, aim]
                lengths[index] += 1
                if terminated[index]:
                    break
        if not np.isfinite(rewards).all():
            raise InputError("compute_reward gave NaN or infinity. Make it finite for every goal.")
        return Copies(first, goal + 1, lengths, rewards, terminated)

    def _outcome(self, step: _Step, goal: Any) -> tuple[float, bool]:
        reward = self._reward(step.achieved, goal, step.info)
        if self._compute_terminated is not None:
            ends = bool(self._compute_terminated(step.achieved, goal, step.info))
        else:
            ends = self._ends_at_goal and self._reaches(step.achieved, goal, reward, step.info)
        return reward + step.other_reward, ends or step.has_failed

    def _reward(self, achieved: Any, goal: Any, info: dict[str, Any]) -> float:
        reward = as_reward(self._compute_reward(achieved, goal, info))
        self._lowest_reward = min(self._lowest_reward, reward)
        return reward

    def _reaches(self, achieved: Any, goal: Any, reward: float, info: dict[str, Any]) -> bool:
        """Whether it is paid as the goal itself is; or, if all are paid alike, it is the goal."""
        if reward < (best := self._reward(goal, goal, info)):
            return False
        return self._lowest_reward < best or data_equivalence(achieved, goal)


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
