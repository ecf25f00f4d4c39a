"""Cases, baselines, limits and traces, in runs and in `distrl eval`."""

import csv
import json
import re
from pathlib import Path

import gymnasium as gym
import numpy as np
import pyarrow.parquet as pq
import pytest

import distrl
from distrl.config.settings import EvalSettings
from distrl.envs.stepping.records import Episode
from distrl.experiments.formatting import closing_lines, facts
from distrl.experiments.reports.report import write_report
from distrl.roles.tally import Tally
from tests.support import curve, distrl_command

SHOP = """
import gymnasium as gym
import numpy as np

class Shop(gym.Env):
    observation_space = gym.spaces.Box(0, 3, (1,))
    action_space = gym.spaces.Discrete(2)

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        self.day, self.time = options["day"] if options else self.np_random.integers(3), 0
        return np.zeros(1, np.float32), {}

    def step(self, action):
        self.time += 1
        info = {"day": self.day, "cost": 2 * action}
        return np.float32([self.time]), self.day / 10 + action, self.time == 3, False, info

class Idle(gym.ActionWrapper):
    def action(self, action):
        return 0

class Busy(gym.ActionWrapper):
    def action(self, action):
        return 1

def first_only(observation):
    return int(observation[0] == 0)

def illegal_at_times(observation):
    return 0 if np.random.random() < 0.8 else "no number"

def never(observation):
    return 0
"""
DAYS = [{"day": day} for day in (1, 2, 4, 8, 9, 10, 11, 12)]
RUN = {"env.id": "shop.py:Shop", "eval.every_steps": 500, "env.summed_info": ["cost"]}


@pytest.fixture(autouse=True)
def shop():
    Path("shop.py").write_text(SHOP)


def always(observation):
    return 1


def test_each_case_is_played_once_by_the_policy_and_by_the_baseline():
    result = distrl.evaluate(
        always, env="shop.py:Shop", cases=DAYS[:3], baseline="shop.py:first_only", trace="t.csv"
    )
    assert [one["day"] for one in result.infos] == [1, 2, 4]
    assert result.returns == pytest.approx([3.3, 3.6, 4.2])
    assert (result.gain, result.gain_stderr, result.wins) == pytest.approx((2, 0, 1))
    assert result.info_stderr["day"] == pytest.approx(np.std([1, 2, 4], ddof=1) / 3**0.5)
    rows = list(csv.DictReader(Path("t.csv").read_text().splitlines()))
    assert [row["action"] for row in rows] == list("111" * 3 + "100" * 3)
    wanted = {"played_by": "policy", "episode": "0", "step": "2", "observation": "2"}
    assert rows[2].items() >= (wanted | {"reward": "1.1", "terminated": "true"}).items()


def test_a_gain_is_positive_where_the_policy_is_better_also_if_less_is():
    overrides = {"eval.metric": "cost", "eval.mode": "min", "env.summed_info": ["cost"]}
    result = distrl.evaluate(
        always, 4, env="shop.py:Shop", overrides=overrides, baseline="shop.py:first_only"
    )
    assert (result.baseline_score, result.gain, result.wins) == (2, -4, 0)


@pytest.mark.parametrize("text", ["- day: 1\r\n- day: 4\r\n", '\ufeff[{"day": 1}, {"day": 4}]'])
def test_cases_come_from_a_file(text):
    Path("days.txt").write_text(text)
    result = distrl.evaluate(always, env="shop.py:Shop", cases=Path("days.txt"))
    assert [one["day"] for one in result.infos] == [1, 4]


@pytest.mark.parametrize("text", ["day\n1\n4\n", "[1, 4]", "[]", "day: 1"])
def test_a_file_that_is_no_list_of_options_is_refused(text):
    Path("days.txt").write_text(text)
    with pytest.raises(distrl.InputError, match=r"days.txt should hold a list of options"):
        distrl.evaluate(always, env="shop.py:Shop", cases="days.txt")


@pytest.mark.parametrize("runtime", ["inline", pytest.param("ray", marks=pytest.mark.slow)])
def test_a_run_says_everywhere_that_it_beats_its_baseline(train, runtime):
    Path("days.json").write_text(json.dumps(DAYS))
    own = {"eval.cases": "days.json", "eval.baseline": "shop.py:first_only", "runtime": runtime}
    run = train(RUN | own)
    Path("days.json").unlink()
    assert (run.summary["gain"], run.summary["wins"]) == pytest.approx((2, 1))
    assert curve(run, "eval/day")[0] == np.mean([one["day"] for one in DAYS])
    assert curve(run, "baseline/gain")[-1] == pytest.approx(2)
    said = "\n".join(closing_lines(run.path, run.summary))
    write_report([str(run.path)], Path("report.html"))
    page = Path("report.html").read_text()
    for text in (said, page, facts(run.summary)["baseline"]):
        assert re.search(r"beats the baseline \(3.13.\) by 2 ± 0, which is beyond noise", text)
    assert "on the 8 cases that chose it" in said
    assert "actions hardly vary" in said
    assert "beside the baseline's" in page
    steps = pq.read_table(run.path / "episode.parquet").to_pydict()
    assert steps["action"] == [1, 1, 1, 1, 0, 0]
    assert distrl.evaluate(run).gain == pytest.approx(2)
    assert distrl.evaluate(run.path / "best.safetensors", env="shop.py:Shop").gain is None
    assert distrl.evaluate(always, env="shop.py:Shop", baseline=run).gain == 0


