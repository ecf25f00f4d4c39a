"""What released versions stored must open, whole, for good. Never change a folder in fixtures/.

A new format gets a new folder, made by `python -m tests.storage.test_formats FOLDER`.
"""

import functools
import json
import shutil
import sys
from pathlib import Path

import numpy as np
import pandas as pd
import pyarrow.parquet as pq
import pytest
from torch.utils._pytree import tree_leaves

import distrl
from distrl import registry
from distrl.experiments.reports.report import write_report
from distrl.experiments.sweeps.grid import jobs_of
from distrl.roles.learner.learner import Learner
from distrl.roles.weights import LocalStore
from distrl.runtime.driver.starts import latest_checkpoint
from distrl.runtime.plan import make_plan
from distrl.storage.checkpoints import statefile
from distrl.storage.checkpoints.manager import CheckpointManager
from distrl.storage.transitions.export import export_replay
from tests.support import LIMITED, QUICK, ROOT, distrl_in_process, words
from tests.test_offline import logs

FIXTURES = ROOT / "tests" / "fixtures"
SMALL = QUICK | {"env.id": "CartPole-v1", "network.hidden": [8], "stop.steps": 160}
SMALL |= {"actors.envs_total": 2, "eval.every_steps": 100, "eval.episodes": 1}
RUNS = {
    "dqn": {"env.frame_stack": 2, "replay.shards": 2, "replay.storage": "disk"},
    "naf": {"env.id": "Pendulum-v1"},
    "mfec": {"agent.exact_entries": 16},
    "nec": {"agent.key_size": 4, "agent.neighbors": 5},
    "reinforce": {"agent.round_steps": 50},
}
SINCE_FORMAT_2 = {"sac": {"env.id": "Pendulum-v1"}, "ppo": {"agent.rollout_steps": 16}}
SINCE_FORMAT_2["iqn"] = {"agent.head_hidden": 8}
SINCE_FORMAT_2["r2d2"] = {"agent.sequence_steps": 4, "agent.lstm_size": 8, "agent.head_hidden": 8}
SINCE_FORMAT_3 = {"xqc": {"env.id": "Pendulum-v1", "agent.actor_hidden": [8], "agent.atoms": 11}}
SINCE_FORMAT_3["ppo-lagrangian"] = LIMITED | {"agent.rollout_steps": 16, "agent.recurrent": True}
FROM_LOGS = {
    "runtime": "inline",
    "network.hidden": [8],
    "stop.updates": 100,
    "data.path": "logs.csv",
}
FROM_LOGS |= {
    "data.observation": ["Level", "Stage"],
    "data.reward": "Profit",
    "data.episode": "Batch",
}
ACTIONS = {"iql": "Valve", "bc": "Chance"}
STORED = sorted(str(file.parent.relative_to(FIXTURES)) for file in FIXTURES.glob("*/*/known.json"))


def answers(policy, observations):
    in_episode = functools.partial(policy.new_episode().act, reward=0.0)
    act = in_episode if policy._agent.data.records_state else policy.act
    return [np.ravel(act(np.array(one))).tolist() for one in observations]


def make_fixtures(folder):
    for name, settings in (RUNS | SINCE_FORMAT_2 | SINCE_FORMAT_3).items():
        run = distrl.train(name, SMALL | settings | {"run_dir": folder / name}, progress=False)
        policy = distrl.load_policy(run, seed=0)
        observations = [policy.make_env().reset(seed=seed)[0].tolist() for seed in range(12)]
        known = {"observations": observations, "actions": answers(policy, observations)}
        if name not in ("reinforce", "r2d2", "ppo-lagrangian"):
            known["values"] = [policy.value(np.array(one)) for one in observations]
        (run.path / "known.json").write_text(json.dumps(known | {"metrics": len(run.metrics())}))
        if run.summary["replay_size"]:
            export_replay(run.path, run.path / "steps.parquet", print)
        without_places(run)
    for name, action in ACTIONS.items():
        (table := logs(30)).to_csv("logs.csv", index=False)
        own = {"run_dir": folder / name, "data.action": action}
        run = distrl.train(name, FROM_LOGS | own, progress=False)
        shutil.move("logs.csv", run.path)
        (run.path / "actions.json").write_text(json.dumps(distrl.load_policy(run).act_batch(table)))
        without_places(run)


def without_places(run):
    """These say where it ran."""
    (run.path / "train.log").write_text("")
    (run.path / "summary.json").write_text(json.dumps(run.summary | {"processes": []}))
    shutil.rmtree(run.path / "tensorboard")
    config = run.path / "config.yaml"
    config.write_text(config.read_text().replace(f"{Path.cwd()}/", ""))


@pytest.fixture(params=STORED)
def stored(request):
    return Path(shutil.copytree(FIXTURES / request.param, "run"))


