import numpy as np

import distrl
from tests import tiny
from tests.support import curve


def test_long_episodes_count_as_much_as_short_ones(train):
    run = train({"env.kwargs.longest": 50, "stop.steps": 100}, tiny.Noise)
    assert distrl.evaluate(run, 4).lengths == distrl.evaluate(run, 40).lengths[:4]


def test_an_env_with_no_time_limit_is_cut_off_in_evaluation_only(train):
    settings = {"env.cutoff_steps": 30, "eval.every_steps": 500, "env.kwargs": {"lengths": [[-1]]}}
    run = train(settings, tiny.Counter)
    assert set(curve(run, "eval/length")) == {30}
    assert run.summary["episodes"] == 0
    assert distrl.evaluate(run, 2).lengths == [30, 30]


def test_evaluation_is_greedy_unless_given_an_epsilon(train):
    settings = {"agent.epsilon": 1, "eval.every_steps": 1500, "eval.episodes": 600}
    assert train(settings, tiny.three_doors).summary["score"] == 1
    noisy = train(settings | {"eval.epsilon": 0.6}, tiny.three_doors).summary["score"]
    assert np.isclose(noisy, 0.6, atol=0.06)
