"""An env that sleeps 10 ms a step, so that cores are not the limit. It counts its own steps."""

import time

import gymnasium as gym
import numpy as np


class Sleeper(gym.Env):
    observation_space = gym.spaces.Box(-1, 1, (8,))
    action_space = gym.spaces.Discrete(4)

    def __init__(self, counts: str, actor_index: int) -> None:
        self._counts, self._index = np.memmap(counts, np.int64), actor_index

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        return self._observe(), {}

    def step(self, action):
        time.sleep(0.01)
        self._counts[self._index] += 1
        return self._observe(), float(action == 0), self.np_random.random() < 0.01, False, {}

    def _observe(self) -> np.ndarray:
        return self.np_random.uniform(-1, 1, 8).astype(np.float32)
