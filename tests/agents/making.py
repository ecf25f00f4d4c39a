"""Agents and batches without an env."""

import torch

from distrl import registry
from distrl.agent import Batch
from distrl.agent.algorithm import AgentSpec
from distrl.config.settings import LearnerSettings, NetworkSettings
from distrl.envs.spaces.actions import ContinuousActions, DiscreteActions
from distrl.envs.spaces.codec import Codec
from distrl.envs.spaces.parts import Part

VECTOR = (Part((), "vector", (5,), "float32"),)
CHOICES = Codec(VECTOR, DiscreteActions((), "int64", (0,), (3,)))


def bounded(size):
    return Codec(VECTOR, ContinuousActions((size,), "float32", (-1.0,) * size, (1.0,) * size))


def builder_of(kind, codec=CHOICES, network=None, learner=None, **settings):
    return registry.build(
        AgentSpec(
            kind.Settings(name=kind.__name__, **settings),
            NetworkSettings(**{"hidden": [24, 20]} | (network or {})),
            codec,
            LearnerSettings(**{"batch_size": 8} | (learner or {})),
        ),
        kind,
    )


def trained_by(builder, for_graph=False, device="cpu", precision="fp32", seed=0):
    """A model and its trainer. One that is `for_graph` never replays a tape."""
    torch.manual_seed(seed)
    model = builder.model(torch.device(device))
    model.use_precision(precision, 8)
    trainer = builder.trainer(model, for_graph)
    return model, trainer


def make_batch(codec=CHOICES, masked=False):
    now, then = ({"observation": torch.randn(8, 1, 5)} for _ in range(2))
    if masked:
        then["action_mask"] = torch.eye(3, dtype=torch.bool)[torch.randint(3, (8,))]
    is_discrete = codec.actions.kind == "discrete"
    action = torch.randint(3, (8,)) if is_discrete else 2 * torch.rand(8, codec.actions.size) - 1
    return Batch(now, then, action, 2 * torch.randn(8), torch.rand(8), torch.rand(8))


@torch.no_grad()
def shake(module, by):
    for parameter in module.parameters():
        parameter += by * torch.randn_like(parameter)
