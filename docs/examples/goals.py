"""Two goal envs whose rewards are too rare to learn from without hindsight.

distrl train sac env.id=goals.py:PointMass replay.hindsight=4 agent.gamma=0.95
distrl train dqn env.id=goals.py:BitFlipping replay.hindsight=4 agent.gamma=0.95
"""

import gymnasium as gym
import numpy as np
from gymnasium import spaces


class PointMass(gym.Env):
    """A point in four dimensions has 50 steps to come within 0.1 of its goal. Each costs 1."""

    action_space = spaces.Box(-1, 1, (4,))
    observation_space = spaces.Dict(achieved_goal=action_space, desired_goal=action_space)

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        self.place, self.goal = self.np_random.uniform(-1, 1, (2, 4)).astype(np.float32)
        self.steps = 0
        return {"achieved_goal": self.place, "desired_goal": self.goal}, {}

    def step(self, action):
        self.place, self.steps = np.clip(self.place + 0.1 * action, -1, 1), self.steps + 1
        reward = self.compute_reward(self.place, self.goal, {})
        seen = {"achieved_goal": self.place, "desired_goal": self.goal}
        return seen, reward, reward == 0, self.steps == 50, {"is_success": reward == 0}

    def compute_reward(self, achieved_goal, desired_goal, info):
        return -float(np.linalg.norm(achieved_goal - desired_goal) > 0.1)

    def compute_terminated(self, achieved_goal, desired_goal, info):
        return self.compute_reward(achieved_goal, desired_goal, info) == 0


class BitFlipping(gym.Env):
    """Each action flips one bit, and costs 1 unless the bits then equal the goal."""

    def __init__(self, bits=15):
        self.action_space, row = spaces.Discrete(bits), spaces.MultiBinary(bits)
        self.observation_space = spaces.Dict(achieved_goal=row, desired_goal=row)

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        self.bits, self.goal = self.np_random.integers(2, size=(2, self.action_space.n), dtype="i1")
        self.steps = 0
        return {"achieved_goal": self.bits, "desired_goal": self.goal}, {}

    def step(self, action):
        self.bits[action] ^= 1
        self.steps += 1
        reward = self.compute_reward(self.bits, self.goal, {})
        seen = {"achieved_goal": self.bits, "desired_goal": self.goal}
        return seen, reward, reward == 0, self.steps == len(self.bits), {"is_success": reward == 0}

    def compute_reward(self, achieved_goal, desired_goal, info):
        return -float((achieved_goal != desired_goal).any())
