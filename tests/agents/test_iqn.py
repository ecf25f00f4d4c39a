import numpy as np
import pytest
import torch
from gymnasium.spaces import Discrete

import distrl
from distrl.agent import Batch
from distrl.agents import Iqn
from distrl.agents.iqn import NoisyLinear, munchausen_targets
from distrl.envs.spaces.codec import Codec
from distrl.envs.spaces.parts import Part
from distrl.networks.impala import SpectralConvolution
from tests import tiny
from tests.agents.making import CHOICES, builder_of, make_batch, trained_by


def test_the_quantile_loss_weighs_each_error_by_its_own_fraction():
    quantiles, targets = torch.tensor([[0.0, 1]]), torch.tensor([[0.5, 3]])
    error = targets.unsqueeze(1) - quantiles.unsqueeze(2)
    loss = builder_of(Iqn).agent.loss(error, torch.tensor([[0.1, 0.6]]))
    assert loss.item() == pytest.approx(0.60625)


def test_the_munchausen_target_has_the_bonus_and_the_entropy():
    def target(now=None, then=None):
        masks = [{} if one is None else {"action_mask": torch.tensor([one])} for one in (now, then)]
        batch = Batch(*masks, torch.tensor([0]), *torch.tensor([[1], [0.5], [1]]))
        return munchausen_targets(batch, torch.tensor([[0, 0.5]]), torch.ones(1, 3, 2), 0.9, 0.03)[
            0
        ]

    assert target().tolist() == pytest.approx([1.060397] * 3)
    # With one action allowed, that one is certain: it has no bonus, and no entropy.
    assert target([True, False], [False, True]).tolist() == [1.5] * 3


def test_noise_is_factorised_new_at_each_call_and_only_on_request():
    layer, features = NoisyLinear(16, 3, noisy=True).eval(), torch.ones(1, 16)
    plain = layer(features)
    assert torch.equal(plain, layer.train()(features))
    noise = torch.cat([layer.eval()(features, with_noise=True) - plain for _ in range(4000)])
    # Each of 16 weights has a variance of σ² E|e|², and the bias one of σ² E|e|.
    mean_size = (2 / np.pi) ** 0.5
    variance = 0.125**2 * (16 * mean_size**2 + mean_size)
    assert noise.var(0).tolist() == pytest.approx([variance] * 3, rel=0.15)


@pytest.mark.parametrize("munchausen", [0, 0.9])
def test_an_update_with_masks_is_finite_and_acting_is_deterministic(munchausen):
    model, trainer = trained_by(builder_of(Iqn, noisy=True, munchausen=munchausen))
    batch = make_batch(masked=True)
    assert trainer.update(batch, 0).isfinite().all()
    assert all(one.isfinite().all() and one.grad is None for one in model.module.parameters())
    seen = {key: values.numpy() for key, values in batch.next_observation.items()}
    assert np.array_equal(model.q_values(seen), model.q_values(seen))
    assert np.array_equal(model.greedy(seen), seen["action_mask"].argmax(1))


def test_its_quantiles_find_both_rewards_of_a_coin_toss(train):
    class Coin(tiny.Match):
        def step(self, action):
            return 0, 10.0 * self.np_random.integers(2), True, False, {}

    settings = {"agent.munchausen": 0, "agent.reward_scale": 1, "stop.steps": 4000}
    run = train(settings, env := lambda: Coin(Discrete(1), int, answers=[0]), "iqn")
    policy = distrl.load_policy(run, env=env)
    seen, fractions = (
        {"observation": torch.zeros(1, 1, 1).long()},
        torch.tensor([[0.1, 0.3, 0.7, 0.9]]),
    )
    quantiles = policy._model.module.quantiles(seen, fractions).view(-1).tolist()
    assert quantiles == pytest.approx([0, 0, 10, 10], abs=1)
    assert policy.value(0) == pytest.approx(5, abs=0.7)


def test_a_spectral_convolution_reaches_a_norm_of_one_and_only_training_moves_it():
    layer, identity = SpectralConvolution(4), torch.eye(36).view(36, 4, 3, 3)
    for _ in range(300):
        layer(identity)
    before = layer.left.clone()
    with torch.no_grad():
        rows = layer(identity)[:, :, 1, 1] - layer.bias
        layer.weight.normal_()
        layer(identity)
    assert torch.linalg.matrix_norm(rows, 2).item() == pytest.approx(1, abs=1e-3)
    assert torch.equal(before, layer.left)


def test_the_residual_encoder_gives_btrs_features_and_publishes_its_norms():
    codec = Codec((Part((), "image", (84, 84), "uint8"),), CHOICES.actions, 4)
    model = builder_of(Iqn, codec, {"encoder": "impala", "hidden": []}).model()
    assert model.module.network.encoder({"observation": torch.zeros(1, 4, 1, 84, 84)}).shape == (
        1,
        2304,
    )
    assert sum(name.endswith(".left") for name in model.publish()["weights"]) == 12
