"""Memory, privileged observations, `info` in batches, and training to limits."""

import json
from pathlib import Path

import gymnasium as gym
import numpy as np
import onnxruntime
import pytest
import torch
from gymnasium.spaces import Box, Discrete

import distrl
from distrl.agent import Episodes, LearnerModule, Rollouts, Sequences, Transitions, gae
from distrl.agents import Ppo, PpoLagrangian, R2d2
from distrl.agents.ppo import PpoLearner
from distrl.agents.ppo_lagrangian import Multipliers
from distrl.policies.onnx_graph import export_onnx
from tests.support import ROOT

EXAMPLES = ROOT / "docs/examples"
GUSTS = {"env.id": f"{EXAMPLES}/gusts.py:Gusts", "env.privileged": ["wind"], "stop.steps": 300}
ROUNDS = {"agent.rollout_steps": 16, "agent.sequence_steps": 8, "agent.memory_size": 16}


class Cue(gym.Env):
    """Shows a cue, and pays for repeating it. With `cuts`, episodes are truncated at any time."""

    observation_space, action_space = Box(-1, 9, (2,)), Discrete(2)

    def __init__(self, delay=4, cuts=False):
        self.delay, self.cuts = delay, cuts

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        self.cue, self.time = self.np_random.integers(2), 0
        return np.float32([2 * self.cue - 1, 0]), {}

    def step(self, action):
        self.time += 1
        ends, is_cut = self.time > self.delay, self.cuts and self.np_random.random() < 0.2
        info = {"time": self.time} | ({"odd": 7} if self.time % 2 else {})
        return np.float32([0, self.time]), float(ends and action == self.cue), ends, is_cut, info


def test_gae_by_hand():
    ones, continues = torch.ones(3), torch.tensor([True, False, False])
    assert gae(ones, ones / 2, ones, 4 * ones, continues, 0.5).tolist() == [2.5, 2, 2]


@pytest.mark.parametrize("stack", [1, 2])
def test_the_learner_recomputes_what_the_actor_did_across_episodes_and_rounds(train, stack):
    gaps, cut = [], []

    class Checking(PpoLearner):
        def prepare(self, rollouts, progress):
            policy, stored = self.policy, rollouts._state["memory"].clone()
            targets = super().prepare(rollouts, progress)
            acted = rollouts.extras["log_prob"]
            gaps.append((rollouts.map(policy.log_prob) - acted).abs().max())
            for batch in rollouts._minibatches(targets, 2, 8):
                actions = policy.actions(policy.unrolled(batch), batch.observation)
                gaps.append((actions.log_prob(batch.action) - batch.extras["log_prob"]).abs().max())
            # The actor has seen the last observation of each episode that did not end the round.
            last = rollouts._steps[~rollouts.continues & (rollouts.discount > 0)] + 1
            cut.extend((rollouts._state["memory"][last] - stored[last]).abs().amax(1) < 1e-5)
            return targets

    class Checked(Ppo):
        def make_learner(self, policy):
            return Checking(self, policy)

    settings = ROUNDS | {"agent.recurrent": True, "agent.max_lag_rounds": 0, "stop.steps": 640}
    train(settings | {"env.frame_stack": stack}, lambda: Cue(cuts=True), "ppo", agent=Checked)
    assert len(gaps) > 30
    assert max(gaps) < 1e-5
    assert sum(cut) > len(cut) / 2


class CueInParts(Cue):
    """The cue is a picture, and the answer is one part of an action. Its 2 is never allowed."""

    observation_space = Box(0, 255, (10, 10, 1), np.uint8)
    action_space = gym.spaces.MultiDiscrete([3, 2])

    def reset(self, **options):
        return self.shown(super().reset(**options)[0])

    def step(self, action):
        assert action[0] != 2
        seen, *outcome, _ = super().step(action[0])
        picture, info = self.shown(seen)
        return picture, *outcome, info

    def shown(self, seen):
        mask = np.array([1, 1, 0, 1, 1], bool)
        return np.full((10, 10, 1), 120 + 120 * seen[0], np.uint8), {"action_mask": mask}


def test_a_memory_works_with_pictures_masks_and_actions_of_several_parts(train):
    settings = {"agent.recurrent": True, "stop.steps": 5000, "network.convolutions": [[4, 5, 5]]}
    run = train(ROUNDS | settings, env := lambda: CueInParts(2), "ppo")
    assert distrl.evaluate(run, 30, env=env).mean == 1


def test_with_a_memory_ppo_recalls_a_cue_and_so_does_its_export(train):
    run = train(ROUNDS | {"agent.recurrent": True, "stop.steps": 4000}, Cue, "ppo")
    assert distrl.evaluate(run, 30, env=Cue).mean == 1
    policy = distrl.load_policy(run, env=Cue, actions="sampled", seed=0)
    assert distrl.evaluate(policy, 30).mean > 0.8
    with pytest.raises(distrl.InputError, match="new_episode"):
        policy.act(np.zeros(2))
    export_onnx(policy, Path("cue.onnx"), str(run.path))
    session, memory = onnxruntime.InferenceSession("cue.onnx"), np.zeros((2, 16), np.float32)
    for time in range(5):
        seen = np.float32([[-1, 0], [1, 0]] if time == 0 else [[0, time]] * 2)
        action, memory, _ = session.run(None, {"observation": seen, "state.memory": memory})
    assert action.tolist() == [0, 1]
    about = json.loads(session.get_modelmeta().custom_metadata_map["distrl"])
    assert (about["run"], about["env_steps"]) == (run.path.name, run.summary["env_steps"])
    assert about["observation_ranges"] == {"observation": {"min": [-1, 0], "max": [1, 5]}}