def test_there_is_a_fixture_of_each_agent_in_each_format():
    versions = range(1, statefile.FORMAT_VERSION + 1)
    assert {f"format-{version}/{name}" for version in versions for name in RUNS} <= set(STORED)
    assert set(registry.BUILT_IN) <= {x.name for x in FIXTURES.glob(f"format-{versions[-1]}/*")}


def test_a_stored_policy_acts_as_it_did(stored):
    known = json.loads((stored / "known.json").read_text())
    policy = distrl.load_policy(stored / "best.safetensors", seed=0)
    np.testing.assert_allclose(answers(policy, known["observations"]), known["actions"], atol=1e-5)
    for observation, value in zip(known["observations"], known.get("values", ()), strict=False):
        assert policy.value(np.array(observation)) == pytest.approx(value, rel=1e-4, abs=1e-5)


def test_a_stored_run_is_read_and_resumes_with_all_that_it_had(stored, capsys):
    run = distrl.load_run(stored)
    before, metrics = run.summary, run.metrics()
    assert len(metrics) == json.loads((stored / "known.json").read_text())["metrics"]
    assert write_report([str(stored)], Path("report.html"))
    if before["replay_size"]:
        export_replay(stored, Path("again.parquet"), print)
        assert pq.read_table("again.parquet") == pq.read_table(stored / "steps.parquet")
    if before["replay_size"] and "r2d2" not in (stored / "config.yaml").read_text():
        prefill = {"replay.prefill": stored / "steps.parquet", "stop.steps": 1}
        filled = distrl.train(stored / "config.yaml", prefill, progress=False).summary
        assert filled["replay_size"] == before["replay_size"] + filled["env_steps"]
    assert make_plan(stored / "config.yaml").config.stop.steps == 160
    after = distrl.resume(stored, {"stop.steps": before["env_steps"] + 200}, progress=False).summary
    assert after["updates"] > before["updates"]
    assert after["replay_size"] == (after["env_steps"] if before["replay_size"] else 0)
    assert run.metrics()[: len(metrics)] == metrics
    assert f"checkpoint at {before['env_steps']} steps" in (stored / "train.log").read_text()
    assert capsys.readouterr().err == ""


@pytest.mark.parametrize(
    "known", sorted(FIXTURES.glob("*/*/actions.json")), ids=lambda x: x.parent.name
)
def test_a_stored_run_on_logs_acts_as_it_did_and_resumes_on_them(known):
    table = pd.read_csv(shutil.copy(shutil.copytree(known.parent, Path("run")) / "logs.csv", "."))
    actions = json.loads(known.read_text())
    assert distrl.load_policy("run").act_batch(table) == pytest.approx(actions, abs=1e-5)
    assert distrl.estimate("run").episodes == distrl.load_run("run").summary["estimate"]["episodes"]
    assert distrl.resume("run", {"stop.updates": 150}, progress=False).summary["updates"] == 150


def resumed_learner(stored):
    plan = make_plan(stored / "config.yaml")
    start = latest_checkpoint(plan, stored, print)
    return Learner(plan.learner, LocalStore(), None, None, state=start.learner).state_dict()


def test_a_resumed_learner_holds_every_number_that_was_stored(stored):
    def numbers(state):
        """Less zeros, which pad format 1's buffers, and counts, which each parameter now has."""
        arrays = [one.ravel() for one in tree_leaves(state) if np.ndim(one)]
        values = np.concatenate(arrays, dtype=float)
        return np.sort(values[values != 0])

    saved = CheckpointManager(stored, print).newest().learner
    np.testing.assert_array_equal(numbers(resumed_learner(stored)), numbers(saved))


def test_format_1s_moments_reach_their_own_weights_of_a_convolution_too():
    stored = Path(shutil.copytree(FIXTURES / "format-1/dqn-grid", "run"))
    known, learner = json.loads((stored / "known.json").read_text()), resumed_learner(stored)
    state = learner["trainer"]["optimizers"]["optimizer"]
    for slot, moments in known["moments"].items():
        found = {
            name.removeprefix("policy.network."): one[slot].tolist() for name, one in state.items()
        }
        assert found == moments
    assert {int(one["steps"]) for one in state.values()} == {learner["updates"]}


def test_a_sweep_that_a_release_began_goes_on():
    shutil.copytree(FIXTURES / "format-1/dqn", "out/dqn/seed-0")
    job, new = jobs_of(["dqn", *words(SMALL | RUNS["dqn"] | {"stop.steps": 300})], 2, Path("out"))
    assert "agent.reward_scale=1.0" in new.arguments
    assert job.changes == ("stop.steps=300",)
    assert distrl_in_process(*job.arguments).returncode == 0
    assert "checkpoint at 16" in (job.run_dir / "train.log").read_text()


if __name__ == "__main__":
    make_fixtures(Path(sys.argv[1]))
