"""A curriculum: the training envs get harder, and evaluation is always on the final level."""

import gymnasium as gym
import numpy as np
from gymnasium import spaces

import distrl

FINAL_LEVEL = 16


class Lock(gym.Env):
    """It opens after `level` right keys in a row. A wrong key ends the episode."""

    observation_space = spaces.Discrete(FINAL_LEVEL + 1)
    action_space = spaces.Discrete(2)
    CODE = np.random.default_rng(0).integers(2, size=FINAL_LEVEL + 1)

    def __init__(self, level=2):
        self.level = level

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        self.left = self.level
        return self.left, {}

    def step(self, action):
        is_right = action == self.CODE[self.left]
        self.left -= int(is_right)
        return self.left, float(self.left == 0), self.left == 0 or not is_right, False, {}


level = 2


def on_eval(event):
    global level
    if event.metrics["train/score"] > 0.5 and level < FINAL_LEVEL:
        level += 2
        event.set_env_attr("level", level)


if __name__ == "__main__":
    settings = {
        "runtime": "inline",
        "agent.rollout_steps": 32,
        "eval.env.kwargs": {"level": FINAL_LEVEL},
        "eval.every_steps": 1024,
        "eval.episodes": 1,
        "stop.score": 1,
        "stop.steps": 100_000,
    }
    run = distrl.train("ppo", settings, env=Lock, on_eval=on_eval)
    print(f"the final level scores {run.summary['score']}")
