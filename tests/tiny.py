"""Tiny envs whose values and best policies are known."""

import os
import signal
import subprocess
import time
from pathlib import Path

import gymnasium as gym
import numpy as np
from gymnasium import spaces


class Counter(gym.Env):
    """Shows [env, episode, step], pays 1 a step, and ends after `lengths` steps in turn."""

    action_space = spaces.Discrete(2)
    observation_space = spaces.Box(0, np.inf, (3,))

    def __init__(self, lengths=((3,), (5,)), ending="terminated", env_index=0):
        self.lengths, self.ending = lengths[env_index % len(lengths)], ending
        self.state = np.array([env_index, -1, 0], np.float32)

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        self.state[1:] = self.state[1] + 1, 0
        return self.observe(), {}

    def step(self, action):
        self.state[2] += 1
        over = self.state[2] == self.lengths[int(self.state[1]) % len(self.lengths)]
        terminated, truncated = self.ending != "truncated", self.ending != "terminated"
        return self.observe(), self.reward(action), over and terminated, over and truncated, {}

    def observe(self):
        return self.state  # The same array every time, overwritten.

    def reward(self, action):
        return 1.0


class Constant(Counter):
    def __init__(self, ending="truncated", length=5):
        super().__init__(((length,),), ending)

    def observe(self):
        return np.ones(3, np.float32)


class Match(gym.Env):
    """One step. It pays 1 for the action that the observation stands for.

    `show(k)` is the observation for case k, and `answers[k]` the action to take in it.
    """

    def __init__(self, observation_space, show, action_space=None, answers=(0, 1, 2)):
        self.observation_space, self.show = observation_space, show
        self.action_space, self.answers = action_space or spaces.Discrete(len(answers)), answers

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        self.case = int(self.np_random.integers(len(self.answers)))
        return self.show(self.case), {}

    def step(self, action):
        assert self.action_space.contains(action), action
        right = np.array_equal(action, self.answers[self.case])
        return self.show(self.case), float(right), True, False, {"is_success": right}


def three_doors():
    return Match(spaces.Discrete(3), lambda case: case)


class Catch(gym.Env):
    """A ball falls down one of three lanes, in two steps. Catching it pays 1, and missing it −1.

    The paddle can reach any lane in that time, so the best score is 1. Random play gives −1/3.
    """

    action_space = spaces.Discrete(3)
    observation_space = spaces.Box(0, 255, (36, 36, 3), np.uint8)

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        self.ball, self.paddle = self.np_random.integers(3, size=2)
        self.height = 0
        return self.observe(), {}

    def step(self, action):
        self.paddle, self.height = np.clip(self.paddle + action - 1, 0, 2), self.height + 1
        over = self.height == 2
        return self.observe(), over * (1.0 if self.ball == self.paddle else -1.0), over, False, {}

    def observe(self):
        cells = np.zeros((3, 3, 3), np.uint8)
        cells[2, self.paddle], cells[self.height, self.ball] = (80, 255, 80), (255, 200, 0)
        return cells.repeat(12, axis=0).repeat(12, axis=1)


class Noise(gym.Env):
    """Random observations, and episodes of random length."""

    action_space = spaces.Discrete(2)

    def __init__(self, shape=(3,), dtype="float32", longest=9):
        self.observation_space = spaces.Box(0, 255, tuple(shape), dtype)
        self.longest = longest

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        self.left = self.np_random.integers(1, self.longest + 1)
        return self.observe(), {}

    def step(self, action):
        self.left -= 1
        return self.observe(), float(self.np_random.random()), self.left == 0, False, {}

    def observe(self):
        space = self.observation_space
        return self.np_random.uniform(0, 255, space.shape).astype(space.dtype)


class Masked(gym.Env):
    """Two steps. Action a pays a; the mask allows up to action 1 or 2, and others raise.

    The observation tells the step but not the mask, so the forbidden action 3 looks best.
    """

    action_space = spaces.Discrete(4)

    def __init__(self, source):
        self.source, self.observation_space = source, spaces.Discrete(3)
        if source == "observation":
            self.observation_space = spaces.Dict(
                step=self.observation_space, action_mask=spaces.MultiBinary(4)
            )
        if source == "method":
            self.action_masks = lambda: self.mask

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        self.steps = 0
        return self.observe()

    def step(self, action):
        assert self.mask[action], f"action {action} is forbidden"
        self.steps += 1
        observation, info = self.observe()
        return observation, float(action), self.steps == 2, False, info

    def observe(self):
        self.mask = np.array([[1, 1, 1, 0], [1, 1, 0, 0], [0, 0, 0, 0]], np.int8)[self.steps]
        if self.source == "observation":
            return {"step": self.steps, "action_mask": self.mask}, {}
        return self.steps, {"action_mask": self.mask} if self.source == "info" else {}


class Faulty(Counter):
    """Goes wrong at its `at`th step. It notes what happens to it in `diary`, a folder."""

    def __init__(self, fault=None, at=50, diary=None, seconds=0.0, child=False):
        super().__init__(((7,),))
        self.fault, self.at, self.seconds, self.steps = fault, at, seconds, 0
        self.diary = diary and Path(diary) / f"{os.getpid()}-{id(self)}-{time.monotonic_ns()}"
        self.child = child and subprocess.Popen(["sleep", "600"])
        self.note(f"home {Path.home()}", f"child {self.child and self.child.pid}")

    def note(self, *lines):
        if self.diary:
            with self.diary.open("a") as file:
                file.writelines(f"{line}\n" for line in lines)

    def step(self, action):
        time.sleep(self.seconds)
        self.steps += 1
        observation, reward, *rest = super().step(action)
        if self.steps == self.at:
            if self.fault == "raise":
                raise KeyError("the simulator broke")
            if self.fault == "hang":
                time.sleep(600)
            if self.fault == "crash":
                os.abort()
            if self.fault == "reward":
                reward = float("nan")
            if self.fault == "observation":
                observation = observation + np.inf
        return observation, reward, *rest

    def close(self):
        if self.child:
            self.child.send_signal(signal.SIGINT)
            self.child.wait(5)
        self.note("closed")


class Bowl(Match):
    """One step, which pays 2 + case − ½ (a − best)ᵀ P (a − best), for a from −1 to 1."""

    P = np.array([[2.0, 1.2], [1.2, 1.5]])
    BEST = np.array([[0.4, -0.3], [-0.5, 0.2], [0.0, 0.5]])

    def __init__(
        self, observation_space=None, show=int, low=(-1, -1), high=(1, 1), best=None, scale=1
    ):
        actions = spaces.Box(np.float32(low), np.float32(high))
        best = self.BEST if best is None else np.array([best] * 3)
        super().__init__(observation_space or spaces.Discrete(3), show, actions, best)
        self.scale = scale

    def step(self, action):
        space = self.action_space
        assert space.contains(action), action
        offset = 2 * (action - self.answers[self.case]) / (space.high - space.low)
        reward = 2 + self.case - offset @ self.P @ offset / 2
        return self.show(self.case), self.scale * reward, True, False, {}
