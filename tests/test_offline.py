"""Learning from logs, and what they say of a policy."""

import json
from pathlib import Path

import numpy as np
import onnxruntime
import pandas as pd
import pytest
from gymnasium import spaces

import distrl
from distrl.errors import InputError
from distrl.experiments.reports.report import write_report
from distrl.policies.onnx_graph import export_onnx
from distrl.roles.estimation.estimator import Estimator
from distrl.runtime.plan import make_plan
from distrl.storage.transitions.export import export_replay
from tests import tiny
from tests.support import curve, distrl_in_process, words

COLUMNS = {"data.observation": ["Level", "Stage"], "data.action": "Valve", "data.reward": "Profit"}
COLUMNS |= {"data.episode": "Batch"}
BRIEF = {"runtime": "inline", "network.hidden": [32, 32], "stop.updates": 1000}
BRIEF |= {"learner.lr": {"start": 5e-3, "end": 1e-4, "steps": 1000}, "learner.device": "cpu"}
LEVEL, PROFIT = 5000, 1e4


def logs(episodes=400, seed=0, chance=0.3, is_continuous=False):
    """Two steps. To open the valve costs 1 at first and then pays 3, so the best value is 2 units.

    The controller opens it with that chance, and its second action makes no difference.
    """
    rng = np.random.default_rng(seed)
    opened = rng.beta(1, 2, (episodes, 2)) if is_continuous else rng.random((episodes, 2)) < chance
    level = np.column_stack([np.zeros(episodes), opened[:, 0]])
    profit = opened[:, :1] * [-1, 3] + rng.normal(0, 0.3, (episodes, 2))
    valve = 10 + 5 * opened if is_continuous else np.where(opened, "<open>", "shut")
    columns = {"Level": LEVEL * (1 + level + rng.normal(0, 0.02, level.shape)), "Valve": valve}
    columns |= {"Profit": PROFIT * profit, "Chance": np.where(opened, chance, 1 - chance)}
    columns |= {"Batch": np.arange(episodes).repeat(2), "Stage": np.tile(["a", "b"], episodes)}
    return pd.DataFrame({name: np.ravel(values) for name, values in columns.items()})


START = {"Level": LEVEL, "Stage": "a"}


def trained(preset, table, settings=None):
    own = BRIEF | COLUMNS | {"agent.gamma": 1} | (settings or {})
    return distrl.train(preset, own, data=table, progress=False)


@pytest.fixture(scope="module")
def run(tmp_path_factory):
    folder = tmp_path_factory.mktemp("logs")
    logs().to_csv(folder / "plant.csv", index=False)
    own = {"data.path": str(folder / "plant.csv"), "data.probability": "Chance"}
    return trained("iql", None, own | {"run_dir": folder / "run"})


def test_iql_finds_the_better_action_and_its_interval_holds_the_true_value(run):
    found = distrl.estimate(run.path)
    assert distrl.load_policy(run).act({"level": LEVEL, "STAGE": "a"}) == "<open>"
    assert found.low < 2 * PROFIT < found.high < found.low + 0.8 * PROFIT
    assert found.logged == pytest.approx(logs().Profit.sum() / 400)
    assert (found.verdict, found.supported) == ("better", 1)
    assert found.checks["doubly_robust"] == pytest.approx(2 * PROFIT, rel=0.15)
    assert found.checks["importance_sampling"] == pytest.approx(2 * PROFIT, rel=0.15)
    anew = distrl.estimate(run.path, run.path.parent / "plant.csv")
    assert anew.value == pytest.approx(found.value, rel=1e-4)
    assert (run.summary["updates"], run.summary["status"]) == (1000, "finished")


def test_the_command_and_the_report_give_the_verdict_and_the_differences(run):
    said = distrl_in_process("estimate", run.path).stdout
    assert said.startswith("The policy is better than the logged behaviour")
    write_report([str(run.path)], page := Path("report.html"))
    assert "&lt;open&gt;" in page.read_text()
    assert "<open>" in said
    logs(seed=1).to_parquet("new.parquet")
    found = json.loads(
        distrl_in_process("estimate", run.path, "--data", "new.parquet", "--json").stdout
    )
    assert found["low"] < 2 * PROFIT < found["high"]
    assert found["episodes"] > run.summary["estimate"]["episodes"]


def test_there_is_no_number_for_a_policy_that_the_logs_do_not_back(run):
    found = distrl.estimate(run.path, logs(seed=2, chance=0.005))
    assert (found.value, found.low, found.high, found.verdict) == (None, None, None, "unknown")
    assert found.supported <= 0.6


def test_logs_that_have_only_grown_are_not_taken_for_new_ones(run):
    grown = pd.concat(
        [pd.read_csv(run.path.parent / "plant.csv")[200:], logs(seed=5).eval("Batch = Batch + 400")]
    )
    with pytest.raises(InputError, match="rows that the policy has learned from"):
        distrl.estimate(run.path, grown)


