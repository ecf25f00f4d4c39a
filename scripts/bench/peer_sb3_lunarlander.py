"""Stable-Baselines3 with RL Zoo's settings for LunarLander: SEED MARK.

Prints the steps at which a greedy mean of 10 episodes first passed the mark, or null.
"""

import json
import sys

import gymnasium as gym
import torch
from stable_baselines3 import DQN
from stable_baselines3.common.callbacks import EvalCallback, StopTrainingOnRewardThreshold
from stable_baselines3.common.env_util import make_vec_env

ENV = "LunarLander-v3"


def main(seed: int, mark: float) -> int | None:
    torch.set_num_threads(1)
    model = DQN(
        "MlpPolicy",
        gym.make(ENV),
        learning_rate=6.3e-4,
        batch_size=128,
        buffer_size=50_000,
        learning_starts=0,
        target_update_interval=250,
        train_freq=4,
        gradient_steps=-1,
        exploration_fraction=0.12,
        exploration_final_eps=0.1,
        policy_kwargs={"net_arch": [256, 256]},
        device="cpu",
        seed=seed,
    )
    # Ten envs at once are its quickest way to play ten episodes.
    evaluation = EvalCallback(
        make_vec_env(ENV, n_envs=10, seed=1000 + 10 * seed),
        StopTrainingOnRewardThreshold(mark),
        n_eval_episodes=10,
        eval_freq=5000,
        verbose=0,
    )
    model.learn(100_000, evaluation)
    return model.num_timesteps if evaluation.best_mean_reward >= mark else None


if __name__ == "__main__":
    print(json.dumps(main(int(sys.argv[1]), float(sys.argv[2]))))
