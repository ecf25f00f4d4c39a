import numpy as np
import pytest
import torch

import distrl
from distrl.agent import Position
from distrl.agents import Naf
from distrl.agents.naf import naf_q
from distrl.errors import InputError
from distrl.replay.chunk import Q_TAKEN
from tests import tiny
from tests.agents.making import bounded, builder_of, make_batch
from tests.support import curve

SETTLE = {
    "agent.noise_scale": 0.6,
    "stop.steps": 6000,
    "learner.lr": {"start": 1e-2, "end": 1e-4, "steps": 6000},
}


def make_agent(actions=2, **settings):
    return builder_of(Naf, bounded(actions), {"hidden": [16, 20]}, **settings)


def test_q_by_hand_takes_the_matrix_product():
    lower, mean = torch.tensor([[[1.0, 0.0], [2.0, 3.0]]]), torch.tensor([[0.5, 0.0]])
    # L·Lᵀ is [[1, 2], [2, 13]], and the offset (−1, 1).
    assert (
        naf_q(torch.tensor([7.0]), mean, lower, torch.tensor([[-0.5, 1.0]])).item()
        == 7 - (1 - 4 + 13) / 2
    )


def test_the_target_is_the_reward_and_the_discounted_value():
    builder, batch = make_agent(), make_batch(bounded(2))
    online, target = builder.model().module, builder.model().module
    on_mean = batch._replace(action=online(batch.observation, {}, None).action)
    value = online.network(batch.observation)[:, 0]
    next_value = target.network(batch.next_observation)[:, 0]
    error, _ = builder.agent.error(online, target, on_mean)
    torch.testing.assert_close(error, value - batch.reward - batch.discount * next_value)


def test_d2rl_gives_the_observation_to_layers_two_to_four():
    layers = make_agent(body="d2rl").model().module.network.layers
    assert [(layer.in_features, layer.out_features) for layer in layers] == [
        (5, 16),
        (21, 20),
        (25, 20),
        (25, 20),
    ]


def noises(kind, steps=4000):
    """[steps, 2 envs, 2] of noise over its scale, and L. The second env always starts anew."""
    agent = make_agent(
        noise=kind, noise_scale={"start": 1, "end": 0.01, "steps": 10}, ou_theta=0.25
    )
    model = agent.model()
    model.module.requires_grad_(False).network.head.bias.data[-1] = 1.5
    behaviour = agent.behaviour(model, 2, np.random.default_rng(0))
    behaviour.follow(Position(10, 0, 0, 2))
    observation = {"observation": np.zeros((2, 1, 5), np.float32)}
    decisions = [behaviour.act(observation, np.array([False, True])) for _ in range(steps)]
    value, mean, lower = model.module.quadratic({"observation": torch.zeros(2, 1, 5)})
    action, columns = decisions[0]
    assert columns[Q_TAKEN] == pytest.approx(
        naf_q(value, mean, lower, torch.tensor(action)).numpy(), abs=1e-6
    )
    return (np.array([action for action, _ in decisions]) - mean.numpy()) / 0.01, lower[0].numpy()


def test_gaussian_noise_is_independent():
    assert np.cov(noises("gaussian")[0][:, 0].T) == pytest.approx(np.eye(2), abs=0.07)


def test_ou_noise_remembers_within_an_episode_only():
    noise = noises("ou")[0][..., 0]
    memory = [np.corrcoef(noise[1:, env], noise[:-1, env])[0, 1] for env in (0, 1)]
    assert memory == pytest.approx([0.75, 0], abs=0.05)


def test_precision_noise_has_the_inverse_of_the_curvature_as_covariance():
    noise, lower = noises("precision")
    assert np.cov(noise[:, 0].T) == pytest.approx(np.linalg.inv(lower @ lower.T), rel=0.1)


@pytest.mark.parametrize(
    "settings", [{}, {"agent.body": "d2rl", "replay.alpha": 0, "agent.loss": "squared"}]
)
def test_it_recovers_a_quadratic_with_coupled_actions(train, settings):
    policy = distrl.load_policy(
        train(SETTLE | settings | {"agent.reward_scale": 1}, tiny.Bowl, "naf")
    )
    model = policy._model
    for case in range(3):
        assert policy.value(case) == pytest.approx(2 + case, abs=0.02)
        assert policy.act(case) == pytest.approx(tiny.Bowl.BEST[case], abs=0.03)
        seen = {"observation": torch.full((1, 1, 1), case)}
        lower = model.module.quadratic(seen)[2][0].detach().numpy()
        assert lower @ lower.T == pytest.approx(tiny.Bowl.P, abs=0.1)
    with pytest.raises(InputError, match="for discrete actions"):
        policy.q_values(0)


def test_actions_are_scaled_once_to_each_dimensions_bounds(train):
    bowl = {"low": [0, -5], "high": [1, 20], "best": [0.75, 0]}
    run = train(SETTLE | {"env.kwargs": bowl, "agent.reward_scale": 1}, tiny.Bowl, "naf")
    action = distrl.load_policy(run).act(0)
    assert action.dtype == np.float32
    assert (action - bowl["best"]) / [1, 25] == pytest.approx([0, 0], abs=0.02)


@pytest.mark.parametrize("loss", ["huber", "squared"])
def test_rewards_near_a_million_give_no_nan(train, loss):
    run = train(
        {"env.kwargs.scale": 5e5, "agent.loss": loss, "agent.reward_scale": 1}, tiny.Bowl, "naf"
    )
    assert np.isfinite(curve(run, "learner/loss")).all()
    assert np.isfinite(distrl.load_policy(run).act(0)).all()
