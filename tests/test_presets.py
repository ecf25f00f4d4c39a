"""The presets for large pictures, with smaller sizes and shorter schedules and nothing else."""

import pytest

import distrl
from tests import tiny

SHRUNK = {"runtime": "inline", "eval.every_steps": None, "learner.device_cache": True}
SHRUNK |= {"actors.envs_total": 4, "actors.sync_every_steps": 64, "learner.batch_size": 32}
SHRUNK |= {"replay.capacity": 1500, "replay.warmup": 400, "agent.target_every_updates": 40}
PRESETS = {
    "atari": {"agent.head_hidden": 128, "replay.beta.steps": 3000, "stop.steps": 3000},
    "apex-atari": {"agent.head_hidden": 128, "learner.batches_per_call": 32, "stop.steps": 2400},
    "pixels-gray": {"env.resize": [36, 40], "agent.epsilon.factor": 0.9995, "stop.steps": 4000},
    "pixels-rgb": {"env.resize": [36, 36], "network.hidden": [128], "stop.steps": 500},
    "btr": {
        "env.resize": [12, 12],
        "agent.head_hidden": 32,
        "agent.epsilon.steps": 1000,
        "learner.lr": 5e-4,
        "replay.samples_per_insert": 8,
        "stop.steps": 1600,
    },
    "r2d2-atari": {
        "agent.sequence_steps": 4,
        "agent.burn_in_steps": 2,
        "agent.n_step": 2,
        "agent.lstm_size": 32,
        "agent.head_hidden": 32,
        "network.hidden": [64],
        "learner.batch_size": 8,
        "learner.optimizer_epsilon": 1e-6,
        "replay.samples_per_insert": 8,
        "stop.steps": 2400,
    },
}


@pytest.mark.slow
@pytest.mark.parametrize("preset", PRESETS)
def test_it_learns_a_small_picture_game_from_the_device_cache(device, preset):
    settings = (
        SHRUNK
        | PRESETS[preset]
        | {"learner.device": device, "actors.device": device if preset == "btr" else "cpu"}
    )
    settings["learner.cuda_graph"] = device == "cuda"
    run = distrl.train(preset, settings, env=tiny.Catch, progress=False)
    assert run.summary["device"]["cache"]
    assert distrl.evaluate(run, 60, env=tiny.Catch).mean == 1
