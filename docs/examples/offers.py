"""Twenty offers come by, each worth 0 to 1. Taking one uses a unit of fuel.

With 5 units for an episode on average, the best policy takes those over 0.75, and scores 4.375.
"""

import gymnasium as gym
import numpy as np


class Offers(gym.Env):
    observation_space = gym.spaces.Box(0, 1, (1,))
    action_space = gym.spaces.Discrete(2)

    def __init__(self, fuel=1.0):
        self.fuel = fuel

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        self.offers = self.np_random.random((21, 1), np.float32)
        return self.offers[0], {}

    def step(self, action):
        reward, self.offers = action * self.offers[0, 0], self.offers[1:]
        return self.offers[0], reward, len(self.offers) == 1, False, {"fuel": action * self.fuel}
