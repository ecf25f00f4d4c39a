"""Double DQN (van Hasselt et al. 2016), with dueling heads (Wang et al. 2016)."""

from typing import ClassVar

import numpy as np
import torch
from torch import Tensor, nn

from distrl.agents.contract import CPU, AgentSpec, Batch
from distrl.agents.epsilon import Epsilon, EpsilonGreedy, Ladder
from distrl.agents.neural import Chooser, NeuralModel, masked
from distrl.agents.temporal import Forward, TemporalSettings, TemporalTrainer
from distrl.arrays import MASK, Array, Observation
from distrl.config.settings import AgentSettings, LearnerSettings
from distrl.config.values import Count
from distrl.networks.encoders import Tensors
from distrl.networks.network import Network
from distrl.replay.data_spec import DataSpec, rule_of


class DqnSettings(TemporalSettings):
    double: bool = True
    """The online network picks the next action, and the target network values it."""
    dueling: bool = True
    """Q = V + A − mean A."""
    head_hidden: Count | None = None
    """The width of one more layer in the head. With `dueling`, V and A each get their own."""
    epsilon: Epsilon = Ladder()
    """A number; `ladder`, or `{base, spread}`; `{start, end, steps}`; or `{start, end, factor,
    per}`, where `per` is `step` or `episode`."""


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


class QNetwork(Network):
    def __init__(self, spec: AgentSpec, settings: DqnSettings) -> None:
        actions = spec.codec.actions.size
        self._streams = [1, actions] if settings.dueling else [actions]
        self._head_hidden = settings.head_hidden
        super().__init__(spec.codec, spec.network, sum(self._streams))

    def make_head(self, inputs: int, outputs: int) -> nn.Module:
        if self._head_hidden is None:
            return super().make_head(inputs, outputs)
        return Streams(inputs, self._head_hidden, self._streams)

    def forward(self, observation: Tensors) -> Tensor:
        """[B, actions]."""
        outputs = super().forward(observation)
        if len(self._streams) == 1:
            return outputs
        value, advantage = outputs.split_with_sizes(self._streams, dim=1)
        return advantage + (value - advantage.mean(1, keepdim=True))


class Streams(nn.ModuleList):
    """Heads side by side, each with a hidden layer of its own."""

    def __init__(self, inputs: int, hidden: int, sizes: list[int]) -> None:
        super().__init__(
            nn.Sequential(nn.Linear(inputs, hidden), nn.ReLU(), nn.Linear(hidden, size))
            for size in sizes
        )

    def forward(self, features: Tensor) -> Tensor:
        return torch.cat([stream(features) for stream in self], dim=1)


class QModel(NeuralModel[QNetwork]):
    def q_values(self, observation: Observation) -> Array:
        q = self.outputs(observation)
        return np.where(observation[MASK], q, -np.inf) if MASK in observation else q

    def greedy(self, observation: Observation) -> Array:
        return np.asarray(self.q_values(observation).argmax(axis=1))

    def values(self, observation: Observation) -> Array:
        return np.asarray(self.q_values(observation).max(axis=1))

    def chooser(self) -> Chooser:
        return Chooser(self.network, lambda q, observation: masked(q, observation).argmax(1))


class Dqn:
    Settings: ClassVar[type[AgentSettings]] = DqnSettings
    actions: ClassVar[tuple[str, ...]] = ("discrete",)
    is_capturable: ClassVar[bool] = True

    def __init__(self, spec: AgentSpec) -> None:
        assert isinstance(spec.settings, DqnSettings)
        self.spec, self.settings = spec, spec.settings
        self.data_spec = DataSpec(rule_of(self.settings, self.settings.n_step))

    def model(self, device: torch.device = CPU) -> QModel:
        return QModel(lambda: QNetwork(self.spec, self.settings), device)

    def behaviour(self, model: QModel, envs: int, rng: np.random.Generator) -> EpsilonGreedy:
        return EpsilonGreedy(model, self.settings.epsilon, self.spec.codec.actions, envs, rng)

    def trainer(self, model: QModel, settings: LearnerSettings) -> TemporalTrainer[QNetwork]:
        return TemporalTrainer(model, self, self.settings, settings)

    def error(self, online: QNetwork, target: QNetwork, batch: Batch) -> tuple[Tensor, Tensor]:
        following = batch.next_observation
        with torch.no_grad():
            next_q = target.forward(following)
            chooser = masked(
                online.forward(following) if self.settings.double else next_q, following
            )
        q = online.forward(batch.observation)
        return double_q_error(q, batch.action, batch.reward, batch.discount, chooser, next_q), q

    def fused_error(
        self, online: Forward, target: Forward, batch: Batch
    ) -> tuple[Array, Array, Array]:
        following, action = batch.next_observation, batch.action.numpy()
        dueling, next_outputs = self.settings.dueling, target(following)
        # V and the mean advantage are the same for all actions, so they do not sway the choice.
        chooser = (online(following) if self.settings.double else next_outputs)[:, int(dueling) :]
        if MASK in following:
            chooser = np.where(following[MASK].numpy(), chooser, -np.inf)
        next_value = self._q(next_outputs, chooser.argmax(axis=1))
        outputs = online(batch.observation)
        derivative = np.zeros(outputs.shape, np.float32)
        if dueling:
            derivative[:, 1:], derivative[:, 0] = -1 / (outputs.shape[1] - 1), 1
        derivative[np.arange(len(action)), action + dueling] += 1
        aim = batch.reward.numpy() + batch.discount.numpy() * next_value
        error = np.einsum("bo,bo->b", outputs, derivative) - aim
        return error, outputs[:, 0] if dueling else outputs, derivative

    def _q(self, outputs: Array, action: Array) -> Array:
        """Q of one action for each item, from the head's outputs."""
        q: Array = outputs[np.arange(len(action)), action + self.settings.dueling]
        if self.settings.dueling:
            q += outputs[:, 0] - np.einsum("ba->b", outputs[:, 1:]) / (outputs.shape[1] - 1)
        return q