@pytest.mark.parametrize("agent", ["ppo", "sac", "xqc", f"{EXAMPLES}/td3.py:Td3"])
def test_only_critics_see_what_is_privileged(train, agent):
    rounds = {"agent.rollout_steps": 16} if agent == "ppo" else {}
    policy = distrl.load_policy(train(GUSTS | rounds, preset=agent), actions="greedy")
    seen = [{"signal": [0.5, 0], "wind": [wind]} for wind in (-2, 2)]
    for one in seen:
        np.testing.assert_array_equal(policy.act(one), policy.act({"signal": [0.5, 0]}))
    if ":" not in agent:
        assert policy.value(seen[0]) < policy.value(seen[1])
    if agent == "sac":
        assert list(export_onnx(policy, Path("gusts.onnx"))) == ["signal", "action"]


@pytest.mark.parametrize(
    ("agent", "keys", "why"),
    [
        ("naf", ["wind"], "has none"),
        ("ppo", ["wnd"], "mean wind"),
        ("ppo", ["wind", "signal"], "nothing"),
    ],
)
def test_privileged_keys_that_cannot_work_are_refused(train, agent, keys, why):
    with pytest.raises(distrl.InputError, match=why):
        train(GUSTS | {"env.privileged": keys}, preset=agent)


@pytest.mark.parametrize(
    "kind",
    [
        Transitions(2, info=["time", "odd"]),
        Sequences(4, info=["time", "odd"]),
        Rollouts(8, info=["time", "odd"]),
        Episodes(20, info=["time", "odd"]),
    ],
)
def test_info_comes_back_with_its_step(train, kind):
    rows, totals = [], []

    class Reading(LearnerModule):
        def prepare(self, rollouts, progress):
            totals.extend(rollouts.episode_info["time"].tolist())
            return {}

        def update(self, batch, progress):
            seen = batch.observation() if callable(batch.observation) else batch.observation
            found = [seen["observation"][..., 0, 1], batch.info["time"], batch.info["odd"]]
            rows.extend(torch.stack(found, -1)[getattr(batch, "stepped", ...)].tolist())

    class Reader(R2d2):
        def data(self):
            return kind

        def make_learner(self, policy):
            return Reading(policy)

    train({"stop.steps": 300}, Cue, "r2d2", agent=Reader)
    assert set(map(tuple, rows)) == {(0, 1, 7), (1, 2, 0), (2, 3, 7), (3, 4, 0), (4, 5, 7)}
    assert set(totals) == ({15} if isinstance(kind, Rollouts) else set())


class Empty(gym.Env):
    """A store with nothing in it: filling costs, and all else is clipped to nothing."""

    observation_space = Box(-1, 1, (1,))
    action_space = gym.spaces.Tuple([Discrete(3), Box(-1, 1, (1,))])

    def reset(self, *, seed=None, options=None):
        return np.float32([0]), {}

    def step(self, action):
        return np.float32([0]), float(action[0] - max(action[1][0], 0)), True, False, {}


def test_the_mean_penalty_keeps_ppo_at_the_edge_of_what_is_clipped(train):
    settings = {"stop.steps": 6000, "agent.initial_std": 0.2, "agent.rollout_steps": 64}
    (_, [free]), (choice, [drawn]) = (
        distrl.load_policy(
            train(settings | {"agent.mean_penalty": weight}, Empty, "ppo"), last=True
        ).act([0])
        for weight in (0, 0.5)
    )
    assert free < -0.4 < drawn < 0
    assert choice == 2


def test_a_multiplier_by_hand_whatever_the_unit():
    multipliers = Multipliers(3, PpoLagrangian.Settings(name="", margin=0))
    multipliers.follow(torch.tensor([15, 0.015, 1]), torch.tensor([10, 0.01, 2]))
    assert multipliers.values.tolist() == pytest.approx([0.05 + 2 * 0.15] * 2 + [0])


@pytest.mark.slow
def test_ppo_lagrangian_finds_the_best_policy_within_a_limit():
    settings = {"env.id": f"{EXAMPLES}/offers.py:Offers", "env.summed_info": ["fuel"]}
    settings |= {"env.kwargs.fuel": 1000, "eval.at_most.fuel": 5000, "stop.steps": 150_000}
    run = distrl.train("ppo-lagrangian", settings | {"runtime": "inline"}, progress=False)
    result = distrl.evaluate(run, 1000)
    assert result.info["fuel"] < 1.05 * 5000
    assert result.mean > 0.9 * 4.375
