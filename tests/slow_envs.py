"""Envs for child processes. This imports neither torch nor pytest, so they start quickly."""

import os
import subprocess
import sys
import time
from pathlib import Path

import gymnasium as gym
import numpy as np
from gymnasium import spaces


class Waiting(gym.Env):
    """The observation is (env, episode's seed, step), and the reward is the action plus `bonus`.

    A file in `folder` named `DEED-ENV` makes that env's next step do the deed, once.
    """

    observation_space, action_space = spaces.Box(-1e9, 1e9, (3,)), spaces.Discrete(2)
    bonus = 0

    def __init__(self, seconds=(0.002,), length=4, folder=None, seats=99, env_index=0):
        self.seconds, self.length = seconds[env_index % len(seconds)], length
        self.index, self.folder, self.held = env_index, folder and Path(folder), []
        if self.folder:
            self.seat = self.folder / f"seat-{os.getpid()}-{id(self)}"
            self.seat.touch()
            if len(list(self.folder.glob("seat-*"))) > seats:
                self.seat.unlink()
                raise RuntimeError("no seat is free")
            with (self.folder / "opened").open("a") as diary:
                print(os.getpid(), "torch" in sys.modules, file=diary)

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        self.time, self.case = 0, self.np_random.integers(1000)
        return self.observe(), {}

    def step(self, action):
        time.sleep(self.seconds)
        for order in self.folder.glob(f"*-{self.index}") if self.folder else ():
            order.unlink()
            getattr(self, order.name.split("-")[0])()
        self.time += 1
        info = {"cost": {"fuel": self.time}, "no pickle": sys.stdout}
        return self.observe(), float(action) + self.bonus, self.time == self.length, False, info

    def observe(self):
        return np.float32([self.index, self.case, self.time])

    def close(self):
        if self.folder:
            self.seat.unlink()

    def raises(self):
        raise ValueError("the solver diverged")

    def crashes(self):
        os.abort()

    def hangs(self):
        helper = subprocess.Popen(["sleep", "600"])
        (self.folder / "helper").write_text(str(helper.pid))
        sum(range(10**15))  # It holds the interpreter's lock.

    def leaks(self):
        self.held.append(np.ones(2**22))


class Seeded(Waiting):
    """An episode's length and score follow its seed, and the high scores are slow."""

    def observe(self):
        return np.float32([0, self.case % 2, self.time])

    def step(self, action):
        time.sleep(0.02 * (self.case % 2))
        self.bonus, self.length = self.case + np.random.rand(), 1 + self.case % 5
        return super().step(action)


class SlowToStart(gym.Env):
    observation_space = action_space = gym.spaces.Discrete(2)

    def __init__(self):
        time.sleep(0.6)
        with Path("opened").open("a") as diary:
            diary.write("once more\n")

    def reset(self, *, seed=None, options=None):
        return 0, {}

    def step(self, action):
        return 0, 1.0, True, False, {}


class OneServer(Waiting):
    """All instances share one world, which is a file."""

    time = property(
        lambda self: int(Path("world").read_text()),
        lambda self, time: Path("world").write_text(str(time)),
    )


class Paying(gym.Env):
    observation_space = action_space = gym.spaces.Discrete(2)
    pay = 1.0

    def reset(self, *, seed=None, options=None):
        return 0, {}

    def step(self, action):
        time.sleep(0.003)
        return 0, self.pay, True, False, {}