def test_a_row_that_does_not_fit_the_policy_is_named(run):
    policy = distrl.load_policy(run)
    with pytest.raises(InputError, match="Stage is 'c', and the logs held only a, b"):
        policy.act(START | {"Stage": "c"})
    with pytest.raises(InputError, match="has no column Level"):
        policy.act({"Stage": "a"})


def test_onnx_acts_as_the_policy_and_describes_the_columns(run):
    policy, table = distrl.load_policy(run), logs(20, seed=3)
    export_onnx(policy, Path("a.onnx"))
    session = onnxruntime.InferenceSession("a.onnx")
    inputs = {"observation": np.float32(table[["Level"]])}
    inputs["categories"] = np.int64(table[["Stage"]] == "b")
    columns = json.loads(session.get_modelmeta().custom_metadata_map["distrl"])["columns"]
    names = [columns["action"][0]["values"][one] for one in session.run(["action"], inputs)[0]]
    assert names == policy.act_batch(table)


def test_bc_does_what_the_controller_mostly_does_and_is_said_to_be_worse():
    run = trained("bc", logs())
    assert distrl.load_policy(run).act(START) == "shut"
    found = run.summary["estimate"]
    assert found["low"] < 0 < found["high"]
    assert found["verdict"] == "worse"


@pytest.mark.parametrize(("name", "low", "high"), [("bc", 11.4, 11.9), ("iql", 13.3, 15)])
def test_a_continuous_action_is_in_the_tables_units_and_within_its_range(name, low, high):
    policy = distrl.load_policy(trained(name, table := logs(is_continuous=True)))
    assert low < policy.act(START) < high
    for level in (-1e9, 1e9):
        assert 10 <= policy.act(START | {"Level": level}) <= table.Valve.max() + 1e-5


class Costly(tiny.Match):
    """Every action costs, so one that was never tried looks best to Q-learning."""

    def __init__(self):
        super().__init__(
            spaces.Box(0, 1, (1,)), lambda x: np.float32([x]), spaces.Discrete(3), (0, 1)
        )

    def step(self, action):
        observation, reward, *rest = super().step(min(action, 1))
        return observation, reward - 10 if action < 2 else -100, *rest


def costly_logs():
    case, action = np.random.default_rng(0).integers(2, size=(2, 300))
    return pd.DataFrame({"x": case, "a": action, "r": (case == action) - 10, "e": range(300)})


IN_ENV = {"data.observation": "x", "data.action": "a", "data.reward": "r", "data.episode": "e"}


@pytest.mark.parametrize("name", ["bc", "iql"])
def test_an_action_that_the_logs_never_hold_is_never_chosen(name):
    run = distrl.train(name, BRIEF | IN_ENV, env=Costly, data=costly_logs(), progress=False)
    assert set(distrl.load_policy(run).act_batch(np.linspace(-50, 50, 500)[:, None])) <= {0, 1}
    assert name == "bc" or run.summary["best_score"] == -9


def test_dqn_goes_on_from_iql_with_a_share_of_the_logs(train):
    first = distrl.train("iql", BRIEF | IN_ENV, env=Costly, data=costly_logs(), progress=False)
    own = {"init_from": str(first.path), "data.share": 0.5, "network.hidden": [32, 32]}
    own |= {"eval.every_steps": 300, "stop.steps": 600}
    run = train(IN_ENV | own, Costly, data=costly_logs())
    assert curve(run, "eval/score") == [-9] * 3


def test_with_a_share_the_learner_learns_what_only_the_logs_hold(train):
    table = costly_logs().assign(x=0.5, r=lambda rows: 30.0 * rows.a)
    own = IN_ENV | {"data.share": 0.5, "stop.steps": 3000, "agent.reward_scale": 0.1}
    policy = distrl.load_policy(train(own, Costly, data=table))
    assert policy.value(np.float32([0.5])) == pytest.approx(30, abs=3)


def test_logs_in_a_share_are_of_one_step_and_end_the_warm_up(train):
    own = IN_ENV | {"data.share": 0.5, "agent.n_step": 3, "replay.warmup": 500, "stop.steps": 400}
    costly_logs().to_parquet("logs.parquet")
    own["data.path"] = "logs.parquet"
    assert train(own, Costly).summary["updates"] > 0
    plan = make_plan("dqn", own, Costly)
    assert [plan.shard(one, Path()).items.rule.n_step for one in (0, 1)] == [3, 1]


def test_sac_starts_with_the_actor_of_iql(train):
    export_replay(
        train({"env.id": "Pendulum-v1", "stop.steps": 600}, None, "sac").path,
        Path("a.parquet"),
        print,
    )
    own = {"env.id": "Pendulum-v1", "data.path": "a.parquet", "network.hidden": [32]}
    first = distrl.train("iql", BRIEF | own | {"stop.updates": 100}, progress=False)
    own |= {"init_from": str(first.path), "data.share": 0.5, "learner.lr": 0, "stop.steps": 100}
    second, seen = train(own, None, "sac"), np.random.default_rng(0).normal(size=(20, 3))
    actions = [distrl.load_policy(one).act_batch(seen) for one in (first, second)]
    np.testing.assert_allclose(*actions, atol=0.05)
    alone = distrl.train(
        "bc", BRIEF | {"data.path": "a.parquet", "data.reward": "reward"}, progress=False
    )
    assert distrl.load_policy(alone).act(seen[0]).shape == (1,)


