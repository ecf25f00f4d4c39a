"""SAC with the parts of SimbaV2 (Lee et al. 2025), to compare with the built-in one.

    distrl train scripts/bench/simba.py:Simba env.id=HalfCheetah-v5 agent.parts=[sphere,atoms]

`sphere` is its residual network, with features and weights of unit length. `atoms` is its
categorical critic, on rewards that are scaled by the largest return so far.
"""

import math
from typing import Literal

import torch
from torch import nn
from torch.nn.functional import normalize

from distrl.agent import Count, Update
from distrl.agents.sac import Sac, SacLearner, SacPolicy

ATOMS, BOUND = 51, 5.0


class Simba(Sac):
    class Settings(Sac.Settings):
        parts: tuple[Literal["sphere", "atoms"], ...] = ("sphere", "atoms")
        width: Count = 64

    def make_policy(self):
        policy, parts, size = SacPolicy(self), self.settings.parts, self.action_size
        inputs, outputs = policy.encoder.width, ATOMS if "atoms" in parts else 1
        if "sphere" in parts:
            policy.actor = Sphere(1, inputs, self.settings.width, 2 * size)
            policy.critics = Sphere(2, inputs + size, self.settings.width, outputs)
        else:
            policy.critics = self.ensemble(2, inputs + size, outputs)
        policy.critics = Categorical(policy.critics) if "atoms" in parts else policy.critics
        return policy

    def make_learner(self, policy):
        return Learner(self, policy)


class Unit(nn.Module):
    """A linear layer whose units have weights of length 1, with a learned gain for each."""

    def __init__(self, members, inputs, outputs, gain=None):
        super().__init__()
        self.weight = nn.Parameter(normalize(torch.randn(members, inputs, outputs), dim=1))
        self.gain = gain and nn.Parameter(torch.full([members, 1, outputs], gain))

    def forward(self, features):
        sums = features @ self.weight
        return sums if self.gain is None else sums * self.gain


class Sphere(nn.Module):
    def __init__(self, members, inputs, width, outputs):
        super().__init__()
        self.embed = Unit(members, inputs + 1, width, math.sqrt(2 / width))
        self.wide = Unit(members, width, 4 * width, math.sqrt(0.5 / width))
        self.narrow, self.before = Unit(members, 4 * width, width), Unit(members, width, width, 1.0)
        self.last, self.bias = (
            Unit(members, width, outputs),
            nn.Parameter(torch.zeros(members, 1, outputs)),
        )
        self.scale = width**-0.5
        self.step = nn.Parameter(torch.full([members, 1, width], self.scale))

    def forward(self, features):
        shifted = normalize(nn.functional.pad(features, (0, 1), value=3.0), dim=-1)
        hidden = normalize(self.embed(shifted), dim=-1)
        moved = normalize(self.narrow(self.wide(hidden).relu() + 1e-8), dim=-1)
        hidden = normalize(hidden + self.step * (0.5 / self.scale) * (moved - hidden), dim=-1)
        return self.last(self.before(hidden)) + self.bias


class Categorical(nn.Module):
    def __init__(self, logits):
        super().__init__()
        self.logits = logits
        self.register_buffer("atoms", torch.linspace(-BOUND, BOUND, ATOMS))

    def forward(self, features):
        return self.logits(features).softmax(2) @ self.atoms[:, None]


class Learner(SacLearner):
    def __init__(self, agent, policy):
        super().__init__(agent, policy)
        self.register_buffer("largest", torch.tensor(1e-6))
        self.every(1, self.project)

    def update(self, batch, progress):
        settings, policy = self.agent.settings, self.policy
        if self.agent.settings.parts:
            # A batch has no episodes, so the largest return is taken to be its mean reward's.
            steady = batch.reward.abs().mean() / (1 - settings.gamma**settings.n_step)
            torch.maximum(self.largest, steady, out=self.largest)
            batch = batch._replace(reward=batch.reward * BOUND / 2 / self.largest)
        if "atoms" not in settings.parts:
            return super().update(batch, progress)
        atoms = policy.critics.atoms
        with torch.no_grad():
            action, log_prob = policy.sample(following := policy.encoder(batch.next_observation))
            both = self.target.logits(torch.cat([following, action], 1)).softmax(2)
            lower = both[(both @ atoms).argmin(0), torch.arange(len(action))]
            shares = both.mean(0).lerp(lower, settings.pessimism)
            soft = atoms - self.log_temperature.exp() * log_prob[:, None]
            moved = (batch.reward[:, None] + batch.discount[:, None] * soft).clamp(-BOUND, BOUND)
            place = (moved + BOUND) * (ATOMS - 1) / (2 * BOUND)
            below = place.floor().clamp(max=ATOMS - 2)
            target = torch.zeros_like(shares).scatter_add_(
                1, below.long(), shares * (below + 1 - place)
            )
            target.scatter_add_(1, below.long() + 1, shares * (place - below))
        logits = policy.critics.logits(
            torch.cat([policy.encoder(batch.observation), batch.action], 1)
        )
        losses = -(target * logits.log_softmax(2)).sum((0, 2))
        self.optimizer.minimize(loss := batch.mean(losses))
        return Update(losses, {"loss": loss})

    @torch.no_grad()
    def project(self, batch, progress):
        for layer in self.policy.modules():
            if isinstance(layer, Unit):
                layer.weight.copy_(normalize(layer.weight, dim=1))
