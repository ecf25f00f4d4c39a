import numpy as np
import pytest
import torch
from gymnasium import spaces

import distrl
from distrl.agents import Reinforce
from distrl.envs.spaces.actions import ContinuousActions, DiscreteActions
from distrl.envs.spaces.codec import Codec
from distrl.envs.spaces.parts import Part
from distrl.envs.stepping.records import Outcome
from distrl.errors import InputError
from distrl.networks.devices import as_tensors
from distrl.replay.chunk import ReturnRule
from distrl.replay.queued import EpisodeRows
from distrl.replay.writer import ChunkLayout, ChunkWriter
from tests import tiny
from tests.agents.making import builder_of
from tests.support import chunk_of, curve, run_inline

PULLS = 200_000
PAYS = np.array([1.0, 3.0, -2.0])
ROUNDS = {"agent.round_steps": 100, "learner.batch_size": 64}


def bandit_gradient(logits, acted_logits, actions=None, pay=PAYS.__getitem__, **settings):
    """The learner's gradient by the head's bias, after many pulls under `acted_logits`."""
    codec = Codec(
        (Part((), "vector", (1,), "float32"),), actions or DiscreteActions((), "int64", (0,), (3,))
    )
    network = {"hidden": [], "normalize": False}
    learner = {"batch_size": 70_000, "max_grad_norm": None, "lr": 0}
    agent = builder_of(Reinforce, codec, network, learner, **{"standardize": False} | settings)
    model, frames = agent.model(), {"observation": np.zeros((PULLS, 1), np.float32)}
    bias, on = model.module.network.head.bias, np.ones(PULLS, bool)
    bias.data[:] = torch.tensor(acted_logits)
    behaviour = agent.behaviour(model, PULLS, np.random.default_rng(0))
    action, columns = behaviour.act({"observation": frames["observation"][:, None]}, on)
    writer = ChunkWriter(ChunkLayout(None), PULLS, actor=0)
    writer.append(frames, action, columns, Outcome(on, pay(action), on, ~on, ~on, []))
    writer.append(frames, action, columns, Outcome(~on, np.zeros(PULLS), ~on, ~on, ~on, []))
    bias.data[:] = torch.tensor(logits)
    trainer = agent.trainer(model)
    for batch in trainer.batches(EpisodeRows([writer.flush()], agent.rule, 1), 0):
        trainer.update(batch, 0)
    gradients = trainer.module.optimizer.gradients
    return [-gradients[one].numpy() for one in (bias, *model.module.head.parameters())]


def softmax(logits):
    return np.exp(logits) / np.exp(logits).sum()


def test_at_lag_0_the_mean_gradient_is_the_exact_one():
    logits = [0.5, -0.5, 0.2]
    pi = softmax(logits)
    assert bandit_gradient(logits, logits)[0] == pytest.approx(pi * (PAYS - pi @ PAYS), abs=0.008)


def test_above_lag_0_it_is_the_expectation_under_truncated_weights():
    logits, acted = [0.5, -0.5, 0.2], [-1.0, 1.0, 0.0]
    pi, mu = softmax(logits), softmax(acted)
    expected = sum(mu[a] * min(1, pi[a] / mu[a]) * PAYS[a] * (np.eye(3)[a] - pi) for a in range(3))
    assert bandit_gradient(logits, acted, max_lag_rounds=1)[0] == pytest.approx(expected, abs=0.008)


def test_standardising_divides_it_by_the_returns_deviation():
    logits = [0.5, -0.5, 0.2]
    pi = softmax(logits)
    expected = pi * (PAYS - pi @ PAYS) / np.sqrt(pi @ (PAYS - pi @ PAYS) ** 2)
    assert bandit_gradient(logits, logits, standardize=True)[0] == pytest.approx(
        expected, abs=0.008
    )


def test_the_entropy_bonus_adds_the_entropys_gradient():
    logits = [1.5, -0.5, 0.2]
    pi = softmax(logits)
    found = bandit_gradient(logits, logits, pay=lambda action: 0.0 * action, entropy_bonus=2)[0]
    assert found == pytest.approx(-2 * pi * (np.log(pi) - pi @ np.log(pi)), abs=1e-4)


@pytest.mark.parametrize("lag", [0, 1])
def test_a_gaussian_policys_gradient_is_the_exact_one(lag):
    # The mean of −a² is −m² − σ², with m = tanh(b). By b that is −2m(1 − m²); by log σ, −2σ².
    bounds, bias = ContinuousActions((1,), "float32", (-1.0,), (1.0,)), [np.arctanh(0.3)]
    found = bandit_gradient(
        bias, bias, bounds, lambda a: -(a[:, 0] ** 2.0), initial_std=0.4, max_lag_rounds=lag
    )
    assert np.concatenate(found) == pytest.approx([-2 * 0.3 * (1 - 0.3**2), -0.32], abs=0.015)


