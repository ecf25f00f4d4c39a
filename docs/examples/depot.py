"""An inventory problem whose costs run into the thousands.

distrl train dqn env.id=depot.py:Depot stop.steps=100000
"""

import gymnasium as gym
import numpy as np
from gymnasium import spaces

DAYS, DELIVERY_DAYS = 60, 3
RENT, STORAGE, SHORTAGE = 5000.0, 40.0, 700.0
"""The cost of a day, of a pallet kept overnight, and of a pallet that a customer did not get."""


class Depot(gym.Env):
    """Each day it orders up to eight pallets. Customers want three a day, and five at weekends."""

    action_space = spaces.Discrete(9)
    observation_space = spaces.Dict(
        stock=spaces.Box(0, np.inf, (1,)),
        ordered=spaces.Box(0, 8, (DELIVERY_DAYS,)),
        weekday=spaces.Discrete(7),
    )

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        self.day, self.stock, self.ordered = 0, 6, [3] * DELIVERY_DAYS
        return self.observe(), {}

    def step(self, action):
        arriving, *self.ordered = *self.ordered, action
        left = self.stock + arriving - self.np_random.poisson(5 if self.day % 7 > 4 else 3)
        self.stock, self.day = max(0, left), self.day + 1
        cost = RENT + STORAGE * self.stock + SHORTAGE * max(0, -left)
        # The depot goes on after the last day, so the episode is truncated and not terminated.
        return self.observe(), -cost, False, self.day == DAYS, {}

    def observe(self):
        stock, ordered = np.float32([self.stock]), np.float32(self.ordered)
        return {"stock": stock, "ordered": ordered, "weekday": self.day % 7}


def order_up_to(observation, level):
    """The textbook's rule, to compare with."""
    return int(np.clip(level - observation["stock"][0] - observation["ordered"].sum(), 0, 8))
