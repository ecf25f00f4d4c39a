"""sb3-contrib, with one thread: `cue SEED SECONDS`, `cartpole SEED SECONDS` or `connect-four`.

The first two print the steps at which RecurrentPPO passed the mark, or null. The last prints the
steps a second of MaskablePPO, set up as in PettingZoo's tutorial.
"""

import json
import runpy
import sys
import time
from pathlib import Path

import gymnasium as gym
import torch
from sb3_contrib import MaskablePPO, RecurrentPPO
from stable_baselines3.common.env_util import make_vec_env
from stable_baselines3.common.evaluation import evaluate_policy
from stable_baselines3.common.vec_env import VecNormalize

MEMORY = runpy.run_path(str(Path(__file__).resolve().parents[2] / "docs/examples/memory.py"))
TASKS = {"cue": (lambda: MEMORY["Cue"](20), 0.95, 100)}
TASKS["cartpole"] = (MEMORY["cartpole_without_velocities"], 475, 10)
# RL Zoo's for CartPole without velocities, but with constant rates.
SETTINGS = {"n_steps": 32, "batch_size": 256, "gae_lambda": 0.8, "gamma": 0.98, "n_epochs": 20}
SETTINGS |= {"learning_rate": 1e-3}
SETTINGS["policy_kwargs"] = {"ortho_init": False, "activation_fn": torch.nn.ReLU}
SETTINGS["policy_kwargs"] |= {"lstm_hidden_size": 64, "net_arch": [64]}


def steps_to_mark(task: str, seed: int, seconds: float) -> int | None:
    (make, mark, episodes), deadline = TASKS[task], time.monotonic() + seconds
    own = {"norm_obs": task == "cartpole"}  # The cue is discrete.
    envs = VecNormalize(make_vec_env(make, 8, seed), **own)
    others = VecNormalize(make_vec_env(make, 10, seed + 1000), False, norm_reward=False, **own)
    model = RecurrentPPO("MlpLstmPolicy", envs, seed=seed, device="cpu", **SETTINGS)
    while time.monotonic() < deadline:
        model.learn(2560, reset_num_timesteps=False)
        others.obs_rms = getattr(envs, "obs_rms", None)
        if evaluate_policy(model, others, episodes)[0] >= mark:
            return model.num_timesteps
    return None


class BothSeats(gym.Env):
    """One policy makes every move."""

    def __init__(self):
        from pettingzoo.classic import connect_four_v3

        self.game = connect_four_v3.env()
        self.observation_space = self.game.observation_space("player_0")["observation"]
        self.action_space = self.game.action_space("player_0")

    def reset(self, *, seed=None, options=None):
        self.game.reset(seed=seed)
        return self.game.last()[0]["observation"], {}

    def step(self, action):
        mover = self.game.agent_selection
        self.game.step(action)
        seen, _, terminated, truncated, _ = self.game.last()
        return seen["observation"], self.game.rewards[mover], terminated, truncated, {}

    def action_masks(self):
        return self.game.last()[0]["action_mask"]


def steps_a_second(steps: int = 10_240) -> float:
    model = MaskablePPO("MlpPolicy", BothSeats(), device="cpu").learn(2048)
    started = time.perf_counter()
    model.learn(steps)
    return steps / (time.perf_counter() - started)


if __name__ == "__main__":
    torch.set_num_threads(1)
    task, *rest = sys.argv[1:]
    print(json.dumps(steps_to_mark(task, *map(int, rest)) if rest else steps_a_second()))
