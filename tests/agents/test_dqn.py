import copy
import itertools

import numpy as np
import pytest
import torch

import distrl
from distrl.agent import Position, epsilons, td_loss
from distrl.agents import Dqn
from distrl.agents.dqn import double_q_error
from tests import tiny
from tests.agents.making import builder_of, make_batch, shake, trained_by


def make_trainer(network=None, learner=None, **settings):
    return trained_by(builder_of(Dqn, network=network, learner=learner, **settings))


def test_the_error_by_hand():
    error = double_q_error(
        q=torch.tensor([[1.0, 2.0], [3.0, 4.0]]),
        action=torch.tensor([1, 0]),
        reward=torch.tensor([1.0, 5.0]),
        discount=torch.tensor([0.5, 0.0]),
        next_q_online=torch.tensor([[9.0, 0.0], [0.0, 9.0]]),
        next_q_target=torch.tensor([[4.0, 100.0], [7.0, 7.0]]),
    )
    assert error.tolist() == [2 - (1 + 0.5 * 4), 3 - 5]


def test_the_losses_by_hand():
    error = torch.tensor([-3.0, 0.5])
    assert td_loss(error, "huber").tolist() == [2.5, 0.125]
    assert td_loss(error, "squared").tolist() == [4.5, 0.125]


@pytest.mark.parametrize(
    ("double", "dueling", "loss"),
    list(itertools.product([True, False], [True, False], ["huber", "squared"])),
)
def test_the_gradient_is_that_of_the_plainly_written_loss(double, dueling, loss):
    settings = {"double": double, "dueling": dueling, "loss": loss}
    _, trainer = make_trainer(learner={"max_grad_norm": None}, **settings)
    learner = trainer.module
    online, target = learner.policy.q, learner.target.q
    trainer.update(make_batch(), 0)
    shake(learner, 0.3)
    for batch in (make_batch(), make_batch(masked=True)):
        rows, following = torch.arange(8), batch.next_observation
        with torch.no_grad():
            chooser = (online if double else target)(following)
            chooser[~following.get("action_mask", torch.ones(8, 3, dtype=torch.bool))] = -1e9
            aim = batch.reward + batch.discount * target(following)[rows, chooser.argmax(1)]
        q = online(batch.observation)[rows, batch.action]
        losses = torch.nn.functional.huber_loss(q, aim, "none", 1.0 if loss == "huber" else 1e9)
        mean = (batch.importance * losses).mean()
        expected = torch.autograd.grad(mean, learner.optimizer.parameters)

        torch.testing.assert_close(
            trainer.update(batch, 0), (q - aim).detach(), atol=1e-4, rtol=1e-4
        )
        torch.testing.assert_close(
            tuple(learner.optimizer.gradients.values()), expected, atol=1e-4, rtol=1e-4
        )
        assert trainer.metrics()["loss"] == pytest.approx(mean.item(), rel=1e-4)


@pytest.mark.parametrize("head_hidden", [None, 7])
def test_dueling_q_has_the_value_as_its_mean(head_hidden):
    policy = make_trainer(head_hidden=head_hidden)[0].module
    observation, network = make_batch().observation, policy.network
    torch.testing.assert_close(policy.q(observation).mean(1), network(observation)[:, 0])
    torch.testing.assert_close(policy.q(observation).diff(), network(observation)[:, 1:].diff())
    assert any(one.shape == (7, 20) for one in network.parameters()) == bool(head_hidden)


def test_a_soft_step_moves_weights_and_copies_the_inputs_statistics():
    model, trainer = make_trainer(tau=0.25)
    trainer.update(batch := make_batch(), 0)
    trainer.observe(batch.observation)
    before = copy.deepcopy(trainer.module.target.module.state_dict())
    trainer.update(batch, 0)
    online = model.module.state_dict()
    assert online["network.encoder.inputs.0.norm.mean"].any()
    for name, after in trainer.module.target.module.state_dict().items():
        tau = 1.0 if ".norm." in name else 0.25
        torch.testing.assert_close(after, (1 - tau) * before[name] + tau * online[name])


