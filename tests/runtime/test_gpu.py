"""Whole runs on a GPU."""

import os

import numpy as np
import pytest

import distrl
from tests import tiny
from tests.support import TINY, distrl_command

pytestmark = [pytest.mark.gpu, pytest.mark.slow]

DOORS = {"env.id": f"{TINY}:three_doors", "learner.device": "cuda", "learner.gpu_fraction": 0.5}
ENCODER = """
import os
import torch

class Watched(torch.nn.Flatten):
    def __init__(self, space):
        super().__init__()

    def forward(self, features):
        if torch.is_inference_mode_enabled():
            open(f"{FOLDER}/acted-on-{features.device.type}-{os.getpid()}", "w").close()
        return features
"""


def test_a_checkpoint_from_a_gpu_resumes_on_a_machine_without_one(train):
    run = train(
        DOORS
        | {
            "runtime": "ray",
            "learner.device": "auto",
            "learner.cuda_graph": "auto",
            "network.hidden": [1024, 1024],
            "learner.lr": 3e-4,
        }
    )
    before = run.summary
    assert before["device"] == {"name": "cuda", "precision": "bf16", "cache": True, "graph": True}
    assert distrl.evaluate(run).mean == 1
    hidden = os.environ | {"CUDA_VISIBLE_DEVICES": ""}
    done = distrl_command("resume", run.path, "stop.steps=1700", "runtime=inline", env=hidden)
    assert done.returncode == 0, done.stderr
    after = run.summary
    assert (after["device"]["name"], after["replay_size"]) == ("cpu", after["env_steps"])
    assert after["updates"] > before["updates"]
    assert distrl.evaluate(run).mean == 1


def test_actors_and_the_evaluator_share_the_learners_gpu(train, tmp_path):
    (tmp_path / "watched.py").write_text(f"FOLDER = {str(tmp_path)!r}\n{ENCODER}")
    settings = {
        "runtime": "ray",
        "actors.device": "cuda",
        "actors.count": 2,
        "eval.every_steps": 500,
    }
    run = train(DOORS | settings | {"network.encoder": "watched.py:Watched"})
    acted = list(tmp_path.glob("acted-on-cuda-*"))
    assert len(acted) == 4  # Two actors, the evaluator, and the learner's comparison with the CPU.
    assert run.summary["score"] == 1


@pytest.mark.parametrize(
    ("preset", "env"), [("naf", tiny.Bowl), ("reinforce", tiny.Bowl), ("nec", tiny.three_doors)]
)
def test_actors_of_the_other_agents_act_on_a_gpu(train, preset, env):
    run = train({"actors.device": "cuda", "stop.steps": 200}, env, preset)
    assert run.summary["updates"] > 0
    assert np.isfinite(distrl.evaluate(run, env=env).mean)