@pytest.mark.slow
def test_the_command_takes_other_cases_and_another_baseline(train):
    run = train(RUN | {"eval.cases": DAYS, "eval.baseline": "shop.py:first_only"})
    cases = "eval.cases=[{day: 20}, {day: 30}, {day: 40}]"
    done = distrl_command("eval", run.path, cases, "--baseline", "shop.py:never")
    assert "score 12 ± " in done.stdout
    assert "beats the baseline (9) by 3 ± 0," in done.stdout


def test_a_baseline_that_cannot_play_is_refused_before_the_run(train):
    other = train({"env.id": "CartPole-v1", "stop.steps": 100})
    for baseline, why in ((str(other.path), "other spaces"), ("shop.py:nevr", "never")):
        with pytest.raises(distrl.InputError, match=why):
            train(RUN | {"eval.baseline": baseline})


def test_within_the_limits_beats_any_score_and_else_the_least_excess_wins():
    tally = Tally(EvalSettings(at_most={"a": 10, "b": 0.1}), ["a", "b"])
    played = [(1, 10, 0), (2, 5, 0.1), (50, 12, 0), (99, 0, 0.15), (0, 11, 0)]
    scores = [tally.score([Episode(0, x, 1, {"a": a, "b": b})]) for x, a, b in played]
    ranked = sorted(scores, key=lambda score: score.merit(1), reverse=True)
    assert [score.mean for score in ranked] == [2, 1, 0, 50, 99]
    assert [score.reaches(1, 1) for score in scores] == [True, True, False, False, False]


def test_a_run_over_its_limits_says_so_first_and_loses_the_report(train):
    over = train(
        RUN
        | {
            "eval.at_most.cost": 1,
            "stop.score": 0,
            "env.wrappers": ["shop.py:Busy"],
            "run_dir": "runs/over",
        }
    )
    assert over.summary["stop_reason"] == "stop.steps"
    assert closing_lines(over.path, over.summary)[0].startswith(
        "The run never met its limits: cost"
    )
    idle = {"env.wrappers": ["shop.py:Idle"], "eval.at_most.cost": 1, "run_dir": "runs/within"}
    within = train(RUN | idle)
    assert within.summary["best_score"] < over.summary["best_score"]
    write_report(["runs"], Path("report.html"))
    assert "best seed is <code>runs/within/" in Path("report.html").read_text()


def test_episodes_in_which_the_baseline_makes_the_env_raise_are_no_lead():
    result = distrl.evaluate(
        lambda _: 0, 20, env="shop.py:Shop", baseline="shop.py:illegal_at_times"
    )
    assert (result.gain, result.failed_episodes) == (0, 0)
    assert 0 < result.baseline_failed_episodes < 20


def test_a_limit_on_a_key_that_never_came_is_not_called_kept(train, capsys):
    own = {"env.summed_info": ["cost", "cost2"], "eval.at_most": {"cost": 9, "cost2": 1}}
    run = train(RUN | own)
    assert "Its limits: cost is 6, within its limit of 9; no episode gave cost2." in closing_lines(
        run.path, run.summary
    )
    assert "limits cost2, which no episode's info has held" in capsys.readouterr().err


def test_an_env_that_ignores_its_cases_is_named(capsys):
    class Deaf(gym.Wrapper):
        def reset(self, *, seed=None, options=None):
            return self.env.reset(seed=seed)

    distrl.evaluate(always, env="shop.py:Shop", cases=DAYS)
    assert capsys.readouterr().err == ""
    distrl.evaluate(always, env=lambda: Deaf(gym.make("CartPole-v1")), cases=DAYS)
    assert "does not read its options" in capsys.readouterr().err


def test_a_resume_with_other_costs_is_refused_and_changes_nothing(train):
    run = train(RUN | {"eval.at_most.cost": 3, "stop.steps": 600}, preset="ppo-lagrangian")
    before = (run.path / "config.yaml").read_text()
    with pytest.raises(distrl.InputError, match="has learned from the keys"):
        distrl.resume(run.path, {"eval.at_most.fuel": 1, "env.summed_info": ["cost", "fuel"]})
    assert (run.path / "config.yaml").read_text() == before
    assert (run.path / "best.safetensors").exists()


def test_a_limited_key_that_comes_early_must_be_summed(train):
    with pytest.raises(distrl.InputError, match=r"env.summed_info=\[cost\]"):
        train({"env.id": "shop.py:Shop", "eval.at_most.cost": 1})
    with pytest.raises(distrl.InputError, match="Did you mean cost"):
        train(RUN | {"eval.at_most.cots": 1})


@pytest.mark.parametrize(
    ("rule", "remark"),
    [(lambda _: [2], "sit at a bound"), (lambda _: [0.3], "hardly vary"), (lambda x: x[:1], "")],
)
def test_actions_that_do_nothing_are_named(rule, remark):
    result = distrl.evaluate(rule, 2, env=lambda: gym.make("Pendulum-v1"))
    assert remark in result.remark
    assert bool(remark) == bool(result.remark)
