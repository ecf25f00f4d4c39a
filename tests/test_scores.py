"""A score is what the policy would really earn, or it says how it falls short of that."""

import math
import signal
from pathlib import Path

import numpy as np
import onnxruntime
import pytest

import distrl
from distrl.config.settings import EvalSettings
from distrl.envs.stepping.records import Episode
from distrl.errors import InputError
from distrl.experiments import formatting
from distrl.experiments.reports import groups, ranking
from distrl.policies.onnx_graph import export_onnx
from distrl.roles.tally import Tally
from distrl.runtime.plan import make_plan
from tests import quirks, tiny
from tests.support import QUICK, curve, distrl_in_process

BRIEF = {"stop.steps": 300, "eval.every_steps": 60, "agent.gamma": 0.5}
PPO = {"agent.rollout_steps": 16, "stop.steps": 600, "eval.every_steps": 300}


def test_the_best_score_and_the_curve_are_unbiased_and_the_error_covers_the_truth(train):
    settings = BRIEF | {"stop.steps": 128, "eval.every_steps": 32, "actors.sync_every_steps": 32}
    runs = [train(settings | {"seed": seed}, quirks.Lottery) for seed in range(40)]
    best, error = np.array([(r.summary["best_score"], r.summary["best_stderr"]) for r in runs]).T
    logged = np.array([np.mean(curve(run, "eval/score")) for run in runs])
    for means in (best, logged):
        assert abs(means.mean()) < 3 * means.std(ddof=1) / math.sqrt(40)
    assert (abs(best) < 2 * error).sum() >= 33
    assert min(run.summary["best_episodes"] for run in runs) >= 10
    assert all(len(set(curve(run, "eval/score"))) == 1 for run in runs), "noise is not learning"


def test_policies_are_compared_on_the_same_episodes_within_a_run_and_among_runs(train):
    def run(seed, lr):
        settings = BRIEF | {"seed": seed, "learner.lr": lr, "agent.gamma": 0, "eval.episodes": 30}
        shown = {"env.id": f"{quirks.__file__}:Weather", "run_dir": f"all/{lr}-{seed}"}
        return train(settings | shown)

    runs = {str(one.path): one for one in (run(s, lr) for s in range(3) for lr in (0, 0.003))}
    skill = {path: distrl.evaluate(path, 200, env=quirks.Lamp).mean for path in runs}
    (verdict,) = ranking.verdicts(ranking.ranked(groups.grouped(groups.find_runs(["all"]))))
    rivals = [skill[str(one.path.absolute())] for one in verdict.winner.runs]
    assert skill[str(Path(verdict.policy).parent.absolute())] == max(rivals)
    shared = np.array([one.summary["shared_scores"] for one in runs.values()])
    assert np.ptp(shared, axis=0).max() == pytest.approx(1)


def test_a_lucky_evaluation_neither_stops_the_run_nor_is_its_best_score(train):
    settings = BRIEF | {"eval.episodes": 1, "stop.steps": 128}
    lucky, seed = max(
        (train(settings | {"seed": i}, quirks.Lottery).summary["score"], i) for i in range(12)
    )
    summary = train(settings | {"seed": seed, "stop.score": lucky}, quirks.Lottery).summary
    assert (summary["score"], summary["stop_reason"]) == (lucky, "stop.steps")
    assert summary["best_score"] != lucky


def test_a_stop_by_a_signal_leaves_the_best_score_provisional(train):
    def interrupt(event):
        if event.env_steps == 120:
            signal.raise_signal(signal.SIGINT)

    run = train(BRIEF, quirks.Lamp, on_eval=interrupt)
    assert (run.summary["status"], run.summary["best_is_provisional"]) == ("interrupted", True)
    assert "(provisional)" in formatting.closing_lines(run.path, run.summary)[0]
    assert not distrl.resume(run, progress=False).summary["best_is_provisional"]
    stopped = train(BRIEF, quirks.Lamp, on_eval=lambda event: False).summary
    assert (stopped["stop_reason"], stopped["best_is_provisional"]) == ("callback", False)


