import itertools

import numpy as np
import pytest
import torch

import distrl
from distrl.agents.contract import AgentSpec, Batch
from distrl.agents.dqn import Dqn, DqnSettings, double_q_error
from distrl.agents.epsilon import epsilons
from distrl.agents.temporal import TemporalTrainer, item_loss
from distrl.config.settings import LearnerSettings, NetworkSettings
from distrl.envs.codec import Choices, Codec, Part
from distrl.envs.records import Position
from tests import tiny

CODEC = Codec((Part((), "vector", (5,), "float32"),), Choices((), "int64", (0,), (3,)))


def make_trainer(network=None, learner=None, fuse=True, **settings):
    torch.manual_seed(0)
    network = NetworkSettings(**{"hidden": [24, 20]} | (network or {}))
    agent = Dqn(AgentSpec(DqnSettings(name="dqn", **settings), network, CODEC))
    learner = LearnerSettings(batch_size=8, **(learner or {}))
    return TemporalTrainer(agent.model(), agent, agent.settings, learner, fuse)


def make_batch(masked=False):
    now, then = ({"observation": torch.randn(8, 1, 5)} for _ in range(2))
    if masked:
        then["action_mask"] = torch.eye(3, dtype=torch.bool)[torch.randint(3, (8,))]
    return Batch(
        now, then, torch.randint(3, (8,)), 2 * torch.randn(8), torch.rand(8), torch.rand(8)
    )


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
    assert item_loss(error, "huber").tolist() == [2.5, 0.125]
    assert item_loss(error, "squared").tolist() == [4.5, 0.125]


@pytest.mark.parametrize(
    ("fuse", "double", "dueling", "loss", "layer_norm"),
    list(
        itertools.product(
            [True, False], [True, False], [True, False], ["huber", "squared"], [True, False]
        )
    ),
)
def test_both_paths_give_the_gradient_of_the_plainly_written_loss(
    fuse, double, dueling, loss, layer_norm
):
    trainer = make_trainer(
        {"layer_norm": layer_norm},
        {"max_grad_norm": None},
        fuse,
        double=double,
        dueling=dueling,
        loss=loss,
    )
    online, target = trainer.model.network, trainer.target.network
    trainer.update(make_batch(), 0)
    for model in (trainer.model, trainer.target):
        model.flat.trained += 0.3 * torch.randn_like(model.flat.trained)
    for batch in (make_batch(), make_batch(masked=True)):
        rows, following = torch.arange(8), batch.next_observation
        with torch.no_grad():
            chooser = (online if double else target)(following)
            chooser[~following.get("action_mask", torch.ones(8, 3, dtype=torch.bool))] = -1e9
            aim = batch.reward + batch.discount * target(following)[rows, chooser.argmax(1)]
        q = online(batch.observation)[rows, batch.action]
        losses = torch.nn.functional.huber_loss(q, aim, "none", 1.0 if loss == "huber" else 1e9)
        mean = (batch.weight * losses).mean()
        expected = torch.autograd.grad(mean, trainer.model.flat.parameters)

        torch.testing.assert_close(
            trainer.update(batch, 0), (q - aim).detach(), atol=1e-4, rtol=1e-4
        )
        torch.testing.assert_close(
            tuple(trainer.optimizer.gradients.values()), expected, atol=1e-4, rtol=1e-4
        )
        assert trainer.metrics()["loss"] == pytest.approx(mean.item(), rel=1e-4)


@pytest.mark.parametrize("head_hidden", [None, 7])
def test_dueling_q_has_the_value_as_its_mean(head_hidden):
    network = make_trainer(head_hidden=head_hidden).model.network
    observation = make_batch().observation
    outputs = super(type(network), network).forward(observation)
    torch.testing.assert_close(network(observation).mean(1), outputs[:, 0])
    torch.testing.assert_close(network(observation).diff(), outputs[:, 1:].diff())
    assert any(one.shape == (7, 20) for one in network.parameters()) == bool(head_hidden)


@pytest.mark.parametrize("target", [{"tau": 0.5}, {"tau": None, "target_every_updates": 3}])
def test_in_bf16_the_rounded_weights_follow_every_change(target):
    def trainer(seed):
        torch.manual_seed(seed)
        agent = Dqn(AgentSpec(DqnSettings(name="dqn", **target), NetworkSettings(), CODEC))
        model = agent.model()
        model.use_precision("bf16", 8)
        return agent.trainer(model, LearnerSettings(batch_size=8, lr=0.05))

    first, batch = trainer(0), make_batch()
    for _ in range(7):
        first.update(batch, 0)
    second = trainer(1)
    second.model.load_state_dict(first.model.state_dict())
    second.load_state_dict(first.state_dict())
    assert torch.equal(first.update(batch, 0), second.update(batch, 0))


def test_a_soft_step_moves_weights_and_buffers():
    trainer = make_trainer(tau=0.25)
    trainer.update(batch := make_batch(), 0)
    trainer.model.observe(batch.observation)
    before = trainer.target.state_dict()
    trainer.update(batch, 0)
    online = trainer.model.state_dict()
    assert online["encoder.inputs.0.norm.mean"].any()
    for name, after in trainer.target.state_dict().items():
        np.testing.assert_allclose(after, 0.75 * before[name] + 0.25 * online[name], atol=1e-6)


def test_the_learning_rate_follows_its_schedule():
    def moved(env_steps):
        trainer = make_trainer(learner={"lr": {"start": 0.01, "end": 0.0, "steps": 100}})
        before = trainer.model.flat.values.clone()
        trainer.update(make_batch(), env_steps)
        return float((trainer.model.flat.values - before).abs().max())

    # Adam's first step moves a weight by the learning rate.
    assert [moved(0), moved(75), moved(500)] == pytest.approx([0.01, 0.0025, 0], rel=1e-3)


def test_a_restored_trainer_makes_the_same_next_update():
    first, second = make_trainer(target_every_updates=4), make_trainer(target_every_updates=4)
    for _ in range(3):
        first.update(make_batch(), 0)
    second.model.load_state_dict(first.model.state_dict())
    second.load_state_dict(first.state_dict())
    batch = make_batch()
    assert torch.equal(first.update(batch, 0), second.update(batch, 0))
    assert torch.equal(first.target.flat.values, second.target.flat.values)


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
    epsilon = DqnSettings(name="dqn", epsilon=setting).epsilon
    assert epsilons(epsilon, Position(10, 2, 0, 1), 1) == pytest.approx([expected])


def test_each_env_explores_as_often_as_its_epsilon_says():
    agent = Dqn(
        AgentSpec(
            DqnSettings(name="dqn", epsilon={"base": 0.6, "spread": 1}), NetworkSettings(), CODEC
        )
    )
    model = agent.model()
    behaviour = agent.behaviour(model, 2, np.random.default_rng(0))
    behaviour.follow(Position(0, 0, 0, 2))
    observation = {"observation": np.zeros((2, 1, 5), np.float32)}
    actions = np.array([behaviour.act(observation, np.zeros(2, bool)).action for _ in range(3000)])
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
    trainer, batch = make_trainer(tau=0.02), make_batch()
    zeros = {"observation": torch.zeros(8, 1, 5)}
    for seen in (zeros, batch.observation):
        trainer.model.observe(seen)
        trainer.update(batch, 0)
    read = [model.network.encoder(zeros) for model in (trainer.model, trainer.target)]
    torch.testing.assert_close(*read, atol=1e-3, rtol=1e-3)
