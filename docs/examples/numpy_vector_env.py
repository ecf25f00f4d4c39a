"""An env that steps all its copies at once, in NumPy.

distrl train ppo env.id=numpy_vector_env.py:Corridors stop.steps=20000
"""

from typing import ClassVar

import numpy as np
from gymnasium import spaces
from gymnasium.vector import AutoresetMode, VectorEnv
from gymnasium.vector.utils import batch_space

import distrl


class Corridors(VectorEnv):
    """Each step costs 1 until the walker stands at 0. It starts up to 8 places away."""

    metadata: ClassVar = {"autoreset_mode": AutoresetMode.NEXT_STEP}
    single_observation_space = spaces.Box(-10, 10, (1,))
    single_action_space = spaces.Discrete(2)

    def __init__(self, num_envs):
        self.num_envs = num_envs
        self.observation_space = batch_space(self.single_observation_space, num_envs)
        self.action_space = batch_space(self.single_action_space, num_envs)

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        self.place, self.steps = np.zeros((2, self.num_envs), int)
        self.restart(np.ones(self.num_envs, bool))
        return self.observe()

    def step(self, actions):
        was_over = self.over
        self.place += 2 * actions - 1
        self.steps += 1
        self.restart(was_over)
        terminated, truncated = self.place == 0, self.steps == 30
        self.over = terminated | truncated
        observation, info = self.observe()
        return observation, -1.0 * ~was_over, terminated, truncated, info

    def restart(self, envs):
        self.place[envs] = self.np_random.choice([-8, -4, 4, 8], envs.sum())
        self.steps[envs], self.over = 0, np.zeros(self.num_envs, bool)

    def observe(self):
        allowed = np.stack([self.place > -10, self.place < 10], axis=1)
        return self.place[:, None].astype(np.float32), {"action_mask": allowed}


if __name__ == "__main__":
    run = distrl.train("ppo", {"runtime": "inline", "stop.steps": 20_000}, env=Corridors)
    print(f"{-distrl.evaluate(run, 100, env=Corridors).mean:.0f} steps to the middle")
