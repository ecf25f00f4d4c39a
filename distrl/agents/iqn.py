"""Implicit quantile networks (Dabney et al. 2018), as BTR (Clark et al. 2025) combines them.

That is with Munchausen targets (Vieillard et al. 2020) and noisy layers (Fortunato et al. 2018).
"""

import math
from collections.abc import Mapping
from typing import Any, ClassVar

import torch
from torch import Tensor, nn

from distrl.agent import (
    Agent,
    Batch,
    Count,
    Epsilon,
    Fraction,
    LearnerModule,
    PolicyModule,
    Position,
    Positive,
    Progress,
    Step,
    Target,
    TdSettings,
    Tensors,
    Transitions,
    Update,
    epsilon_greedy,
    epsilons,
    masked,
    td_loss,
)

COSINES = 64
ACTING_QUANTILES = 32
"""Evaluation averages over so many evenly spaced ones, so that it is deterministic."""


class Iqn(Agent):
    actions = ("discrete",)
    preset: ClassVar[Mapping[str, Any]] = {"extends": "iqn"}
    capturable = True

    class Settings(TdSettings):
        fixed = (*TdSettings.fixed, "noisy", "head_hidden")

        quantiles: Count = 8
        """How many quantiles are drawn for each observation, in updates and in exploration."""
        head_hidden: Count = 64
        """The width of the layer that V and A each have after the quantile's embedding."""
        munchausen: Fraction = 0.9
        """The weight of the action's log-probability in the reward. At 0 the target is greedy."""
        munchausen_temperature: Positive = 0.03
        """The temperature of the softmax that turns Q into those probabilities."""
        noisy: bool = False
        """Explores by learned noise on the heads' weights, besides `agent.epsilon`."""
        epsilon: Epsilon = 0.01
        """As for `dqn`."""

    settings: Settings

    def data(self) -> Transitions:
        return Transitions(self.settings.n_step)

    def make_policy(self) -> "QuantilePolicy":
        return QuantilePolicy(self)

    def make_learner(self, policy: "QuantilePolicy") -> "QuantileLearner":
        return QuantileLearner(self, policy)

    def exploration(self, position: Position) -> Any:
        return epsilons(self.settings.epsilon, position)

    def loss(self, error: Tensor, fractions: Tensor) -> Tensor:
        """Of each transition, [B], from each target less each quantile, [B, quantiles, targets]."""
        weight = (fractions.unsqueeze(2) - (error.detach() < 0).float()).abs()
        return (weight * td_loss(error, self.settings.loss)).mean(2).sum(1)


def soft_log_policy(q: Tensor, temperature: float) -> Tensor:
    """The temperature times the logarithm of softmax(q / temperature), [B, actions]."""
    return temperature * (q / temperature).log_softmax(1)


def munchausen_targets(
    batch: Batch, q: Tensor, next_quantiles: Tensor, weight: float, temperature: float
) -> Tensor:
    """[B, targets], from Q now, [B, actions], and the quantiles after, [B, targets, actions]."""
    now = soft_log_policy(masked(q, batch.observation), temperature)
    bonus = now.gather(1, batch.action.unsqueeze(1)).clamp(-1, 0)
    then = soft_log_policy(masked(next_quantiles.mean(1), batch.next_observation), temperature)
    soft = next_quantiles - masked(then, batch.next_observation, 0.0).unsqueeze(1)
    value = ((then / temperature).exp().unsqueeze(1) * soft).sum(2)
    return batch.reward.unsqueeze(1) + weight * bonus + batch.discount.unsqueeze(1) * value


class NoisyLinear(nn.Linear):
    """Each call that asks for noise draws its own, whatever the module's mode."""

    def __init__(self, inputs: int, outputs: int, noisy: bool) -> None:
        super().__init__(inputs, outputs)
        self.spread = None
        if noisy:  # The last column is the bias's.
            self.spread = nn.Parameter(torch.full([outputs, inputs + 1], 0.5 / math.sqrt(inputs)))

    def forward(self, features: Tensor, with_noise: bool = False) -> Tensor:
        if self.spread is None or not with_noise:
            return super().forward(features)
        drawn = torch.randn(self.in_features + self.out_features, device=features.device)
        before, after = (drawn.sign() * drawn.abs().sqrt()).tensor_split([self.in_features])
        weight = self.weight.addcmul(self.spread[:, :-1], after.outer(before))
        return nn.functional.linear(features, weight, self.bias.addcmul(self.spread[:, -1], after))