@pytest.mark.parametrize("env", [quirks.Lottery, quirks.Diary, quirks.Dice])
def test_an_episode_depends_on_the_seed_and_its_index_alone(train, env):
    many, one = (train({"stop.steps": 8, "actors.envs_each": count}, env) for count in (7, 1))
    returns = distrl.evaluate(many, 21).returns
    assert len(set(returns)) == 21
    assert distrl.evaluate(one, 21).returns == returns
    assert distrl.evaluate(many, 5).returns == returns[:5]
    assert distrl.evaluate(lambda _: 0, 21, env=env).returns == returns


def test_a_video_shows_the_episodes_that_are_scored(train):
    run = train({"env.id": "CartPole-v1", "stop.steps": 8})
    assert distrl.evaluate(run, 3, video="a.mp4").returns == distrl.evaluate(run, 3).returns


def test_an_env_that_goes_through_its_cases_gives_each_evaluation_the_same_ones(train):
    run = train(BRIEF | {"eval.episodes": 21}, quirks.Diary)
    assert (set(curve(run, "eval/score")), run.summary["best_score"]) == ({10}, 10)
    assert set(curve(train(BRIEF, quirks.Diary), "eval/score")) == {4.5}


class SlowStart(quirks.Diary):
    def reward(self, action):
        return self.page * (self.page > 3)


class TornPages(quirks.Diary):
    def reset(self, **options):
        first = super().reset(**options)
        assert self.page != 9
        return first

    def reward(self, action):
        assert self.page != 5
        return self.page


@pytest.mark.parametrize(("env", "lost"), [(SlowStart, range(4)), (TornPages, (5, 9))])
def test_each_case_is_played_once_though_the_first_are_alike_or_some_raise(train, env, lost):
    expected, settings = [page * (page not in lost) for page in range(21)], {"eval.episodes": 21}
    run = train(BRIEF | settings, env)
    assert run.summary["score"] == np.mean(expected)
    assert (
        distrl.evaluate(run, 21).returns
        == distrl.evaluate(lambda _: 0, 21, env=env).returns
        == expected
    )


def test_a_vector_env_that_ignores_the_seed_and_takes_its_size_unnamed(train):
    plan = make_plan("dqn", QUICK, quirks.Pool)
    assert (plan.coordinator.envs_each, plan.env.recipe.source.vector_size) == (4, None)
    assert len(set(distrl.evaluate(train({"stop.steps": 8}, quirks.Pool), 8).returns)) == 8


def test_evaluation_waits_for_episodes_as_long_as_training_has_seen(train):
    settings = {"env.cutoff_steps": 100, "eval.every_steps": 400, "eval.episodes": 2}
    run = train(settings | {"stop.steps": 400}, quirks.Invoice)
    assert "Best score: 100 ± 0 (over the first 100 steps)" in closing(run)
    assert "(over the first 100 steps)" in distrl_in_process("eval", run.path).stdout
    distrl.resume(run, {"stop.steps": 1200}, progress=False)
    assert (run.summary["best_score"], run.summary["best_cutoff_steps"]) == (-851, None)
    result = distrl.evaluate(run.path / "best.safetensors", 2, trust_code=True)
    assert (result.mean, result.cutoff_steps) == (-851, None)


def closing(run):
    return formatting.closing_lines(run.path, run.summary)[0]


def test_an_episode_that_raises_twice_counts_with_what_it_had(train):
    run = train(BRIEF | {"stop.score": -100, "eval.episodes": 30}, quirks.Solver)
    summary, result = run.summary, distrl.evaluate(run, 30)
    assert summary["stop_reason"] == "stop.steps"
    assert summary["best_score"] == pytest.approx(5 - 11 * summary["best_failed_episodes"] / 30)
    assert f"the env raised in {summary['best_failed_episodes']} episodes" in closing(run)
    assert (set(result.returns), result.returns.count(-6)) == ({5, -6}, result.failed_episodes)
    assert distrl.evaluate(lambda _: 0, 30, env=quirks.Solver).returns == result.returns


def played(*infos, failed=0):
    return [Episode(0, 0.0, 1, info, index < failed) for index, info in enumerate(infos)]