def test_the_learning_rate_follows_its_schedule():
    def moved(env_steps):
        _, trainer = make_trainer(learner={"lr": {"start": 0.01, "end": 0.0, "steps": 100}})
        before = trainer.module.optimizer.values.clone()
        trainer.update(make_batch(), env_steps)
        return float((trainer.module.optimizer.values - before).abs().max())

    # Adam's first step moves a weight by the learning rate.
    assert [moved(0), moved(75), moved(500)] == pytest.approx([0.01, 0.0025, 0], rel=1e-3)


def test_a_restored_trainer_makes_the_same_next_update():
    (model, first), (other, second) = (make_trainer(target_every_updates=4) for _ in range(2))
    for _ in range(3):
        first.update(make_batch(), 0)
    other.load_state_dict(model.state_dict())
    second.load_state_dict(first.state_dict())
    batch = make_batch()
    assert torch.equal(first.update(batch, 0), second.update(batch, 0))
    np.testing.assert_equal(first.state_dict(), second.state_dict())


@pytest.mark.parametrize(
    ("setting", "expected"),
    [
        (0.3, 0.3),
        ("ladder", 0.4),
        ({"base": 0.2}, 0.2),
        ({"start": 1, "end": 0.2, "steps": 40}, 0.8),
        ({"start": 1, "end": 0.2, "steps": 5}, 0.2),
        ({"start": 0.5, "end": 0.01, "factor": 0.9}, 0.5 * 0.9**10),
        ({"start": 0.5, "end": 0.01, "factor": 0.9, "per": "episode"}, 0.5 * 0.9**2),
        ({"start": 0.5, "end": 0.3, "factor": 0.9}, 0.3),
    ],
)
def test_epsilon_of_a_lone_env_after_10_steps_and_2_episodes(setting, expected):
    epsilon = Dqn.Settings(name="dqn", epsilon=setting).epsilon
    assert epsilons(epsilon, Position(10, 2, 0, 1)) == pytest.approx(expected)


def test_each_env_explores_as_often_as_its_epsilon_says():
    agent = builder_of(Dqn, epsilon={"base": 0.6, "spread": 1})
    model = agent.model()
    behaviour = agent.behaviour(model, 2, np.random.default_rng(0))
    behaviour.follow(Position(0, 0, 0, 2, 2))
    observation = {"observation": np.zeros((2, 1, 5), np.float32)}
    actions = np.array([behaviour.act(observation, np.zeros(2, bool))[0] for _ in range(3000)])
    assert (actions != model.greedy(observation)).mean(0) == pytest.approx([0.4, 0.24], abs=0.025)


@pytest.mark.parametrize(
    ("env", "settings", "value"),
    [
        ({"ending": "truncated"}, {}, 10),
        ({"ending": "truncated"}, {"agent.reward_scale": 0.1}, 10),
        ({"ending": "truncated"}, {"agent.reward_clip": 0.5}, 5),
        ({"ending": "both", "length": 1}, {}, 1),
    ],
)
def test_truncation_bootstraps_and_termination_wins(train, env, settings, value):
    settings = settings | {
        "agent.gamma": 0.9,
        "agent.tau": 0.2,
        "stop.steps": 3000,
        "env.kwargs": env,
    }
    settings["learner.lr"] = {"start": 1e-2, "end": 1e-4, "steps": 3000}
    policy = distrl.load_policy(train(settings, tiny.Constant), last=True)
    assert policy.value(np.ones(3)) == pytest.approx(value, rel=0.02)


def test_the_target_soon_reads_a_column_that_has_begun_to_vary_as_the_online_network_does():
    (_, trainer), batch = make_trainer(tau=0.02), make_batch()
    zeros = {"observation": torch.zeros(8, 1, 5)}
    for seen in (zeros, batch.observation):
        trainer.observe(seen)
        trainer.update(batch, 0)
    read = [one.network.encoder(zeros) for one in (trainer.module.policy, trainer.module.target)]
    torch.testing.assert_close(*read, atol=1e-3, rtol=1e-3)
