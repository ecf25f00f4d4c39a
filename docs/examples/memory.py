"""Two envs that no policy without a memory can solve.

distrl train r2d2 env.id=memory.py:Cue
distrl train r2d2 env.id=memory.py:cartpole_without_velocities
"""

import gymnasium as gym
import numpy as np
from gymnasium import spaces


class Cue(gym.Env):
    """It shows one of two cues, then nothing for `delay` steps, and then asks which it was."""

    observation_space, action_space = spaces.Discrete(4), spaces.Discrete(2)
    NOTHING, QUESTION = 2, 3

    def __init__(self, delay=30):
        self.delay = delay

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        self.cue, self.steps = int(self.np_random.integers(2)), 0
        return self.cue, {}

    def step(self, action):
        self.steps += 1
        over, seen = (
            self.steps > self.delay,
            self.QUESTION if self.steps == self.delay else self.NOTHING,
        )
        return seen, float(over and action == self.cue), over, False, {}


def cartpole_without_velocities():
    space = spaces.Box(-np.inf, np.inf, (2,))
    return gym.wrappers.TransformObservation(gym.make("CartPole-v1"), lambda seen: seen[::2], space)
