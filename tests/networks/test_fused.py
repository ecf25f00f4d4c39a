import functools
from dataclasses import replace
from pathlib import Path

import numpy as np
import pytest
import torch

from distrl.config.settings import LearnerSettings, NetworkSettings
from distrl.envs.spaces.actions import DiscreteActions
from distrl.envs.spaces.codec import Codec, Part
from distrl.networks.fused.passes import FusedNetwork, is_plain
from distrl.networks.network import Network
from distrl.networks.optimizer import Optimizer

BATCH = 24
VECTOR = Part(("where",), "vector", (5,), "float32")
CATEGORY = Part(("kind",), "category", (1,), "int64", sizes=(3,))
PICTURE = Part(("screen",), "image", (37, 40), "uint8", scale=1 / 255)
GRID = Part(("board",), "image", (6, 7), "uint8")
TOWER = {"convolutions": [(8, 5, 3), (6, 3, 2)]}

PLAIN = {
    "vector": ([VECTOR], {"hidden": [128, 96]}),
    "raw vector": ([VECTOR], {"normalize": False, "layer_norm": False}),
    "half floats": ([replace(VECTOR, dtype="float16")], {}),
    "small integers": ([replace(VECTOR, dtype="int8")], {}),
    "flags": ([replace(VECTOR, dtype="bool")], {}),
    "linear": ([VECTOR], {"hidden": []}),
    "several parts": ([VECTOR, CATEGORY], {}),
    "picture": ([PICTURE], TOWER),
    "picture alone": ([PICTURE], TOWER | {"hidden": []}),
    "picture of floats": ([replace(PICTURE, dtype="float32")], TOWER),
    "grid": ([GRID], {}),
    "flat grid": ([GRID], {"encoder": "flat"}),
}


def make(parts, settings, stack=4):
    torch.manual_seed(0)
    codec = Codec(tuple(parts), DiscreteActions((), "int64", (0,), (3,)), stack)
    return Network(codec, NetworkSettings(**settings), outputs=3)


def draw(parts, stack=4, batch=BATCH):
    def values(part):
        shape = (batch, stack, *part.shape)
        if part.kind == "vector":
            return (1 + 2 * torch.randn(shape)).clamp(min=0).to(getattr(torch, part.dtype))
        return torch.randint(3 if part.sizes else 256, shape, dtype=getattr(torch, part.dtype))

    return {part.key: values(part) for part in parts}


def round_as_bf16_does(network):
    """In the forward pass, so that the same units fire. Gradients stay exact."""

    def rounded(tensor):
        return tensor + (tensor.bfloat16().float() - tensor).detach()

    def linear(layer, inputs):
        return rounded(rounded(inputs) @ rounded(layer.weight).T) + layer.bias

    def convolution(layer, inputs):
        operands = map(rounded, (inputs, layer.weight, layer.bias))
        return rounded(torch.conv2d(*operands, layer.stride))

    for layers, forward in (
        (network.layers, linear),
        (network.encoder.convolutions(), convolution),
    ):
        for layer in layers:
            layer.forward = functools.partial(forward, layer)


def distance(found, expected):
    return float((torch.as_tensor(found) - expected).norm() / expected.norm())


@pytest.mark.parametrize(
    ("bf16", "outputs_off", "gradients_off"), [(False, 1e-5, 1e-4), (True, 2e-3, 0.02)]
)
@pytest.mark.parametrize("case", PLAIN)
def test_the_passes_agree_with_autograd(case, bf16, outputs_off, gradients_off):
    parts, settings = PLAIN[case]
    network = make(parts, settings)
    optimizer = Optimizer(network.parameters(), LearnerSettings())
    network.bf16 = bf16
    assert is_plain(network)
    fused = FusedNetwork(network, BATCH, optimizer.gradients)
    network.bf16 = False
    if bf16:
        round_as_bf16_does(network)
    for _ in range(2):  # All that was bound must follow the weights and the normalisation.
        optimizer.values += 0.03 * torch.randn_like(optimizer.values)
        network.encoder.observe(draw(parts))
        observation, gradient = draw(parts), torch.randn(BATCH, 3)
        outputs = network(observation)
        expected = torch.autograd.grad(outputs, list(network.parameters()), gradient)

        fused.refresh()
        fused.forward(draw(parts))
        assert distance(fused.forward(observation), outputs.detach()) < outputs_off
        fused.backward(gradient.numpy())
        distances = map(distance, optimizer.gradients.values(), expected)
        assert all(one < gradients_off for one in distances)


@pytest.mark.parametrize(
    ("stack", "batch", "convolutions"),
    [
        (1, 3, [(8, 5, 3)]),
        (4, 1, [(8, 5, 3)]),
        (65, 2, [(8, 5, 3)]),
        (4, 3, [(4, 5, 3), (1, 3, 2)]),
        (4, 3, [(8, 37, 9)]),
    ],
)
def test_they_agree_on_odd_shapes_too(stack, batch, convolutions):
    network = make([PICTURE], {"convolutions": convolutions}, stack)
    network.encoder.convolutions()[-1].bias.data += 1  # Or a lone channel may never fire.
    gradients = Optimizer(network.parameters(), LearnerSettings()).gradients
    fused = FusedNetwork(network, batch, gradients)
    observation, gradient = draw([PICTURE], stack, batch), torch.randn(batch, 3)
    outputs = network(observation)
    assert distance(fused.forward(observation), outputs.detach()) < 1e-5
    fused.backward(gradient.numpy())
    expected = torch.autograd.grad(outputs, list(network.parameters()), gradient)
    assert all(distance(*pair) < 1e-4 for pair in zip(gradients.values(), expected, strict=True))


def test_bf16_really_rounds():
    network, observation = make([PICTURE], TOWER), draw([PICTURE])
    exact = network(observation).detach()
    network.bf16 = True
    assert distance(FusedNetwork(network, BATCH).forward(observation), exact) > 1e-4


def test_an_outlier_is_clipped_and_a_nan_is_not_hidden():
    network, observation = make([VECTOR], {}), draw([VECTOR])
    observation["where"][0, 0, 0], observation["where"][1, 0, 0] = 1e9, np.nan
    found = FusedNetwork(network, BATCH).forward(observation)
    np.testing.assert_allclose(found, network(observation).detach(), atol=1e-5)
    assert np.isnan(found).any(axis=1).nonzero()[0].tolist() == [1]


def test_a_picture_beside_a_vector_is_left_to_autograd():
    assert not is_plain(make([PICTURE, VECTOR], TOWER))


def test_so_is_the_users_encoder_which_may_drop_out_in_the_trained_pass_alone():
    Path("dropping.py").write_text("from torch import nn\nmake = lambda space: nn.Dropout()")
    assert not is_plain(make([replace(VECTOR, path=())], {"encoder": "dropping.py:make"}))
