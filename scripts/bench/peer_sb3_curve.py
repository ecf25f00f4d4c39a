"""The SAC of Stable-Baselines3 with its defaults: ENV STEPS EVALUATIONS EPISODES SEED.

Prints the steps, the seconds and the greedy score of each evaluation.
"""

import json
import sys
import time

from stable_baselines3 import SAC
from stable_baselines3.common.env_util import make_vec_env
from stable_baselines3.common.evaluation import evaluate_policy


def main(env: str, steps: int, evaluations: int, episodes: int, seed: int) -> list[list[float]]:
    model, curve = SAC("MlpPolicy", env, device="cpu", seed=seed), []
    played, started = make_vec_env(env, episodes, seed=1000 + seed), time.perf_counter()
    for _ in range(evaluations):
        model.learn(steps // evaluations, reset_num_timesteps=False)
        score, _ = evaluate_policy(model, played, episodes)
        curve.append([model.num_timesteps, time.perf_counter() - started, float(score)])
    return curve


if __name__ == "__main__":
    print(json.dumps(main(sys.argv[1], *map(int, sys.argv[2:]))))
