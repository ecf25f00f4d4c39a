"""Double DQN (van Hasselt et al. 2016), with dueling heads (Wang et al. 2016)."""

from collections.abc import Mapping
from typing import Any, ClassVar

import torch
from torch import Tensor, nn

from distrl.agent import (
    Agent,
    Batch,
    Count,
    Epsilon,
    Ladder,
    LearnerModule,
    PolicyModule,
    Position,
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


class Dqn(Agent):
    actions = ("discrete",)
    preset: ClassVar[Mapping[str, Any]] = {"extends": "dqn"}
    capturable = True

    class Settings(TdSettings):
        double: bool = True
        """The online network picks the next action, and the target network values it."""
        dueling: bool = True
        """Q = V + A − mean A."""
        head_hidden: Count | None = None
        """The width of one more layer in the head. With `dueling`, V and A each get their own."""
        epsilon: Epsilon = Ladder()
        """A number; `ladder`, or `{base, spread}`; `{start, end, steps}`; or `{start, end, factor,
        per}`, where `per` is `step` or `episode`."""

    settings: Settings

    def data(self) -> Transitions:
        return Transitions(self.settings.n_step)

    def make_policy(self) -> "QPolicy":
        return QPolicy(self)

    def make_learner(self, policy: "QPolicy") -> "QLearner":
        return QLearner(self, policy)

    def exploration(self, position: Position) -> Any:
        return epsilons(self.settings.epsilon, position)

    def error(self, policy: "QPolicy", target: Target, batch: Batch) -> tuple[Tensor, Tensor]:
        """The TD errors [B], and the values to log."""
        following = batch.next_observation
        with torch.no_grad():
            next_q = target.q_values(following)
            ranking = policy.q_values(following) if self.settings.double else next_q
        q = policy.q(batch.observation)
        return double_q_error(q, batch.action, batch.reward, batch.discount, ranking, next_q), q

    def loss(self, error: Tensor) -> Tensor:
        """Of each transition, [B]."""
        return td_loss(error, self.settings.loss)


def double_q_error(
    q: Tensor,
    action: Tensor,
    reward: Tensor,
    discount: Tensor,
    next_q_online: Tensor,
    next_q_target: Tensor,
) -> Tensor:
    """TD error per item, shape [B]. `discount` is zero where the episode terminated."""
    next_value = next_q_target.gather(1, next_q_online.argmax(1, keepdim=True)).squeeze(1)
    return q.gather(1, action.unsqueeze(1)).squeeze(1) - reward.addcmul(discount, next_value)


class QPolicy(PolicyModule):
    def __init__(self, agent: Dqn) -> None:
        super().__init__()
        settings = agent.settings
        self._streams = [1, agent.action_size] if settings.dueling else [agent.action_size]
        self.network = agent.network(sum(self._streams))
        if settings.head_hidden is not None:
            self.network.head = Streams(self.network.width, settings.head_hidden, self._streams)

    def forward(self, observation: Tensors, state: Tensors, explore: Tensor | None) -> Step:
        q = self.q_values(observation)
        if explore is None:
            return Step(q.argmax(1))
        value, greedy = q.max(1)
        action = epsilon_greedy(greedy, q, explore)
        return Step(action, q=q.gather(1, action.unsqueeze(1)).squeeze(1), value=value)

    def q(self, observation: Tensors) -> Tensor:
        """[B, actions], whatever the mask."""
        outputs: Tensor = self.network(observation)
        if len(self._streams) == 1:
            return outputs
        value, advantage = outputs.split_with_sizes(self._streams, dim=1)
        return advantage + (value - advantage.mean(1, keepdim=True))

    def q_values(self, observation: Tensors) -> Tensor:
        return masked(self.q(observation), observation)

    def value(self, observation: Tensors) -> Tensor:
        return self.q_values(observation).amax(1)


class Streams(nn.ModuleList):
    """Heads side by side, each with a hidden layer of its own."""

    def __init__(self, inputs: int, hidden: int, sizes: list[int]) -> None:
        super().__init__(
            nn.Sequential(nn.Linear(inputs, hidden), nn.ReLU(), nn.Linear(hidden, size))
            for size in sizes
        )

    def forward(self, features: Tensor) -> Tensor:
        return torch.cat([stream(features) for stream in self], dim=1)


class QLearner(LearnerModule):
    def __init__(self, agent: Dqn, policy: QPolicy) -> None:
        super().__init__(policy)
        self.agent, self.optimizer = agent, agent.optimizer(policy.parameters())
        self.target = Target(policy, agent.settings.tau, agent.settings.target_every_updates)

    def update(self, batch: Batch, progress: Progress) -> Update:
        error, q = self.agent.error(self.policy, self.target, batch)
        loss = batch.mean(self.agent.loss(error))
        self.optimizer.minimize(loss)
        norm = self.optimizer.gradient_norm
        return Update(error, {"loss": loss, "value": q, "gradient_norm": norm})
