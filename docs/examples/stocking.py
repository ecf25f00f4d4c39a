"""Ordering stock for several products, each with an order of its own."""

import gymnasium as gym
import numpy as np
from gymnasium import spaces


class Stocking(gym.Env):
    """For a year, it orders up to 8 crates of each product a week. They come a week later."""

    def __init__(self, products=3, demand=4.0):
        self.demand = demand
        self.action_space = spaces.MultiDiscrete([9] * products)
        self.observation_space = spaces.Box(0, np.inf, (products,))

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        self.stock, self.week = np.full(self.action_space.shape, 6, np.float32), 0
        return self.stock, {}

    def step(self, order):
        sold = np.minimum(self.stock, wanted := self.np_random.poisson(self.demand, len(order)))
        lost, left = (wanted - sold).sum(), self.stock - sold
        self.stock, self.week = np.float32(left + order), self.week + 1
        cost = 20 * left.sum() + 150 * lost
        return self.stock, -cost, False, self.week == 52, {"cost": cost, "lost": lost}
