"""A kiln, and the logs of a poor controller that ran it. Running this file writes plant.csv.

A batch has 24 hours. The ware is worth most at 650 degrees, and the price of gas changes.
"""

import csv
import sys
from datetime import datetime, timedelta

import gymnasium as gym
import numpy as np

HOURS, LEVELS = 24, ("off", "low", "high")


def hour(temperature, price, burner):
    """The mean of the next temperature, and the margin. `burner` runs from 0 to 2."""
    following = 0.8 * temperature + 90 + 35 * burner
    return following, 900 * np.exp(-(((following - 650) / 70) ** 2)) - 70 * price * burner


class Kiln(gym.Env):
    """With `levels`, the burner is off, low or high. Otherwise it takes any value from 0 to 2."""

    observation_space = gym.spaces.Box(0, np.inf, (3,))

    def __init__(self, levels=True):
        self.action_space = gym.spaces.Discrete(3) if levels else gym.spaces.Box(0, 2, (1,))

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        self.temperature, self.hours = self.np_random.uniform(450, 750), 0
        return self.observe(), {}

    def step(self, action):
        self.temperature, margin = hour(self.temperature, self.price, np.ravel(action)[0])
        self.temperature, self.hours = (
            self.temperature + self.np_random.normal(0, 8),
            self.hours + 1,
        )
        return self.observe(), float(margin), self.hours == HOURS, False, {}

    def observe(self):
        self.price = self.np_random.uniform(1, 4)
        return np.float32([self.temperature, self.price, self.hours])


def controller(observation, rng, levels=True):
    """It keeps the kiln too cool, ignores the price, and is often overruled."""
    wanted = np.clip(0.6 + (570 - observation[0]) / 80, 0, 2)
    if rng.random() < 0.5:
        wanted = rng.integers(3) if levels else rng.uniform(0, 2)
    return round(wanted) if levels else np.float32([wanted])


def rows(batches, seed=0, levels=True):
    env, rng, stamp = Kiln(levels), np.random.default_rng(seed), datetime(2024, 1, 1)
    for batch in range(batches):
        observation, _ = env.reset(seed=int(rng.integers(2**31)))
        for _ in range(HOURS):
            temperature, price, hours = observation.tolist()
            observation, margin, *_ = env.step(action := controller(observation, rng, levels))
            stamp += timedelta(hours=1)
            seen = {"Temp": round(temperature, 1), "Price": round(price, 2), "Hour": int(hours)}
            done = {"Burner": np.ravel(action)[0].item(), "Margin": round(margin, 2)}
            yield {"Stamp": stamp, "Batch": f"B{batch}"} | seen | done


if __name__ == "__main__":
    named = [row | {"Burner": LEVELS[row["Burner"]]} for row in rows(int([*sys.argv, 300][1]))]
    with open("plant.csv", "w", newline="") as file:  # noqa: PTH123
        writer = csv.DictWriter(file, named[0])
        writer.writeheader()
        writer.writerows(named)