def test_what_a_missing_key_counts_as():
    tally = Tally(EvalSettings(), summed=["cost"])
    known = tally.known(played({"won": 1, "cost": 8, "arrival": 6}, {}))
    assert [known[key] for key in ("won", "cost", "arrival")] == [[1, 0], [8, 0], [6]]
    filled = Tally(EvalSettings(metric="arrival", missing=20))
    assert filled.score(played({"arrival": 6}, {})).mean == 13


def test_fewer_failures_win_and_then_fewer_missing_metrics():
    tally = Tally(EvalSettings(metric="arrival", mode="min"))
    slow, fast = {"arrival": 9}, {"arrival": 2}
    order = played(fast, fast, failed=1), played(fast, {}), played(slow, slow), played(fast, slow)
    assert (merits := tally.merits(*order)) == sorted(set(merits))
    assert [tally.score(one).reaches(50, -1) for one in order] == [False, False, True, True]


def test_failing_to_arrive_is_not_the_best_arrival_time(train):
    settings = {"eval.metric": "arrival", "eval.mode": "min", "stop.score": 5, "stop.steps": 2000}
    run = train(BRIEF | settings, quirks.Courier)
    assert (run.summary["stop_reason"], run.summary["best_score"]) == ("stop.score", 4)
    assert distrl.evaluate(run).info == {"arrival": 4, "arrived": 1}
    assert min(curve(run, "eval/arrival")) >= 4


@pytest.mark.parametrize("name", ["ppo", "reinforce"])
def test_a_policy_samples_where_only_mixing_works(train, name):
    rounds = PPO if name == "ppo" else {"agent.round_steps": 100, "eval.every_steps": 500}
    run = train(rounds, quirks.Turnstile, name)
    assert run.summary["best_score"] > -5
    assert "That policy samples" in closing(run)
    assert distrl.evaluate(run, 30).returns[:7] == distrl.evaluate(run, 7).returns
    assert distrl.evaluate(distrl.load_policy(run, actions="greedy")).mean == -30
    policy, seen = distrl.load_policy(run, seed=1), np.zeros((2000, 2), np.float32)
    chances, drawn = policy.probabilities(seen[0]), policy.act_batch(seen)
    assert drawn.mean() == pytest.approx(chances[1], abs=0.04)
    assert (distrl.load_policy(run, seed=1).act_batch(seen) == drawn).all()
    export_onnx(policy, Path("mixed.onnx"))
    outputs = onnxruntime.InferenceSession("mixed.onnx").run(
        ["probabilities"], {"observation": seen}
    )
    np.testing.assert_allclose(outputs[0][0], chances, atol=1e-5)


def test_the_mode_stays_unless_sampling_is_clearly_better_or_is_asked_for(train):
    for env in (quirks.Lamp, quirks.Lottery):
        assert train(PPO, env, "ppo").summary["best_actions"] == "greedy"
    run = train(
        PPO | {"eval.actions": "sampled"}, lambda: tiny.Bowl(low=(0, 0), high=(4, 8)), "ppo"
    )
    export_onnx(policy := distrl.load_policy(run, seed=0), Path("bowl.onnx"))
    session = onnxruntime.InferenceSession("bowl.onnx")
    mean, std = session.run(["mean", "std"], {"observation": np.zeros(1, int)})
    expected = np.random.default_rng(0).normal(mean, std, (4000, 2)).clip(0, [4, 8])
    np.testing.assert_allclose(policy.act_batch(np.zeros(4000, int)), expected, atol=1e-3)
    with pytest.raises(InputError, match="dqn has no distribution"):
        train({"eval.actions": "sampled"}, quirks.Lamp)


@pytest.mark.parametrize("name", ["mfec", "nec", "sac"])
def test_the_best_policy_of_any_agent_competes_after_a_resume(train, name):
    env = tiny.Bowl if name == "sac" else tiny.three_doors
    run = train({"stop.steps": 600, "eval.every_steps": 300}, env, name)
    before = np.mean(run.summary["shared_scores"][:10])
    distrl.resume(run, {"stop.steps": 900, "learner.lr": 0.5}, progress=False)
    assert np.mean(run.summary["shared_scores"][:10]) >= before
