"""RLlib on bench-mlp: SECONDS. Prints steps/s after the warm-up. Start it through `speed.py`."""

import sys
import time
from pathlib import Path

import ray
import torch
from ray.rllib.algorithms.dqn import DQNConfig

WARMUP = 1000


def main(seconds: float) -> float:
    torch.set_num_threads(1)
    ray.init(address="local", include_dashboard=False)
    config = (
        DQNConfig()
        .environment("CartPole-v1")
        .env_runners(num_env_runners=1, num_envs_per_env_runner=8, rollout_fragment_length=4)
        .training(
            train_batch_size_per_learner=64,
            training_intensity=32,
            n_step=3,
            double_q=True,
            dueling=False,
            num_steps_sampled_before_learning_starts=WARMUP,
        )
        .rl_module(
            model_config={
                "fcnet_hiddens": [256, 256],
                "fcnet_activation": "relu",
                "head_fcnet_hiddens": [],
            }
        )
        .reporting(min_sample_timesteps_per_iteration=64, min_time_s_per_iteration=0)
    )
    algorithm = config.build_algo()

    def train() -> float:
        """The steps that its updates have paid for, as for distrl."""
        learned = algorithm.train().get("learners", {}).get("default_policy", {})
        return float(learned.get("num_module_steps_trained_lifetime", 0)) / 32

    while not (first := train()):
        pass
    steps, started = first, time.perf_counter()
    while time.perf_counter() - started < seconds:
        steps = train()
    rate = (steps - first) / (time.perf_counter() - started)
    algorithm.stop()
    ray.shutdown()
    return rate


if __name__ == "__main__":
    if not Path.home().joinpath("ray_bootstrap_config.yaml").exists():
        sys.exit("Ray would ask the network where it runs. Start this through speed.py.")
    print(main(float(sys.argv[1])))
