"""Behaviour cloning: the policy does what the logs did."""

from collections.abc import Mapping
from typing import Any, ClassVar

import torch
from torch import Tensor, nn

from distrl.agent import (
    Agent,
    Batch,
    LearnerModule,
    PolicyModule,
    Progress,
    SquashedGaussian,
    Step,
    Tensors,
    Update,
    masked,
)

NEVER = -1e6
"""The logit of an action that the logs do not hold. With a mask, it may be all that is left."""


class Bc(Agent):
    preset: ClassVar[Mapping[str, Any]] = {"extends": "bc"}
    capturable = True

    def make_policy(self) -> PolicyModule:
        return DiscreteClone(self) if self.is_discrete else ContinuousClone(self)

    def make_learner(self, policy: Any) -> LearnerModule:
        return BcLearner(self, policy)


class DiscreteClone(PolicyModule):
    """It never chooses an action that it has not seen in the logs."""

    seen: Tensor

    def __init__(self, agent: Agent) -> None:
        super().__init__()
        self.behaviour = agent.network(agent.action_size)
        self.register_buffer("seen", torch.zeros(agent.action_size))

    def forward(self, observation: Tensors, state: Tensors, explore: Tensor | None) -> Step:
        return Step(self.log_chances(observation).argmax(1))

    def log_chances(self, observation: Tensors) -> Tensor:
        """[B, actions], of the logged behaviour."""
        logits = self.behaviour(observation).where(self.seen > 0, NEVER)
        return masked(logits, observation).log_softmax(1)

    def distribution(self, observation: Tensors) -> Any:
        return torch.distributions.Categorical(logits=self.log_chances(observation))

    def cloning_loss(self, batch: Batch) -> Tensor:
        """[B]."""
        self.seen.index_fill_(0, batch.action, 1.0)
        return -self.log_chances(batch.observation).gather(1, batch.action.unsqueeze(1)).squeeze(1)


class ContinuousClone(PolicyModule):
    """Its actions stay within the range of those that it has seen in the logs."""

    low: Tensor
    high: Tensor

    def __init__(self, agent: Agent, hidden: list[int] | None = None) -> None:
        super().__init__()
        self.encoder, size = agent.encoder(), agent.action_size
        self.actor = agent.ensemble(1, self.encoder.width, 2 * size, hidden)
        self.register_buffer("low", torch.ones(size))
        self.register_buffer("high", -torch.ones(size))

    def forward(self, observation: Tensors, state: Tensors, explore: Tensor | None) -> Step:
        return Step(self.best(self.encoder(observation)))

    def best(self, features: Tensor) -> Tensor:
        mode = SquashedGaussian.of(self.actor(features).squeeze(0)).mode()
        return mode.maximum(self.low).minimum(self.high)

    def cloning_loss(self, batch: Batch, features: Tensor | None = None) -> Tensor:
        """[B]. The deviation follows the error, so that SAC can explore from it."""
        self.low.copy_(self.low.minimum(batch.action.amin(0)))
        self.high.copy_(self.high.maximum(batch.action.amax(0)))
        features = self.encoder(batch.observation) if features is None else features
        actions = SquashedGaussian.of(self.actor(features).squeeze(0))
        squares = (actions.mode() - batch.action).square()
        spread = nn.functional.mse_loss(
            actions.log_std.exp(), squares.detach().sqrt(), reduction="none"
        )
        return (squares + 0.1 * spread).sum(1)


class BcLearner(LearnerModule):
    def __init__(self, agent: Bc, policy: DiscreteClone | ContinuousClone) -> None:
        super().__init__(policy)
        self.optimizer = agent.optimizer(policy.parameters())

    def update(self, batch: Batch, progress: Progress) -> Update:
        self.optimizer.minimize(loss := batch.mean(self.policy.cloning_loss(batch)))
        return Update(metrics={"loss": loss, "gradient_norm": self.optimizer.gradient_norm})
