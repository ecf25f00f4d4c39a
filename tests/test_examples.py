"""The files of docs/examples/, run as they are."""

import json
import os
import runpy
import subprocess
import sys
from pathlib import Path

import pytest

from tests.support import ROOT

EXAMPLES = ROOT / "docs" / "examples"
pytestmark = pytest.mark.slow


def output_of(name, capsys):
    runpy.run_path(str(EXAMPLES / name), run_name="__main__")
    return capsys.readouterr().out.splitlines()[-1]


def endings():
    summaries = [json.loads(one.read_text()) for one in Path("runs").glob("*/summary.json")]
    assert all(one["status"] == "finished" for one in summaries)
    assert all(one["checkpoint_steps"] == one["env_steps"] for one in summaries)
    return sorted(one["stop_reason"] for one in summaries)


def test_the_numpy_vector_env_is_solved(capsys):
    assert output_of("numpy_vector_env.py", capsys) == "6 steps to the middle"


def test_the_curriculum_opens_the_final_level(capsys):
    assert output_of("curriculum.py", capsys) == "the final level scores 1.0"


def test_optuna_prunes_trials_whose_runs_are_saved(capsys):
    assert output_of("optuna_study.py", capsys).startswith("the best trial scores")
    assert set(endings()) == {"callback", "stop.steps"}


IN_A_PRIVATE_RAY = f"""
import runpy
import distrl
from distrl.runtime.ray.launch import startup

with startup.private_ray(2, None, 2**28):
    import ray

    startup._IN_USE.release()  # From here on it is the script's own Ray, and no run's.
    runpy.run_path({str(EXAMPLES / "ray_tune.py")!r}, run_name="__main__")
    mine = ray.put("mine")
    settings = {{"env.id": "CartPole-v1", "stop.steps": 1, "eval.every_steps": None}}
    distrl.train("ppo", settings, progress=False)
    print(ray.get(mine), ray.get(ray.remote(lambda: 7).remote()))
    startup._IN_USE.acquire()
"""


@pytest.mark.timeout(500)
def test_two_tune_trials_fill_the_cpus_of_a_ray_that_goes_on_afterwards():
    command = [sys.executable, "-c", IN_A_PRIVATE_RAY]
    quiet = os.environ | {"RAY_USAGE_STATS_ENABLED": "0"}
    done = subprocess.run(command, capture_output=True, text=True, env=quiet, timeout=480)
    assert done.stdout.splitlines()[-2:] == ["the best rate is 0.002", "mine 7"], done.stderr[
        -3000:
    ]
    assert len(endings()) == 3