def test_a_sparse_reward_reaches_the_first_step_and_no_other_episode():
    episodes = EpisodeRows([chunk_of([0, 0, 0, 8]), chunk_of([0, 4])], ReturnRule(0.5), 1)
    assert episodes.returns(np.full(8, 100.0))[episodes.stepped].tolist() == [1, 2, 4, 8, 2, 4]


@pytest.mark.parametrize(
    ("baseline", "value"), [(True, 10), (False, np.mean([(1 - 0.9**k) / 0.1 for k in range(1, 6)]))]
)
def test_only_a_baseline_bootstraps_truncated_episodes(train, baseline, value):
    settings = {
        "agent.baseline": baseline,
        "agent.gamma": 0.9,
        "agent.round_steps": 20,
        "stop.steps": 4000,
    }
    settings["learner.lr"] = {"start": 2e-2, "end": 0, "steps": 4000}
    assert curve(train(settings, tiny.Constant, "reinforce"), "learner/value")[-1] == pytest.approx(
        value, rel=0.03
    )


@pytest.mark.parametrize("reward", [0.0, 1e6 / 3])
def test_equal_rewards_in_one_step_episodes_change_nothing(tmp_path, reward):
    class Same(tiny.Constant):
        def reward(self, action):
            return reward

    before = []
    settings = ROUNDS | {"agent.entropy_bonus": 0, "env.kwargs.length": 1, "stop.steps": 300}
    system = run_inline(
        tmp_path,
        settings,
        Same,
        "reinforce",
        lambda s: before.append(s.learner.trainer.module.optimizer.values.clone()),
    )
    assert system.learner.updates == 3
    assert torch.equal(system.learner.trainer.module.optimizer.values, before[0])


@pytest.mark.parametrize(
    "env", [{"env.id": "CartPole-v1"}, {"env.id": f"{tiny.__file__}:Noise", "env.frame_stack": 3}]
)
def test_a_round_is_whole_episodes_played_by_the_very_policy_that_learns(tmp_path, env):
    rounds = []

    def watch(system):
        model, learn = system.learner.model, system.learner.trainer.batches

        def watched(episodes, env_steps):
            rows = episodes.stepped.nonzero()[0]
            observation, policy = as_tensors(episodes.observation(rows), "cpu"), model.module
            head = policy.head(policy.network(observation), observation)
            logs = head.log_prob(torch.tensor(episodes.action[rows]))
            acted = episodes.columns["extras/log_prob"][rows]
            assert logs.tolist() == pytest.approx(acted, abs=1e-5)
            assert np.array_equal(episodes.discounts[rows] == 0, ~episodes.stepped[rows + 1])
            rounds.append(len(rows))
            return learn(episodes, env_steps)

        system.learner.trainer.batches = watched

    settings = ROUNDS | env | {"actors.count": 2, "stop.steps": 900, "learner.lr": 1e-3}
    system = run_inline(tmp_path, settings, preset="reinforce", before=watch)
    assert min(rounds) >= 100
    assert sum(rounds) == system.coordinator.status().env_steps >= 900


def test_endless_episodes_are_truncated_at_the_cutoff(train):
    settings = ROUNDS | {"env.kwargs.lengths": [[-1]], "env.cutoff_steps": 40, "stop.steps": 300}
    assert set(curve(train(settings, tiny.Counter, "reinforce"), "train/length")) == {40}


def test_it_learns_under_masks_and_evaluation_does_not_sample(train):
    run = train(
        ROUNDS | {"env.kwargs.source": "info", "agent.entropy_bonus": 1}, tiny.Masked, "reinforce"
    )
    assert curve(run, "train/score")[-1] < 2.9
    assert set(distrl.evaluate(run, 50).returns) == {3}
    with pytest.raises(InputError, match="has no values"):
        distrl.load_policy(run).value(0, action_mask=[1, 1, 1, 0])


def test_it_learns_continuous_actions_within_their_bounds(train):
    bowl = {"low": [0, -5], "high": [1, 20], "best": [0.8, 0]}
    settings = ROUNDS | {"env.kwargs": bowl, "agent.baseline": True, "stop.steps": 8000}
    settings["learner.lr"] = {"start": 2e-3, "end": 0, "steps": 8000}
    settings["agent.initial_std"] = 0.15
    action = distrl.load_policy(train(settings, tiny.Bowl, "reinforce")).act(0)
    assert spaces.Box(np.float32(bowl["low"]), np.float32(bowl["high"])).contains(action)
    # It starts 0.3 off. Over seeds, it ends between 0.02 and 0.08 off.
    assert (action - bowl["best"]) / [1, 25] == pytest.approx([0, 0], abs=0.1)
