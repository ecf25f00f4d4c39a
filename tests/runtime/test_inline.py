import subprocess
import sys

import numpy as np
import pytest
import torch
from safetensors.numpy import load_file

import distrl
from distrl.errors import InputError, RunError
from tests import tiny
from tests.support import QUICK, curve


def weights(run):
    return np.concatenate(
        [array.ravel() for _, array in sorted(load_file(run.path / "last.safetensors").items())]
    )


@pytest.mark.slow
def test_the_same_seed_gives_the_same_weights_and_another_does_not(train, monkeypatch):
    settings = {
        "env.id": "CartPole-v1",
        "actors.count": 2,
        "replay.shards": 2,
        "eval.every_steps": 500,
    }
    first = train(settings)
    # The driver's own work must not matter, however often it comes round.
    monkeypatch.setattr("distrl.runtime.driver.recorder.SECONDS_BETWEEN_STATUSES", 0.01)
    second = train(settings)
    assert np.array_equal(weights(first), weights(second))
    assert curve(first, "eval/score") == curve(second, "eval/score")
    assert not np.array_equal(weights(first), weights(train(settings | {"seed": 1})))


def test_it_leaves_the_callers_torch_alone(train):
    before = torch.get_rng_state()
    distrl.evaluate(train({"learner.threads": 2, "stop.steps": 200}, tiny.Counter))
    assert torch.equal(torch.get_rng_state(), before)
    assert torch.get_num_threads() == 1


@pytest.mark.slow
def test_neither_inline_training_nor_a_policy_imports_ray():
    code = (
        f"import sys, distrl; run = distrl.train('cartpole', {QUICK | {'stop.steps': 200}});"
        "distrl.evaluate(distrl.load_policy(run.path)); assert 'ray' not in sys.modules"
    )
    subprocess.run([sys.executable, "-c", code], check=True, timeout=100)


@pytest.mark.parametrize(
    "settings",
    [
        {"replay.capacity": 1, "replay.warmup": 1},
        {"replay.capacity": 10, "replay.warmup": 10, "replay.shards": 7, "actors.count": 9},
        {"replay.warmup": 0, "actors.sync_every_steps": 1},
        {"replay.samples_per_insert": 0.5},
    ],
)
def test_odd_sizes_finish_with_the_ratio_kept(train, settings):
    settings = QUICK | {"stop.steps": 2000} | settings
    summary = train(settings, tiny.Counter).summary
    assert 2000 <= summary["env_steps"] < 2004
    ratio = summary["updates_per_second"] * 32 / summary["steps_per_second"]
    assert ratio == pytest.approx(settings["replay.samples_per_insert"], rel=0.05)
    assert summary["replay_size"] == min(settings["replay.capacity"], summary["env_steps"])


@pytest.mark.parametrize(
    ("reason", "settings"),
    [
        ("stop.episodes", {"stop.episodes": 300}),
        ("stop.seconds", {"stop.seconds": 0.5}),
        ("stop.score", {"stop.score": 1, "eval.every_steps": 200, "eval.episodes": 30}),
        ("stop.score", {"stop.score": 0.8, "agent.epsilon": 0.1}),
    ],
)
def test_each_budget_ends_the_run(train, reason, settings):
    summary = train(settings | {"stop.steps": None}, tiny.three_doors).summary
    assert (summary["status"], summary["stop_reason"]) == ("finished", reason)
    assert summary[reason.removeprefix("stop.")] >= settings[reason]


@pytest.mark.parametrize(
    ("fault", "words"), [("reward", "nan in its reward"), ("observation", "inf in its observation")]
)
def test_what_is_not_finite_stops_the_run_and_names_the_source(train, fault, words):
    with pytest.raises(RunError, match=words):
        train({"env.kwargs": {"fault": fault}, "run_dir": "run"}, tiny.Faulty)
    assert np.isfinite(weights(distrl.load_run("run"))).all()


def test_a_run_is_never_overwritten(train):
    before = weights(train({"run_dir": "run", "stop.steps": 100}, tiny.Counter))
    with pytest.raises(InputError, match="already holds a run"):
        train({"run_dir": "run", "seed": 1}, tiny.Counter)
    assert np.array_equal(before, weights(distrl.load_run("run")))


def test_the_first_few_training_episodes_do_not_stop_a_run(train):
    settings = {"stop.score": 1, "actors.sync_every_steps": 8}
    assert train(settings, tiny.Counter).summary["episodes"] in range(100, 104)


def test_the_driver_does_not_work_within_an_exclusive_envs_episode(train, monkeypatch):
    monkeypatch.setattr("distrl.runtime.driver.recorder.SECONDS_BETWEEN_STATUSES", 0)
    envs, places = [], set()

    def env():
        envs.append(tiny.Counter())
        return envs[-1]

    settings = {"env.exclusive": True, "stop.steps": 90, "eval.every_steps": 30, "eval.episodes": 1}
    train(settings, env, callback=lambda _: places.add(int(envs[-1].state[2])))
    assert places == {3}
