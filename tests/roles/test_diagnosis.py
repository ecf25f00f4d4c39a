from pathlib import Path

import numpy as np
import pytest

import distrl
from distrl.config.settings import EvalSettings
from distrl.envs.stepping.records import Episode
from distrl.experiments.formatting import facts
from distrl.experiments.reports.report import write_report
from distrl.roles.coordinator.scores import MOST_INFO_KEYS, Scores
from distrl.roles.diagnosis import ValueBound
from distrl.roles.messages import EvaluationReport
from distrl.roles.weights import Weights
from tests import tiny


@pytest.mark.parametrize("every", [250, 2000])
def test_a_run_that_never_gets_a_reward_says_so_once(train, capsys, every):
    class Barren(tiny.Constant):
        def reward(self, action):
            return 0

    run = train(
        {"eval.every_steps": every, "stop.steps": 6000, "replay.samples_per_insert": 0.5}, Barren
    )
    (warning,) = capsys.readouterr().err.splitlines()
    assert "no better than a random policy, which scores 0." in warning
    assert warning.removeprefix("warning: ") in (run.path / "train.log").read_text()


def test_a_run_that_learns_says_nothing_and_shows_the_random_policys_score(train, capsys):
    class Pays(tiny.Constant):
        def reward(self, action):
            return action

    run = train(
        {"eval.every_steps": 200, "env.kwargs.length": 40, "agent.gamma": 0, "stop.steps": 3200},
        Pays,
    )
    assert capsys.readouterr().err == ""
    assert (random := run.summary["random_score"]) == pytest.approx(20, abs=3)
    assert facts(run.summary)["score"] == f"40 (best 40 ± 0, random {random:.4g})"
    write_report([str(run.path)], Path("report.html"))
    assert f">{random:.4g}<" in Path("report.html").read_text()


@pytest.mark.parametrize(("wins", "least", "most"), [(0.47, 0, 8), (0.3, 70, 100), (0.05, 95, 100)])
def test_a_noisy_lead_over_random_play_is_seldom_taken_for_none(wins, least, most):
    """As in Blackjack, where random play wins 30% of its games, and the best policy 47%."""
    rng, notes = np.random.default_rng(0), []

    def games(share):
        return [Episode(0, 2.0 * won - 1, 1, {}) for won in rng.random(10) < share]

    for _ in range(100):
        scores = Scores(EvalSettings(), (), 100, notes.append)
        for number in range(1, 31):
            job = scores.evaluation(Weights(number), 10_000 * number, None)
            random = games(0.3) if job.random_indices else []
            scores.evaluated(EvaluationReport(job, 0, episodes=games(wins), random_episodes=random))
    assert least <= len(notes) <= most


def test_values_past_what_the_rewards_allow_are_told_once():
    bound, reward, discount = ValueBound(), np.array([0, -2.0]), np.array([1, 0.99])
    assert bound.note(400, reward, discount) == ""
    assert "grown to -420, and its rewards allow 200" in bound.note(-420, reward / 2, discount)
    assert bound.note(9000, reward, discount) == ""


def test_a_learner_whose_values_run_away_says_so(train, capsys):
    class Greedy(distrl.agents.Dqn):
        def loss(self, error):
            return -error

    train({"agent.gamma": 0.5, "learner.lr": 0.1}, tiny.Noise, agent=Greedy)
    assert capsys.readouterr().err.count("the learner's values have grown to") == 1


def test_a_new_key_of_info_in_every_episode_costs_one_warning(train, capsys):
    class Chatty(tiny.Constant):
        def step(self, action):
            return *super().step(action)[:4], {f"order {self.np_random.integers(10**9)}": 1}

    run = train({"env.kwargs.length": 1, "stop.steps": 600}, Chatty)
    names = {name for name in run.metrics()["name"].to_pylist() if "order" in name}
    assert len(names) == MOST_INFO_KEYS
    assert capsys.readouterr().err.count("warning: info has had more than") == 1
