"""Implicit Q-learning (Kostrikov et al. 2022), which values only actions that the logs hold."""

import math
from collections.abc import Mapping
from typing import Any, ClassVar

import torch
from torch import Tensor, nn

from distrl.agent import (
    Agent,
    Batch,
    Count,
    Fraction,
    InputError,
    LearnerModule,
    PolicyModule,
    Positive,
    Progress,
    Step,
    Target,
    TdSettings,
    Tensors,
    Transitions,
    Update,
    masked,
    td_loss,
)
from distrl.agents.bc import ContinuousClone, DiscreteClone

MOST_WEIGHT = 100.0


class Iql(Agent):
    preset: ClassVar[Mapping[str, Any]] = {"extends": "iql"}
    capturable = True

    class Settings(TdSettings):
        fixed = (*TdSettings.fixed, "actor_hidden")

        expectile: Fraction = 0.7
        """Of Q over the logged actions, which V learns. At 0.5, V is the logged behaviour's."""
        sharpness: Positive = 3.0
        """For continuous actions: each is cloned with the weight exp(this × its standardised
        advantage)."""
        least_chance: Fraction = 0.03
        """For discrete actions: the policy takes only those that the logged behaviour takes with
        this chance, or with 0.4 times an even share if that is less."""
        actor_hidden: list[Count] | None = None
        """As for `sac`."""

    settings: Settings

    def check_settings(self) -> None:
        if not 0.5 <= self.settings.expectile < 1:
            raise InputError("agent.expectile must be at least 0.5, and below 1. Try 0.7.")

    def data(self) -> Transitions:
        return Transitions(self.settings.n_step)

    def make_policy(self) -> PolicyModule:
        return DiscreteIql(self) if self.is_discrete else ContinuousIql(self)

    def make_learner(self, policy: Any) -> LearnerModule:
        return IqlLearner(self, policy)


def expectile_loss(difference: Tensor, expectile: float) -> Tensor:
    """Its minimum lies at that expectile of what `difference` is measured from."""
    return difference.square() * (1 - expectile) + difference.relu().square() * (2 * expectile - 1)


class DiscreteIql(DiscreteClone):
    """It takes the best of the actions that the logs back there. Its `network` is as `dqn`'s."""

    def __init__(self, agent: Iql) -> None:
        super().__init__(agent)
        self._size, self.network = agent.action_size, agent.network(1 + agent.action_size)
        self._least = math.log(max(1e-30, min(agent.settings.least_chance, 0.4 / self._size)))

    distribution = None  # type: ignore[assignment]

    def forward(self, observation: Tensors, state: Tensors, explore: Tensor | None) -> Step:
        return Step(self.q_values(observation).argmax(1))

    def q(self, observation: Tensors) -> Tensor:
        value, advantage = self.network(observation).split_with_sizes([1, self._size], dim=1)
        q: Tensor = advantage + (value - advantage.mean(1, keepdim=True))
        return q

    def q_values(self, observation: Tensors) -> Tensor:
        """−inf for an action that the logs do not back."""
        is_backed = self.log_chances(observation) >= self._least
        return masked(self.q(observation).where(is_backed, -torch.inf), observation)

    def value(self, observation: Tensors) -> Tensor:
        return self.q_values(observation).amax(1)

    def critic(self, batch: Batch) -> Tensor:
        """[1, B]."""
        return self.q(batch.observation).gather(1, batch.action.unsqueeze(1)).view(1, -1)

    def losses(self, batch: Batch, value: Tensor, weight: Tensor) -> tuple[Tensor, Tensor]:
        """Q of the logged actions, and the policy's own loss [B].

        An action that the logs do not back is kept below V, so that `dqn` can go on from this Q.
        """
        q, chosen = self.q(batch.observation), batch.action.unsqueeze(1)
        self.seen.index_fill_(0, batch.action, 1.0)
        log_chances = self.log_chances(batch.observation)
        excess = (q - value.unsqueeze(1) + 1).relu() * (log_chances.detach() < self._least)
        loss = 0.1 * excess.square().sum(1) - log_chances.gather(1, chosen).squeeze(1)
        return q.gather(1, chosen).view(1, -1), loss


class ContinuousIql(ContinuousClone):
    """Its `encoder`, `actor` and `critics` are as `sac`'s."""

    saved_only = ("critics",)

    def __init__(self, agent: Iql) -> None:
        super().__init__(agent, agent.settings.actor_hidden)
        self.critics = agent.ensemble(2, self.encoder.width + agent.action_size, 1)

    def q(self, features: Tensor, action: Tensor) -> Tensor:
        """[2, B]."""
        q: Tensor = self.critics(torch.cat([features, action], dim=1))
        return q.squeeze(2)

    def value(self, observation: Tensors) -> Tensor:
        return self.q(features := self.encoder(observation), self.best(features)).amin(0)

    def critic(self, batch: Batch) -> Tensor:
        return self.q(self.encoder(batch.observation), batch.action)

    def losses(self, batch: Batch, value: Tensor, weight: Tensor) -> tuple[Tensor, Tensor]:
        features = self.encoder(batch.observation)
        return self.q(features, batch.action), weight * self.cloning_loss(batch, features.detach())


class IqlLearner(LearnerModule):
    def __init__(self, agent: Iql, policy: DiscreteIql | ContinuousIql) -> None:
        super().__init__(policy)
        self.settings, self.values = agent.settings, agent.network(1)
        self.target = Target(policy, self.settings.tau, self.settings.target_every_updates)
        self.optimizer = agent.optimizer(nn.ModuleList([policy, self.values]).parameters())

    def update(self, batch: Batch, progress: Progress) -> Update:
        settings, value = self.settings, self.values(batch.observation).squeeze(1)
        with torch.no_grad():
            following = self.values(batch.next_observation).squeeze(1)
            wanted, logged = (
                batch.reward.addcmul(batch.discount, following),
                self.target.critic(batch).amin(0),
            )
            advantage = logged - value
            scaled = settings.sharpness * advantage / (advantage.std(correction=0) + 1e-8)
            weight = scaled.clamp(max=math.log(MOST_WEIGHT)).exp()
        q, own_loss = self.policy.losses(batch, value.detach(), weight / weight.mean())
        value_loss = expectile_loss(logged - value, settings.expectile)
        loss = batch.mean(td_loss(q - wanted, settings.loss).sum(0) + value_loss + own_loss)
        self.optimizer.minimize(loss)
        metrics = {"loss": loss, "value": value, "policy_loss": own_loss}
        return Update(metrics=metrics | {"gradient_norm": self.optimizer.gradient_norm})
