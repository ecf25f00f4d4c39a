import math

import numpy as np
import pytest
import torch
from torch import nn

import distrl
from distrl.agent import Atoms, ReturnScale
from distrl.agents import Xqc
from distrl.arrays import WEIGHTS
from distrl.networks.batch_norm import FLOOR, BatchNorm
from tests import tiny
from tests.agents.making import bounded, builder_of, make_batch, trained_by

PLAIN = {"layer_norm": False}


def test_the_projection_by_hand():
    shares = torch.tensor([[0.5, 0.3, 0.2], [0.1, 0.2, 0.7]])
    returns = torch.tensor([[-0.5, 0.0, 1.5], [-9.0, 2.0, 9.0]])
    projected = Atoms(3, 2).project(shares, returns)
    wanted = [[0.5 * 0.25, 0.5 * 0.75 + 0.3 + 0.2 * 0.25, 0.2 * 0.75], [0.1, 0, 0.9]]
    torch.testing.assert_close(projected, torch.tensor(wanted))
    assert Atoms(3, 2).mean(projected).tolist() == pytest.approx([0.05, 1.6])
    assert Atoms(3, 2).project(shares, returns * math.nan).isnan().any(1).all()


def test_unit_weights_by_hand_in_a_network_and_in_an_ensemble():
    agent, weight = (
        builder_of(Xqc, bounded(2), {"hidden": [2]}).agent,
        torch.tensor([[3.0, 4], [0, 2]]),
    )
    ensemble, network = agent.ensemble(1, 2, 1), agent.network(1)
    ensemble.layers[0].weight.data, network.layers[0].weight.data = weight.T[None].clone(), weight
    heads = [one.head.weight.clone() for one in (ensemble, network)]
    ensemble.normalize_weights(), network.normalize_weights()
    for found in (ensemble.layers[0].weight[0].T, network.layers[0].weight):
        torch.testing.assert_close(found, torch.tensor([[0.6, 0.8], [0, 1]]))
    torch.testing.assert_close(heads, [ensemble.head.weight.data, network.head.weight.data])


def test_the_joint_batch_by_hand():
    """Observations of 1, which lead to 3 and 7 by turns, have a mean of 3 and a variance of 6."""
    builder = builder_of(Xqc, codec := bounded(2), {"hidden": [], "normalize": False}, atoms=2)
    (model, trainer), batch, logits = trained_by(builder), make_batch(codec), []
    for critics in (trainer.module.target.module, model.module.critics):
        nn.init.zeros_(critics.head.weight), nn.init.zeros_(critics.head.bias)
        nn.init.ones_(critics.head.weight[:, 0])
        critics.register_forward_hook(lambda _, __, found: logits.append(found[0, :, 0].detach()))
    batch.observation["observation"][:, 0, 0] = 1
    batch.next_observation["observation"][:, 0, 0] = torch.tensor([3.0, 7] * 4)
    trainer.work[0](batch)
    found = torch.stack(logits) * math.sqrt(6 + FLOOR)
    torch.testing.assert_close(found, torch.tensor([[0.0, 4] * 4, [-2] * 8]))
    norm = model.module.critics.input_norm
    assert (norm.mean[0, 0, 0].item(), norm.variance[0, 0, 0].item()) == pytest.approx((3, 6))


def test_batch_norm_is_torchs_and_only_a_trained_pass_moves_its_statistics():
    norm, values = BatchNorm(3), 2 * torch.randn(9, 3) + 1
    wanted = nn.functional.batch_norm(values, None, None, training=True, eps=FLOOR)
    with torch.no_grad():
        torch.testing.assert_close(norm(values, by_batch=True), wanted)
        torch.testing.assert_close(norm(values), values / math.sqrt(1 + FLOOR))
    norm(values, by_batch=False), norm.eval()(values)
    assert not norm.mean.any()
    torch.testing.assert_close(norm.train()(values), wanted)
    torch.testing.assert_close(norm.eval()(values[:1]), wanted[:1], atol=1e-4, rtol=0)


def test_a_network_with_batch_norm_does_not_see_a_shift_of_its_input():
    network = builder_of(Xqc, bounded(2), {"normalize": False}).agent.network(2, batch_norm=True)
    seen = torch.randn(8, 1, 5)
    outputs = [network({"observation": one}) for one in (seen, seen + 7)]
    torch.testing.assert_close(*outputs, atol=1e-4, rtol=0)


@pytest.mark.parametrize(
    ("reward", "discount", "size"),
    [([3, -3], [0.9, 0.9], 60), ([3, 4], [0, 1], 10 * 2**0.5), ([0] * 99 + [7], [0] * 100, 7)],
)
def test_the_scale_of_returns_by_hand(reward, discount, size):
    (scale := ReturnScale()).observe(torch.tensor(reward).float(), torch.tensor(discount).float())
    assert scale.size.item() == pytest.approx(size)


def test_an_actor_acts_by_the_running_statistics_and_weights_stay_of_unit_length():
    builder = builder_of(Xqc, codec := bounded(2), PLAIN, {"lr": 0.05}, actor_every_updates=1)
    (model, trainer), acting = trained_by(builder), builder.model(only_acts=True)
    for _ in range(40):
        trainer.update(batch := make_batch(codec), 0)
    for layer in (*model.module.actor.layers, *model.module.critics.layers):
        torch.testing.assert_close(lengths := layer.weight.norm(dim=1), torch.ones_like(lengths))
    acting.receive({WEIGHTS: model.publish()[WEIGHTS]})
    assert acting.module.actor.input_norm.mean.any()
    first = {"observation": batch.observation["observation"][:1]}
    alone, among = (acting.module(one, {}, None).action[0] for one in (first, batch.observation))
    torch.testing.assert_close(alone, among)


@pytest.mark.parametrize("unit", [1e-3, 1e4])
def test_it_learns_the_best_actions_and_their_values_in_any_unit(train, unit):
    def env():
        return tiny.Bowl(scale=unit)

    settings = {"stop.steps": 3000, "replay.samples_per_insert": 16, "agent.reward_scale": 1}
    settings |= {"learner.lr": {"start": 1e-2, "end": 1e-3, "steps": 3000}}
    policy = distrl.load_policy(train(settings, env, "xqc").path / "last.safetensors", env=env)
    np.testing.assert_allclose([policy.act(case) for case in range(3)], tiny.Bowl.BEST, atol=0.2)
    np.testing.assert_allclose([policy.value(one) / unit for one in range(3)], [2, 3, 4], atol=0.2)


@pytest.mark.parametrize(
    "wrong",
    [{"learner.batch_size": 1}, {"agent.atoms": 1}, {"agent.tau": 0}, {"agent.target_entropy": 1}],
)
def test_settings_that_cannot_work_are_refused(train, wrong):
    with pytest.raises(distrl.InputError, match=next(iter(wrong))):
        train(wrong, tiny.Bowl, "xqc")
