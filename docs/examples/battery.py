"""A home battery under changing prices. An episode is a day, in steps of a quarter of an hour.

Every day's prices, sun and load are generated from its number. Of each ten weeks, eight are for
training, one is for choosing the policy and one is for the test.
"""

from pathlib import Path

import gymnasium as gym
import numpy as np

STEPS, HOURS = 96, 0.25
CAPACITY, POWER, EFFICIENCY, FEED_IN = 10.0, 4.0, 0.95, 0.05
"""In kWh, in kW, each way, and what a kWh earns when it is sold."""
DAYS = np.arange(700)
TRAINING, CHOOSING, TEST = (DAYS[np.isin(DAYS // 7 % 10, weeks)] for weeks in (range(8), 8, 9))


def weather(day):
    """The price, the sun and the load of each step, and of the one after the last."""
    rng, hour = np.random.default_rng(day), np.arange(STEPS + 1) * HOURS

    def hill(at, width):
        return np.exp(-(((hour - at) / width) ** 2))

    def drift():
        return np.convolve(rng.normal(size=STEPS + 8), np.full(8, 8**-0.5), "valid")

    peaks = rng.uniform(0.05, 0.2) * hill(8, 1.5) + rng.uniform(0.1, 0.4) * hill(19, 2)
    price = rng.uniform(0.12, 0.25) + peaks + 0.015 * drift()
    sun = rng.uniform(0, 3.5) * hill(13, 2.8) * (1 + 0.2 * drift())
    load = rng.uniform(0.6, 1.6) * (0.4 + 0.9 * hill(7.5, 1.5) + 1.6 * hill(19, 2.5))
    return np.array([price.clip(FEED_IN), sun.clip(0), load * (1 + 0.15 * drift()).clip(0)]).T


def bill(change, price, sun, load):
    """Of a step in which the battery's charge changes by so many kWh."""
    drawn = change * EFFICIENCY ** (1 - 2 * (change > 0)) + (load - sun) * HOURS
    return drawn * (FEED_IN + (price - FEED_IN) * (drawn > 0))


class Battery(gym.Env):
    """The action is the power that goes into it. What cannot be done is clipped."""

    observation_space = gym.spaces.Box(-np.inf, np.inf, (5,))
    action_space = gym.spaces.Box(-POWER, POWER, (1,))

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        day = options["day"] if options else self.np_random.choice(TRAINING)
        self.day = weather(day).tolist()
        self.time, self.charge = 0, 0.0
        return self.observe(), {}

    def step(self, action):
        change = min(max(float(action[0]) * HOURS, -self.charge), CAPACITY - self.charge)
        cost = bill(change, *self.day[self.time])
        self.time, self.charge = self.time + 1, self.charge + change
        return self.observe(), -cost, self.time == STEPS, False, {"charge": self.charge}

    def observe(self):
        return np.array([self.time * HOURS, self.charge, *self.day[self.time]], np.float32)


def spare_sun(observation):
    """The rule in use: store the sun that is left over, and give it back when it is needed."""
    *_, sun, load = observation
    power = (sun - load) * EFFICIENCY if sun > load else (sun - load) / EFFICIENCY
    return np.clip([power], -POWER, POWER)


def foresight(day):
    """The best score with the whole day known, by dynamic programming in steps of 0.01 kWh."""
    charges, moves = np.arange(round(100 * CAPACITY) + 1), np.arange(-100, 101)
    after, costs = charges[:, None] + moves, np.zeros(len(charges))
    for step in weather(day)[:STEPS][::-1]:
        totals = bill(moves / 100, *step) + costs[after.clip(0, charges[-1])]
        costs = np.where((after >= 0) & (after <= charges[-1]), totals, np.inf).min(1)
    return -costs[0]


if __name__ == "__main__":
    for name, days in (("choosing", CHOOSING), ("test", TEST)):
        Path(f"{name}.yaml").write_text("".join(f"- day: {day}\n" for day in days))
