"""Recurrent replay distributed DQN (Kapturowski et al. 2019)."""

from collections.abc import Mapping
from typing import Any, ClassVar

import torch
from torch import Tensor, nn

from distrl.agent import (
    Agent,
    Count,
    Epsilon,
    Fraction,
    Ladder,
    LearnerModule,
    PolicyModule,
    Position,
    Progress,
    SequenceBatch,
    Sequences,
    Step,
    Target,
    TdSettings,
    Tensors,
    Update,
    Whole,
    epsilon_greedy,
    epsilons,
    masked,
    td_loss,
)

EPSILON = 1e-3
"""Keeps the inverse of the value rescaling from growing without bound."""


class R2d2(Agent):
    actions = ("discrete",)
    preset: ClassVar[Mapping[str, Any]] = {"extends": "r2d2"}
    capturable = True

    class Settings(TdSettings):
        fixed = (
            *TdSettings.fixed,
            "lstm_size",
            "head_hidden",
            "sequence_steps",
            "burn_in_steps",
            "n_step",
            "rescale_values",
        )

        sequence_steps: Count = 40
        """The steps of a sequence that are learned from. Sequences overlap by half of them."""
        burn_in_steps: Whole = 8
        """Steps before those, which only bring the stored state up to date."""
        lstm_size: Count = 64
        """The LSTM's units."""
        head_hidden: Count = 64
        """The width of the layer that V and A each have after the LSTM."""
        rescale_values: bool = True
        """Compresses values to roughly their square root, so that rewards need no clipping."""
        priority_mix: Fraction = 0.9
        """The share of a sequence's largest error in its priority. The rest is its mean error."""
        epsilon: Epsilon = Ladder()
        """As for `dqn`."""

    settings: Settings

    def data(self) -> Sequences:
        settings = self.settings
        return Sequences(settings.sequence_steps, settings.burn_in_steps, settings.n_step)

    def make_policy(self) -> "RecurrentPolicy":
        return RecurrentPolicy(self)

    def make_learner(self, policy: "RecurrentPolicy") -> "RecurrentLearner":
        return RecurrentLearner(self, policy)

    def exploration(self, position: Position) -> Any:
        return epsilons(self.settings.epsilon, position)

    def loss(self, error: Tensor) -> Tensor:
        """Of each step, [B, steps]."""
        return td_loss(error, self.settings.loss)


def rescaled(value: Tensor) -> Tensor:
    return value.sign() * ((value.abs() + 1).sqrt() - 1) + EPSILON * value


def unrescaled(value: Tensor) -> Tensor:
    """The inverse of `rescaled`, in a form that keeps float32's precision near zero."""
    shifted = value.abs() + 1 + EPSILON
    return value.sign() * ((2 * shifted / (1 + (1 + 4 * EPSILON * shifted).sqrt())).square() - 1)


def mixed_priority(error: Tensor, counts: Tensor, mix: float) -> Tensor:
    """[B], from errors [B, steps] that are zero where `counts` is false."""
    mean = error.abs().sum(1) / counts.sum(1).clamp(min=1)
    return mean.lerp(error.abs().amax(1), mix)