def test_a_run_resumes_only_on_the_logs_that_it_began_with():
    logs(10).to_csv("a.csv")
    own = {"data.path": "a.csv", "stop.updates": 100, "run_dir": "run"}
    assert "too few episodes" in trained("iql", None, own).summary["estimate"]["why_no_value"]
    assert distrl.resume("run", {"stop.updates": 250}, progress=False).summary["updates"] == 250
    logs(10, seed=1).to_csv("a.csv")
    with pytest.raises(InputError, match="differ from those that this run has learned from"):
        distrl.resume("run", {"stop.updates": 400}, progress=False)


def test_check_shows_what_was_read():
    logs(50).to_csv("a.csv")
    said = distrl_in_process("check", "iql", "data.path=a.csv", *words(COLUMNS)).stdout
    assert "100 rows" in said
    assert "50: 50 end in a terminal row" in said
    assert f"shut: {(logs(50).Valve == 'shut').sum()} (" in said


@pytest.mark.parametrize(
    ("preset", "settings", "error"),
    [
        ("dqn", {}, "dqn must try its own actions"),
        ("iql", {"stop.steps": 5}, "In place of stop.steps, set stop.updates"),
        ("iql", {"data.path": None, "env.id": "CartPole-v1"}, "iql learns from logs"),
        ("dqn", {"data.share": 0.5}, "Set env.id"),
        ("iql", {"eval.baseline": "random"}, "is for episodes in an env"),
    ],
)
def test_settings_that_make_no_sense_with_logs_are_refused(preset, settings, error):
    logs(5).to_csv("a.csv")
    with pytest.raises(InputError, match=error):
        make_plan(preset, COLUMNS | {"data.path": "a.csv"} | settings)


def estimate_of(action, table, settings):
    """Of a policy that always takes that action."""

    class Always:
        def greedy(self, observation):
            return codec.actions.encode(np.full((len(observation["observation"]), 1), action))

    table.to_parquet("a.parquet")
    plan = make_plan("bc", settings | {"data.path": "a.parquet"})
    codec, gamma = plan.env.recipe.codec, plan.config.agent.gamma
    return Estimator(plan.data.split.held_out, codec, gamma).tested(Always(), False)


def test_an_outlier_does_not_back_the_actions_between_it_and_the_rest():
    action = np.append(np.random.default_rng(0).normal(1, 0.1, 999), 99)
    table = pd.DataFrame({"x": 0.0, "a": action, "r": action, "e": range(1000)})
    assert estimate_of(3, table, IN_ENV).supported == 0


def test_there_is_no_number_for_backed_actions_that_lead_out_of_the_logs():
    action = np.random.default_rng(0).integers(2, size=(200, 40))
    place = (2 * action - 1).cumsum(1) - (2 * action - 1)
    columns = {"x": place, "t": np.indices(action.shape)[1], "a": action, "r": place}
    table = pd.DataFrame({name: one.ravel() for name, one in columns.items()})
    found = estimate_of(
        1, table.assign(e=table.index // 40), IN_ENV | {"data.observation": ["x", "t"]}
    )
    assert (found.supported, found.value) == (1, None)
    assert "where they have nothing like it" in found.why_no_value


def test_logs_that_never_end_are_bootstrapped_alike_for_the_policy_and_the_behaviour():
    action = np.random.default_rng(0).integers(2, size=4000)
    table = pd.DataFrame({"x": np.roll(action, 1), "a": action, "r": 1.0 + action})
    own = IN_ENV | {"data.episode": None, "agent.gamma": 0.9}
    found = estimate_of(1, table, own)
    assert (found.value, found.logged) == pytest.approx((20, 15), rel=0.02)


@pytest.mark.slow
def test_it_trains_on_ray_and_ends_with_the_verdict():
    logs().to_csv("a.csv")
    own = BRIEF | COLUMNS | {"data.path": "a.csv", "runtime": "ray", "run_dir": "run"}
    said = distrl_in_process("train", "iql", *words(own))
    assert "The policy is better than the logged behaviour" in said.stdout + said.stderr
    assert "actor" not in {one["role"] for one in distrl.load_run("run").summary["processes"]}
    assert distrl.load_policy("run").act(START) == "<open>"


@pytest.mark.slow
def test_a_sweep_compares_its_runs_by_their_estimates():
    logs().to_csv("a.csv")
    own = words(BRIEF | COLUMNS | {"data.path": "a.csv"})
    done = distrl_in_process("sweep", "iql", *own, "agent.expectile=0.6,0.8", "--out", "out")
    assert done.returncode == 0, done.stderr
    scores = [
        distrl.load_run(one.parent).summary["best_score"]
        for one in Path("out").rglob("summary.json")
    ]
    assert scores == pytest.approx([2 * PROFIT] * 2, rel=0.2)
