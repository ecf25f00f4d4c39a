"""Normalized advantage functions (Gu et al. 2016): Q-learning with continuous actions.

Q(s, a) = V(s) − ½ (a − μ)ᵀ L Lᵀ (a − μ), so the best action is μ(s), and it is worth V(s).
The head gives V, then μ before its tanh, then L's diagonal, then L's entries below that.
"""

from collections.abc import Mapping
from typing import Any, ClassVar, Literal

import torch
from torch import Tensor

from distrl.agent import (
    Agent,
    Batch,
    Fraction,
    LearnerModule,
    PolicyModule,
    Position,
    Progress,
    Schedule,
    Step,
    Target,
    TdSettings,
    Tensors,
    Transitions,
    Update,
    td_loss,
    value_at,
)

LOG_BOUND = 5.0
"""L's diagonal stays between exp(−5) and exp(5)."""


class Naf(Agent):
    actions = ("continuous",)
    preset: ClassVar[Mapping[str, Any]] = {"extends": "naf"}
    capturable = True

    class Settings(TdSettings):
        body: Literal["mlp", "d2rl"] = "mlp"
        """`d2rl` gives the observation to every hidden layer, and repeats the last width of
        `network.hidden` until there are four."""
        noise: Literal["gaussian", "ou", "precision"] = "gaussian"
        """The exploration noise. `ou` is Ornstein–Uhlenbeck noise. `precision` is drawn from
        N(μ, (LLᵀ)⁻¹), so it is widest in the directions where Q changes least."""
        noise_scale: Schedule = 0.3
        """Multiplies the noise. Actions run from −1 to 1 here, whatever the env's bounds."""
        ou_theta: Fraction = 0.15
        """The share of Ornstein–Uhlenbeck noise that fades with each step."""

    settings: Settings

    def data(self) -> Transitions:
        return Transitions(self.settings.n_step)

    def make_policy(self) -> "NafPolicy":
        return NafPolicy(self)

    def make_learner(self, policy: "NafPolicy") -> "NafLearner":
        return NafLearner(self, policy)

    def exploration(self, position: Position) -> float:
        return value_at(self.settings.noise_scale, position.env_steps)

    def error(self, policy: "NafPolicy", target: Target, batch: Batch) -> tuple[Tensor, Tensor]:
        """The TD errors [B], and the values to log."""
        with torch.no_grad():
            target_q = batch.reward.addcmul(batch.discount, target.value(batch.next_observation))
        value, mean, lower = policy.quadratic(batch.observation)
        return naf_q(value, mean, lower, batch.action) - target_q, value

    def loss(self, error: Tensor) -> Tensor:
        """Of each transition, [B]."""
        return td_loss(error, self.settings.loss)


def naf_q(value: Tensor, mean: Tensor, lower: Tensor, action: Tensor) -> Tensor:
    """Q per item, shape [B], from V [B], μ [B, A], L [B, A, A] and actions [B, A]."""
    projected = ((action - mean).unsqueeze(2) * lower).sum(1)
    return value - projected.square().sum(1) / 2


class NafPolicy(PolicyModule):
    places: Tensor
    """Where each of the head's entries goes in L, flattened."""

    def __init__(self, agent: Naf) -> None:
        super().__init__()
        self._settings, self.size = agent.settings, (size := agent.action_size)
        below = [row * size + column for row in range(size) for column in range(row)]
        places = [*range(0, size * size, size + 1), *below]
        self.register_buffer("places", torch.tensor(places), persistent=False)
        self.network = agent.network(1 + size + len(places), d2rl=agent.settings.body == "d2rl")
        with torch.no_grad():  # μ starts near the middle, and L near the identity.
            for parameter in self.network.head.parameters():
                parameter.mul_(0.1)

    def initial_state(self, count: int) -> Tensors:
        return {"noise": torch.zeros(count, self.size)} if self._settings.noise == "ou" else {}

    def forward(self, observation: Tensors, state: Tensors, explore: Tensor | None) -> Step:
        if explore is None:
            return Step(self.network(observation)[:, 1 : 1 + self.size].tanh())
        value, mean, lower = self.quadratic(observation)
        noise = torch.randn_like(mean)
        if self._settings.noise == "ou":
            noise = noise + (1 - self._settings.ou_theta) * state["noise"]
            state = {"noise": noise}
        elif self._settings.noise == "precision":
            noise = torch.linalg.solve_triangular(lower.mT, noise[..., None], upper=True)[..., 0]
        action = mean.addcmul(explore.unsqueeze(1), noise).clamp_(-1, 1)
        return Step(action, state, q=naf_q(value, mean, lower, action), value=value)

    def quadratic(self, observation: Tensors) -> tuple[Tensor, Tensor, Tensor]:
        """V, μ and L."""
        outputs, size = self.network(observation), self.size
        value, mean, diagonal, below = outputs.tensor_split([1, 1 + size, 1 + 2 * size], dim=1)
        entries = torch.cat([(LOG_BOUND * (diagonal / LOG_BOUND).tanh()).exp(), below], dim=1)
        lower = outputs.new_zeros(len(outputs), size * size).index_copy(1, self.places, entries)
        return value.squeeze(1), mean.tanh(), lower.view(-1, size, size)

    def value(self, observation: Tensors) -> Tensor:
        outputs: Tensor = self.network(observation)
        return outputs[:, 0]


class NafLearner(LearnerModule):
    def __init__(self, agent: Naf, policy: NafPolicy) -> None:
        super().__init__(policy)
        self.agent, self.optimizer = agent, agent.optimizer(policy.parameters())
        self.target = Target(policy, agent.settings.tau, agent.settings.target_every_updates)

    def update(self, batch: Batch, progress: Progress) -> Update:
        error, value = self.agent.error(self.policy, self.target, batch)
        self.optimizer.minimize(loss := batch.mean(self.agent.loss(error)))
        metrics = {"loss": loss, "value": value, "gradient_norm": self.optimizer.gradient_norm}
        return Update(error, metrics)