class RecurrentPolicy(PolicyModule):
    """The LSTM is written out, since a sequence may hold the start of an episode at any step."""

    def __init__(self, agent: R2d2) -> None:
        super().__init__()
        self.size, self.units = agent.action_size, agent.settings.lstm_size
        self.network, hidden = agent.network(1), agent.settings.head_hidden
        self.network.head = nn.Identity()
        self.entry = nn.Linear(self.network.width + self.size + 1, 4 * self.units)
        self.loop = nn.Parameter(nn.init.orthogonal_(torch.empty(self.units, 4 * self.units)))
        self.hidden = nn.Linear(self.units, 2 * hidden)
        self.state_value, self.advantage = nn.Linear(hidden, 1), nn.Linear(hidden, self.size)
        with torch.no_grad():  # The units start with memories from 2 steps to a sequence long.
            forget = torch.empty(self.units).uniform_(1, agent.settings.sequence_steps + 1).log()
            self.entry.bias[: 2 * self.units] = torch.cat([-forget, forget])

    def initial_state(self, count: int) -> Tensors:
        """distrl fills `last_reward` in before each step. `last_action` is one-hot."""
        sizes = {"hidden": self.units, "cell": self.units, "last_action": self.size}
        state = {name: torch.zeros(count, size) for name, size in sizes.items()}
        return state | {"last_reward": torch.zeros(count)}

    def forward(self, observation: Tensors, state: Tensors, explore: Tensor | None) -> Step:
        inputs = self.inputs(self.network(observation), state["last_action"], state["last_reward"])
        hidden, cell = self.step(inputs, state["hidden"], state["cell"])
        action = (q := masked(self.q(hidden), observation)).argmax(1)
        action = action if explore is None else epsilon_greedy(action, q, explore)
        return Step(
            action, state | {"hidden": hidden, "cell": cell, "last_action": self.one_hot(action)}
        )

    def unroll(self, batch: SequenceBatch, burn_in: int) -> Tensor:
        """Q of each step after the burn-in, [B, steps, actions], whatever the mask."""
        going_on, before = (~batch.first).float().unsqueeze(2), self.one_hot(batch.action[:, :-1])
        last_action = torch.cat([batch.state["last_action"].unsqueeze(1), before], 1) * going_on
        hidden, cell, outputs = batch.state["hidden"], batch.state["cell"], list[Tensor]()
        for part in (slice(burn_in), slice(burn_in, None))[not burn_in :]:
            with torch.set_grad_enabled(torch.is_grad_enabled() and part.stop is None):
                seen = {
                    key: values[:, part].flatten(0, 1) for key, values in batch.observation.items()
                }
                features = self.network(seen).unflatten(0, (len(hidden), -1))
                inputs, outputs = (
                    self.inputs(features, last_action[:, part], batch.last_reward[:, part]),
                    [],
                )
                for given, keep in zip(inputs.unbind(1), going_on[:, part].unbind(1), strict=True):
                    hidden, cell = self.step(given, hidden * keep, cell * keep)
                    outputs.append(hidden)
        return self.q(torch.stack(outputs, 1))

    def inputs(self, features: Tensor, last_action: Tensor, last_reward: Tensor) -> Tensor:
        reward = last_reward.sign() * (last_reward.abs() + 1).log()
        inputs: Tensor = self.entry(torch.cat([features, last_action, reward.unsqueeze(-1)], -1))
        return inputs

    def step(self, inputs: Tensor, hidden: Tensor, cell: Tensor) -> tuple[Tensor, Tensor]:
        gates, new = inputs.addmm(hidden, self.loop).split_with_sizes(
            [3 * self.units, self.units], 1
        )
        take, keep, give = gates.sigmoid().split_with_sizes([self.units] * 3, 1)
        cell = (keep * cell).addcmul(take, new.tanh())
        return give * cell.tanh(), cell

    def q(self, hidden: Tensor) -> Tensor:
        left, right = self.hidden(hidden).relu().tensor_split(2, dim=-1)
        advantage, value = self.advantage(right), self.state_value(left)
        q: Tensor = value + advantage - advantage.mean(-1, keepdim=True)
        return q

    def one_hot(self, action: Tensor) -> Tensor:
        return (action.unsqueeze(-1) == torch.arange(self.size, device=action.device)).float()


class RecurrentLearner(LearnerModule):
    def __init__(self, agent: R2d2, policy: RecurrentPolicy) -> None:
        super().__init__(policy)
        self.agent, self.optimizer = agent, agent.optimizer(policy.parameters())
        self.target = Target(policy, agent.settings.tau, agent.settings.target_every_updates)

    def update(self, batch: SequenceBatch, progress: Progress) -> Update:
        settings = self.agent.settings
        burn_in, steps = settings.burn_in_steps, settings.sequence_steps
        there, back = (rescaled, unrescaled) if settings.rescale_values else (torch.clone,) * 2
        q, learned = self.policy.unroll(batch, burn_in), slice(burn_in, burn_in + steps)
        with torch.no_grad():
            best = masked(q, {k: v[:, burn_in:] for k, v in batch.observation.items()}).argmax(2)
            values = back(
                self.target.unroll(batch, burn_in).gather(2, best.unsqueeze(2)).squeeze(2)
            )
            later = values.gather(1, batch.next_step[:, learned] - burn_in)
            target = there(batch.reward[:, learned] + batch.discount[:, learned] * later)
        taken = q[:, :steps].gather(2, batch.action[:, learned, None]).squeeze(2)
        error = (taken - target) * (counts := batch.stepped[:, learned])
        self.optimizer.minimize(loss := batch.mean(self.agent.loss(error).mean(1)))
        metrics = {"loss": loss, "value": values, "gradient_norm": self.optimizer.gradient_norm}
        return Update(mixed_priority(error.detach(), counts, settings.priority_mix), metrics)
