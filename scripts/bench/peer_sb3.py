"""Stable-Baselines3 on a workload: WORKLOAD SECONDS THREADS [DEVICE [ENVS]].

Prints steps/s after the warm-up. Several envs, for bench-cnn, each get a process.
"""

import sys
import time

import ale_py
import gymnasium as gym
import torch
from stable_baselines3 import DQN
from stable_baselines3.common.env_util import make_atari_env
from stable_baselines3.common.vec_env import DummyVecEnv, SubprocVecEnv, VecFrameStack

WARMUP = 1000


def main(workload: str, seconds: float, threads: int, device: str = "cpu", envs: int = 1) -> float:
    torch.set_num_threads(threads)
    # One update every 2 or 4 steps gives 32 or 8 samples per insert.
    if workload == "bench-mlp":
        env, policy = gym.make("CartPole-v1"), "MlpPolicy"
        options = {"batch_size": 64, "train_freq": 2, "policy_kwargs": {"net_arch": [256, 256]}}
        options |= {"buffer_size": 100_000, "target_update_interval": 1000}
    else:
        gym.register_envs(ale_py)
        kind = SubprocVecEnv if envs > 1 else DummyVecEnv
        game = make_atari_env(
            "PongNoFrameskip-v4",
            envs,
            vec_env_cls=kind,
            vec_env_kwargs={"start_method": "fork"} if envs > 1 else {},
        )
        env, policy = VecFrameStack(game, 4), "CnnPolicy"
        options = {
            "batch_size": 32,
            "train_freq": max(1, 4 // envs),
            "gradient_steps": max(1, envs // 4),
            "buffer_size": 20_000,
            "target_update_interval": 2000,
        }
    model = DQN(
        policy, env, learning_starts=WARMUP, exploration_fraction=1e-9, device=device, **options
    )
    model.learn(WARMUP + 20 * envs)
    first, started = model.num_timesteps, time.perf_counter()
    model.learn(
        10**9, lambda *_: time.perf_counter() - started < seconds, reset_num_timesteps=False
    )
    return (model.num_timesteps - first) / (time.perf_counter() - started)


if __name__ == "__main__":
    workload, seconds, threads, *more = sys.argv[1:]
    print(main(workload, float(seconds), int(threads), *more[:1], *map(int, more[1:])))
