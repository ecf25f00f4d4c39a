"""`agent.reward_scale=auto`."""

import numpy as np
import pytest
import safetensors.numpy

import distrl
from distrl.replay.reward_scale import BUFFER, RewardScale
from tests import tiny
from tests.support import curve

OPEN = RewardScale(is_chosen=False)
GOING = np.full(4, 0.9)


def paying(env, factor=1.0, constant=0.0):
    def make():
        return tiny.gym.wrappers.TransformReward(env(), lambda reward: factor * reward + constant)

    return make


def stored_scale(run):
    return safetensors.numpy.load_file(run.path / "last.safetensors")[BUFFER].tolist()


def test_the_median_reward_becomes_one_and_zeros_do_not_count():
    assert OPEN.fitted(np.array([0, 0.5, -4, 2]), GOING, 1) == (0.5, 0, True)
    assert OPEN.fitted(np.zeros(4), GOING, 1) == OPEN
    assert OPEN.fitted(np.full(4, -8), GOING, 1) == (1 / 8, 0, True)


def test_only_a_far_larger_reward_changes_it():
    scale = RewardScale(2.0)
    assert scale.fitted(np.array([0, 1, 1, 400]), GOING, 1) == scale
    assert scale.fitted(np.array([0, 1, 1, 5000]), GOING, 1).factor == 100 / 5000


def test_a_large_constant_goes_into_the_offset_of_values():
    scale = OPEN.fitted(np.array([-1001, -999] * 2), GOING, 1)
    assert scale.offset == pytest.approx(-9980)
    assert scale.rewards(np.array([-1001, -999]), GOING[:2]) == pytest.approx([-1.5, -0.5])


@pytest.mark.parametrize("preset", ["dqn", "naf", "reinforce", "nec", "mfec"])
def test_the_unit_of_reward_changes_nothing_but_the_unit_of_values(train, preset):
    # Powers of two, so that not even the rounding differs.
    env, settings = tiny.Bowl if preset == "naf" else tiny.three_doors, {"stop.steps": 400}
    settings |= {"agent.baseline": True, "agent.round_steps": 50} if preset == "reinforce" else {}
    small, large = (train(settings, paying(env, factor), preset) for factor in (2**-10, 2**13))
    assert curve(large, "train/score") == [2**23 * one for one in curve(small, "train/score")]
    if preset != "mfec":
        assert curve(large, "learner/loss") == pytest.approx(curve(small, "learner/loss"))
    if preset != "reinforce":
        first, second = (distrl.load_policy(run).value(1) for run in (small, large))
        assert second == pytest.approx(2**23 * first)


class Exit(tiny.Constant):
    """Action 1 ends the episode at a cost of 10,000, and waiting costs 3,000 or so a step."""

    def step(self, action):
        reward = -10_000 if action else -3000 + self.np_random.normal()
        observation, _, _, truncated, info = super().step(action)
        return observation, reward, bool(action), truncated, info


class Rent(tiny.Constant):
    def reward(self, action):
        return -50_000 + 10.0 * action


@pytest.mark.parametrize(
    ("env", "values"), [(Exit, [-12_000, -10_000]), (Rent, [-499_910, -499_900])]
)
def test_values_are_the_envs_own_under_a_large_cost_whether_or_not_episodes_end(train, env, values):
    settings = {"agent.gamma": 0.9, "agent.n_step": 1, "agent.tau": 0.2, "stop.steps": 2000}
    settings["learner.lr"] = {"start": 1e-2, "end": 1e-4, "steps": 2000}
    q = distrl.load_policy(train(settings, env)).q_values(np.ones(3))
    assert q == pytest.approx(values, abs=0.2 * (values[1] - values[0]))


def test_it_waits_for_the_first_reward_and_is_kept_by_a_resume_and_by_init_from(train):
    class Late(tiny.Constant):
        pay = 0.0

        def reward(self, action):
            return self.pay

    run = train({"stop.steps": 200, "agent.n_step": 1}, Late)
    assert stored_scale(run) == [1, 0, False]
    for Late.pay, steps in ((0.004, 400), (0.1, 600)):
        distrl.resume(run, {"stop.steps": steps}, env=Late, progress=False)
        assert stored_scale(run) == pytest.approx([250, 0, 1])
    assert (run.path / "train.log").read_text().count("rewards are scaled by 250,") == 1
    assert stored_scale(train({"stop.steps": 200, "init_from": run.path}, Late)) == stored_scale(
        run
    )
    fixed = train({"stop.steps": 100, "agent.reward_scale": 0.5}, Late)
    assert stored_scale(train({"stop.steps": 200, "init_from": fixed.path}, Late)) == [0.5, 0, True]
