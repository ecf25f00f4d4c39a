import math

import numpy as np
import pytest
import torch
from torch.distributions import Normal, TanhTransform, TransformedDistribution

import distrl
from distrl.agent import SquashedGaussian, held_actions, held_epsilon_greedy
from distrl.agents import Sac
from distrl.agents.sac import pessimistic
from distrl.arrays import SAVED_ONLY, WEIGHTS
from distrl.errors import InputError
from distrl.networks.ensemble import Ensemble
from tests import tiny
from tests.agents.making import bounded, builder_of, make_batch, trained_by
from tests.support import curve


def test_the_log_probability_of_a_saturated_action_is_exact():
    mean = torch.tensor([[0.0, 20.0]], requires_grad=True)
    action, log_prob = SquashedGaussian(mean, zero := torch.zeros(1, 2)).sample_with_log_prob(zero)
    assert action.tolist() == [[0, 1]]
    assert log_prob.item() == pytest.approx(36.77583, abs=1e-5)
    assert torch.autograd.grad(log_prob.sum(), mean)[0].tolist() == [[0, 2]]


def test_the_log_probability_is_that_of_a_squashed_gaussian():
    mean, log_std, noise = 0.5 * torch.randn(3, 50, 2, dtype=torch.float64)
    action, log_prob = SquashedGaussian(mean, log_std).sample_with_log_prob(noise)
    reference = TransformedDistribution(Normal(mean, log_std.exp()), TanhTransform())
    torch.testing.assert_close(log_prob, reference.log_prob(action).sum(1))


def test_a_random_action_is_held_for_so_many_steps_on_average():
    state, actions = held_actions(2000, 1), []
    for _ in range(120):
        action, state = held_epsilon_greedy(
            torch.zeros(2000, 1), state, torch.full((2000,), 0.05), 5
        )
        actions.append(action)
    now, before = torch.stack(actions[21:]), torch.stack(actions[20:-1])
    assert (now != 0).float().mean() == pytest.approx(5 / (5 + 20), abs=0.01)
    assert (now == before)[before != 0].float().mean() == pytest.approx(4 / 5, abs=0.01)
    assert now[now != 0].std() == pytest.approx(3**-0.5, abs=0.02)


def test_pessimism_runs_from_the_critics_mean_to_the_lower():
    q = torch.tensor([[1.0, 8.0], [3.0, 4.0]])
    assert [pessimistic(q, one).tolist() for one in (0, 0.5, 1)] == [[2, 6], [1.5, 5], [1, 4]]


@pytest.mark.parametrize("layer_norm", [False, True])
def test_an_ensemble_is_its_members_side_by_side(layer_norm):
    ensemble, features = Ensemble(3, [5, 7, 6, 2], layer_norm), torch.randn(4, 5)
    for member, found in enumerate(ensemble(features)):
        values = features
        for layer in ensemble.layers:
            values = values @ layer.weight[member] + layer.bias[member]
            values = (
                torch.nn.functional.layer_norm(values, values.shape[1:]) if layer_norm else values
            ).relu()
        torch.testing.assert_close(
            found, values @ ensemble.head.weight[member] + ensemble.head.bias[member]
        )


def test_the_critics_target_is_the_lower_target_critic_less_the_entropy_term():
    settings = {"initial_temperature": 0.5, "pessimism": 1, "loss": "squared"}
    model, trainer = trained_by(builder_of(Sac, codec := bounded(2), **settings), for_graph=True)
    policy, target, batch = model.module, trainer.module.target, make_batch(codec)
    with torch.no_grad():
        for critics, values in ((policy.critics, [1.0, 2.0]), (target, [7.0, 4.0])):
            critics.head.weight.zero_()
            critics.head.bias.copy_(torch.tensor(values).view(2, 1, 1))
    torch.manual_seed(1)
    log_prob = (
        policy.actions(policy.encoder(batch.next_observation)).sample_with_log_prob()[1].detach()
    )
    wanted = batch.reward + batch.discount * (4 - 0.5 * log_prob)
    torch.manual_seed(1)
    priorities, metrics = trainer.work[0](batch)
    torch.testing.assert_close(priorities, ((1 - wanted).abs() + (2 - wanted).abs()) / 2)
    losses = ((1 - wanted) ** 2 + (2 - wanted) ** 2) / 2
    torch.testing.assert_close(metrics["loss"], (batch.importance * losses).mean())


def test_actors_get_no_critic():
    builder = builder_of(Sac, bounded(2))
    changes = builder.model().publish()
    assert {name.split(".")[0] for name in changes[WEIGHTS]} == {"encoder", "actor"}
    assert {name.split(".")[0] for name in changes[SAVED_ONLY]} == {"critics"}
    builder.model(only_acts=True).receive({WEIGHTS: changes[WEIGHTS]})


def test_it_learns_the_values_and_holds_the_target_entropy_whatever_the_bounds(train):
    def env():
        return tiny.Bowl(low=(0, -100), high=(0.1, 300), best=(0.07, 20))

    settings = {"agent.target_entropy": -1.5, "stop.steps": 4000, "replay.samples_per_insert": 16}
    settings |= {"learner.lr": {"start": 2e-2, "end": 1e-3, "steps": 4000}}
    run = train(settings, env, "sac")
    policy = distrl.load_policy(run.path, env=env)
    assert [policy.value(case) for case in range(3)] == pytest.approx([2, 3, 4], abs=0.1)
    assert (np.abs(policy.act(1) - (0.07, 20)) < (0.01, 40)).all()
    assert np.mean(curve(run, "learner/entropy")[-10:]) == pytest.approx(-3, abs=0.4)
    assert 0 < curve(run, "learner/temperature")[-1] < math.inf


def test_a_discrete_agent_points_to_it(train):
    with pytest.raises(InputError, match=r"dqn needs a discrete action space.*Try sac"):
        train(env=tiny.Bowl)
