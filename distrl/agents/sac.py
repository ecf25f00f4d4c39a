"""Soft actor-critic (Haarnoja et al. 2018), with twin critics and a learned temperature."""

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
    Number,
    PolicyModule,
    Position,
    Positive,
    Progress,
    SquashedGaussian,
    Step,
    Target,
    TdSettings,
    Tensors,
    Transitions,
    Update,
    held_actions,
    held_epsilon_greedy,
    td_loss,
)


class Sac(Agent):
    actions = ("continuous",)
    preset: ClassVar[Mapping[str, Any]] = {"extends": "sac"}
    capturable = True

    class Settings(TdSettings):
        fixed = (*TdSettings.fixed, "actor_hidden")

        actor_hidden: list[Count] | None = None
        """The widths of the actor's layers. By default they are the critics', `network.hidden`."""
        actor_every_updates: Count = 1
        """Updates of the critics for each one of the actor and the temperature."""
        initial_temperature: Positive = 1.0
        """The weight of the entropy before it is learned, in units of the scaled reward."""
        target_entropy: Number = -1.0
        """The entropy to aim at for each dimension of the action, scaled to −1 to 1. The most that
        any policy has is ln 2."""
        pessimism: Fraction = 1.0
        """Takes the lower of the two critics at 1, and their mean at 0."""
        epsilon: Fraction = 0.0
        """The chance at each step that a random action is held for a while. That reaches states
        which noise around the policy does not, such as a full battery."""
        hold_steps: Count = 5
        """How long it is held, on average."""

    settings: Settings

    def check_settings(self) -> None:
        if self.settings.target_entropy >= math.log(2):
            raise InputError(
                f"agent.target_entropy is {self.settings.target_entropy:g}, which no policy can "
                "reach. Set it below ln 2, which is 0.693."
            )

    def data(self) -> Transitions:
        return Transitions(self.settings.n_step)

    def exploration(self, position: Position) -> float:
        return self.settings.epsilon

    def make_policy(self) -> "SacPolicy":
        return SacPolicy(self)

    def make_learner(self, policy: "SacPolicy") -> "SacLearner":
        return SacLearner(self, policy)

    def loss(self, error: Tensor) -> Tensor:
        """Of each critic on each transition, [2, B]."""
        return td_loss(error, self.settings.loss)


def pessimistic(q: Tensor, pessimism: float) -> Tensor:
    """One value [B] from those of the two critics, [2, B]."""
    return q.amin(0) if pessimism == 1 else q.mean(0).lerp(q.amin(0), pessimism)


class SacPolicy(PolicyModule):
    """The actor and the critics share the encoder, which only the critics train."""

    saved_only = ("critics", "privileged")

    def __init__(self, agent: Sac) -> None:
        super().__init__()
        settings, size = agent.settings, agent.action_size
        self.encoder, self._settings, self._size = agent.encoder(), settings, size
        self.privileged = agent.privileged(self.encoder.width)
        self.critics = agent.ensemble(2, self.privileged.width + size, 1)
        self.actor = agent.ensemble(1, self.encoder.width, 2 * size, settings.actor_hidden)
        with torch.no_grad():  # The first actions spread over the whole of their range.
            for parameter in self.actor.head.parameters():
                parameter.mul_(0.01)

    def initial_state(self, count: int) -> Tensors:
        return held_actions(count, self._size) if self._settings.epsilon else {}

    def forward(self, observation: Tensors, state: Tensors, explore: Tensor | None) -> Step:
        actions = self.actions(self.encoder(observation))
        if explore is None or not self._settings.epsilon:
            return Step(actions.mode() if explore is None else actions.sample())
        return Step(
            *held_epsilon_greedy(actions.sample(), state, explore, self._settings.hold_steps)
        )

    def actions(self, features: Tensor) -> SquashedGaussian:
        return SquashedGaussian.of(self.actor(features).squeeze(0))

    def value(self, observation: Tensors) -> Tensor:
        """Q of the best action. It includes the entropy bonus of the later steps."""
        features = self.encoder(observation)
        action = self.actions(features).mode()
        q = twin_q(self.critics, self.privileged(features, observation), action)
        return pessimistic(q, self._settings.pessimism)


def twin_q(critics: nn.Module, features: Tensor, action: Tensor) -> Tensor:
    """[2, B]."""
    q: Tensor = critics(torch.cat([features, action], dim=1))
    return q.squeeze(2)


class SacLearner(LearnerModule):
    def __init__(self, agent: Sac, policy: SacPolicy) -> None:
        super().__init__(policy)
        self.agent, settings = agent, agent.settings
        self.target = Target(policy.critics, settings.tau, settings.target_every_updates)
        self.log_temperature = nn.Parameter(torch.tensor(math.log(settings.initial_temperature)))
        trained = nn.ModuleList([policy.critics, policy.encoder, policy.privileged])
        self.optimizer = agent.optimizer(trained.parameters())
        self.actor_optimizer = agent.optimizer([*policy.actor.parameters(), self.log_temperature])
        self.every(settings.actor_every_updates, self.update_actor)

    def update(self, batch: Batch, progress: Progress) -> Update:
        policy, pessimism = self.policy, self.agent.settings.pessimism
        with torch.no_grad():
            following = policy.encoder(batch.next_observation)
            action, log_prob = policy.actions(following).sample_with_log_prob()
            following = policy.privileged(following, batch.next_observation)
            next_q = pessimistic(twin_q(self.target, following, action), pessimism)
            soft_value = next_q - self.log_temperature.exp() * log_prob
            target = batch.reward.addcmul(batch.discount, soft_value)
        features = policy.privileged(policy.encoder(batch.observation), batch.observation)
        q = twin_q(policy.critics, features, batch.action)
        error = q - target
        self.optimizer.minimize(loss := batch.mean(self.agent.loss(error).sum(0)))
        metrics = {"loss": loss, "value": q, "gradient_norm": self.optimizer.gradient_norm}
        return Update(error.detach().abs().mean(0), metrics)

    def update_actor(self, batch: Batch, progress: Progress) -> Update:
        policy, settings = self.policy, self.agent.settings
        with torch.no_grad():
            features, temperature = policy.encoder(batch.observation), self.log_temperature.exp()
            judged = policy.privileged(features, batch.observation)
        action, log_prob = policy.actions(features).sample_with_log_prob()
        q = pessimistic(twin_q(policy.critics, judged, action), settings.pessimism)
        entropy = -log_prob.detach().mean()
        excess = entropy - settings.target_entropy * self.agent.action_size
        loss = (temperature * log_prob - q).mean()
        self.actor_optimizer.minimize(loss + self.log_temperature * excess)
        return Update(metrics={"actor_loss": loss, "entropy": entropy, "temperature": temperature})
