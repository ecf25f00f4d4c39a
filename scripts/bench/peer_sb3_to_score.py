"""Stable-Baselines3 with RL Zoo's settings for the env of a preset: PRESET SEED MARK THREADS.

Prints the steps at which a greedy mean of 10 episodes first passed the mark, or null. Each
evaluation goes to standard error.
"""

import contextlib
import json
import sys

import torch
from stable_baselines3 import DQN, PPO, SAC
from stable_baselines3.common.callbacks import EvalCallback, StopTrainingOnRewardThreshold
from stable_baselines3.common.env_util import make_vec_env

DQN_SETTINGS = {"learning_rate": 6.3e-4, "batch_size": 128, "buffer_size": 50_000}
DQN_SETTINGS |= {"learning_starts": 0, "target_update_interval": 250, "train_freq": 4}
DQN_SETTINGS |= {"gradient_steps": -1, "exploration_fraction": 0.12, "exploration_final_eps": 0.1}
DQN_SETTINGS |= {"policy_kwargs": {"net_arch": [256, 256]}}
PPO_SETTINGS = {"n_steps": 1024, "batch_size": 64, "n_epochs": 4, "gamma": 0.999}
PPO_SETTINGS |= {"gae_lambda": 0.98, "ent_coef": 0.01}
WORK = {
    # The algorithm, its settings, the env and its count, steps between evaluations, and in all.
    "lunarlander": (DQN, DQN_SETTINGS, "LunarLander-v3", 1, 5000, 100_000),
    "ppo-lunarlander": (PPO, PPO_SETTINGS, "LunarLander-v3", 16, 32_768, 1_000_000),
    "halfcheetah": (SAC, {"learning_starts": 10_000}, "HalfCheetah-v5", 1, 10_000, 1_000_000),
}


def main(preset: str, seed: int, mark: float, threads: int) -> int | None:
    torch.set_num_threads(threads)
    kind, settings, env, envs, period, budget = WORK[preset]
    model = kind("MlpPolicy", make_vec_env(env, envs), device="cpu", seed=seed, **settings)
    # Ten envs at once are its quickest way to play ten episodes.
    evaluation = EvalCallback(
        make_vec_env(env, n_envs=10, seed=1000 + 10 * seed),
        StopTrainingOnRewardThreshold(mark),
        n_eval_episodes=10,
        eval_freq=period // envs,
    )
    with contextlib.redirect_stdout(sys.stderr):
        model.learn(budget, evaluation)
    return model.num_timesteps if evaluation.best_mean_reward >= mark else None


if __name__ == "__main__":
    preset, seed, mark, threads = sys.argv[1:]
    print(json.dumps(main(preset, int(seed), float(mark), int(threads))))
