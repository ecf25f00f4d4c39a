"""The SAC or PPO of Stable-Baselines3 or of SBX on a workload: LIBRARY WORKLOAD SECONDS THREADS.

Prints steps/s after the warm-up, in which SBX also compiles.
"""

import importlib
import sys
import time

import torch
from stable_baselines3.common.env_util import make_vec_env


def main(library: str, workload: str, seconds: float, threads: int) -> float:
    torch.set_num_threads(threads)
    peer = importlib.import_module(library)
    if workload == "bench-sac":
        # Its defaults are the workload's.
        model, warmup, each = (
            peer.SAC("MlpPolicy", "HalfCheetah-v5", learning_starts=1000),
            1020,
            20,
        )
    else:
        envs = make_vec_env("CartPole-v1", 16)
        model = peer.PPO("MlpPolicy", envs, n_steps=128, batch_size=512, n_epochs=4, ent_coef=0.01)
        warmup = each = 2 * 2048
    model.learn(warmup)
    first, started = model.num_timesteps, time.perf_counter()
    while time.perf_counter() - started < seconds:
        model.learn(each, reset_num_timesteps=False)
    return (model.num_timesteps - first) / (time.perf_counter() - started)


if __name__ == "__main__":
    library, workload, seconds, threads = sys.argv[1:]
    print(main(library, workload, float(seconds), int(threads)))
