"""Steer by a signal, in a wind that moves the reward far more than the steering does.

The simulator knows the wind, and the machine that is steered will not. The best mean score is 0.
"""

import gymnasium as gym
import numpy as np
from gymnasium.spaces import Box, Dict


class Gusts(gym.Env):
    observation_space = Dict(signal=Box(-1, 1, (2,)), wind=Box(-np.inf, np.inf, (1,)))
    action_space = Box(-1, 1, (2,))

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        self.wind = self.np_random.standard_normal(1, np.float32)
        return self.observe(), {}

    def step(self, action):
        miss = float(np.square(action - 0.8 * self.signal).sum())
        return self.observe(), 20 * self.wind[0] - miss, True, False, {"miss": miss}

    def observe(self):
        self.signal = self.np_random.uniform(-1, 1, 2).astype(np.float32)
        return {"signal": self.signal, "wind": self.wind}