class QuantilePolicy(PolicyModule):
    frequencies: Tensor
    even: Tensor

    def __init__(self, agent: Iqn) -> None:
        super().__init__()
        self._settings = settings = agent.settings
        self.network = agent.network(1)
        self.network.head, width, hidden = nn.Identity(), self.network.width, settings.head_hidden
        self.embedding = nn.Linear(COSINES, width)
        self.hidden = NoisyLinear(width, 2 * hidden, settings.noisy)
        self.state_value = NoisyLinear(hidden, 1, settings.noisy)
        self.advantage = NoisyLinear(hidden, agent.action_size, settings.noisy)
        even = (torch.arange(ACTING_QUANTILES) + 0.5) / ACTING_QUANTILES
        self.register_buffer("frequencies", math.pi * torch.arange(COSINES), persistent=False)
        self.register_buffer("even", even.unsqueeze(0), persistent=False)

    def forward(self, observation: Tensors, state: Tensors, explore: Tensor | None) -> Step:
        if explore is None:
            return Step(self.q_values(observation).argmax(1))
        q = masked(self.sample(observation)[0].mean(1), observation)
        return Step(epsilon_greedy(q.argmax(1), q, explore))

    def quantiles(
        self, observation: Tensors, fractions: Tensor, with_noise: bool = False
    ) -> Tensor:
        """[B, N, actions], for fractions [B, N] or [1, N]."""
        embedded = self.embedding((fractions.unsqueeze(2) * self.frequencies).cos()).relu()
        features = self.network(observation).unsqueeze(1) * embedded
        left, right = self.hidden(features, with_noise).relu().tensor_split(2, dim=2)
        advantage: Tensor = self.advantage(right, with_noise)
        return advantage - advantage.mean(2, keepdim=True) + self.state_value(left, with_noise)  # type: ignore[no-any-return]

    def sample(self, observation: Tensors) -> tuple[Tensor, Tensor]:
        """Quantiles with noise, and their fractions: one from each of equal intervals of 0 to 1."""
        some, count = next(iter(observation.values())), self._settings.quantiles
        offsets = torch.rand(len(some), count, device=some.device)
        fractions = (torch.arange(count, device=some.device) + offsets) / count
        return self.quantiles(observation, fractions, with_noise=True), fractions

    def q_values(self, observation: Tensors) -> Tensor:
        return masked(self.quantiles(observation, self.even).mean(1), observation)

    def value(self, observation: Tensors) -> Tensor:
        return self.q_values(observation).amax(1)


class QuantileLearner(LearnerModule):
    def __init__(self, agent: Iqn, policy: QuantilePolicy) -> None:
        super().__init__(policy)
        self.agent, self.optimizer = agent, agent.optimizer(policy.parameters())
        self.target = Target(policy, agent.settings.tau, agent.settings.target_every_updates)

    def update(self, batch: Batch, progress: Progress) -> Update:
        quantiles, fractions = self.policy.sample(batch.observation)
        with torch.no_grad():
            targets = self._targets(batch, quantiles.mean(1))
        taken = of_action(quantiles, batch.action)
        error = targets.unsqueeze(1) - taken.unsqueeze(2)
        self.optimizer.minimize(loss := batch.mean(self.agent.loss(error, fractions)))
        metrics = {"loss": loss, "value": taken, "gradient_norm": self.optimizer.gradient_norm}
        return Update(error.detach().abs().mean(2).sum(1), metrics)

    def _targets(self, batch: Batch, q: Tensor) -> Tensor:
        """As in BTR, the bonus comes from the online network, which saves a pass."""
        settings, following = self.agent.settings, self.target.sample(batch.next_observation)[0]
        if settings.munchausen:
            scales = settings.munchausen, settings.munchausen_temperature
            return munchausen_targets(batch, q, following, *scales)
        best = masked(following.mean(1), batch.next_observation).argmax(1)
        return batch.reward.unsqueeze(1) + batch.discount.unsqueeze(1) * of_action(following, best)


def of_action(quantiles: Tensor, action: Tensor) -> Tensor:
    """From [B, N, actions] to [B, N]."""
    return quantiles.gather(2, action.view(-1, 1, 1).expand(-1, quantiles.shape[1], 1)).squeeze(2)
