"""Double DQN (van Hasselt et al. 2016), with dueling heads (Wang et al. 2016)."""

import numpy as np
import torch
from torch import Tensor, nn

from distrl.agents.contract import CPU, Batch, Blueprint
from distrl.agents.epsilon import Epsilon, EpsilonGreedy, Ladder
from distrl.agents.neural import Network, NeuralModel
from distrl.agents.temporal import TemporalSettings, TemporalTrainer
from distrl.arrays import MASK, Array, Observation
from distrl.config.settings import LearnerSettings
from distrl.config.values import Count
from distrl.networks.encoders import Tensors
from distrl.networks.torso import Torso
from distrl.replay.diet import Diet, rule_of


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


def masked(q: Tensor, observation: Tensors) -> Tensor:
    return q.where(observation[MASK], -torch.inf) if MASK in observation else q


class QNetwork(Network):
    def __init__(self, blueprint: Blueprint, settings: DqnSettings) -> None:
        super().__init__()
        self.torso = Torso(blueprint.codec, blueprint.network)

        def head(outputs: int) -> nn.Module:
            width, hidden = self.torso.width, settings.head_hidden
            if hidden is None:
                return nn.Linear(width, outputs)
            return nn.Sequential(nn.Linear(width, hidden), nn.ReLU(), nn.Linear(hidden, outputs))

        self.action_head = head(blueprint.codec.actions.size)
        self.value_head = head(1) if settings.dueling else None

    def forward(self, observation: Tensors) -> Tensor:
        """[B, actions]."""
        features = self.torso.forward(observation)
        q: Tensor = self.action_head.forward(features)
        if self.value_head is not None:
            q = q + (self.value_head.forward(features) - q.mean(1, keepdim=True))
        return q


class QModel(NeuralModel[QNetwork]):
    def q_values(self, observation: Observation) -> Array:
        with torch.inference_mode():
            tensors = self.tensors(observation)
            return masked(self.network.forward(tensors), tensors).cpu().numpy()

    def greedy(self, observation: Observation) -> Array:
        return np.argmax(self.q_values(observation), axis=1)

    def values(self, observation: Observation) -> Array:
        return np.max(self.q_values(observation), axis=1)


class Dqn:
    Settings = DqnSettings
    actions = ("discrete",)

    def __init__(self, blueprint: Blueprint) -> None:
        assert isinstance(blueprint.settings, DqnSettings)
        self.blueprint, self.settings = blueprint, blueprint.settings
        self.diet = Diet(rule_of(self.settings, self.settings.n_step))

    def model(self, device: torch.device = CPU) -> QModel:
        return QModel(lambda: QNetwork(self.blueprint, self.settings), device)

    def explorer(self, model: QModel, envs: int, rng: np.random.Generator) -> EpsilonGreedy:
        return EpsilonGreedy(model, self.settings.epsilon, self.blueprint.codec.actions, envs, rng)

    def trainer(self, model: QModel, settings: LearnerSettings) -> TemporalTrainer[QNetwork]:
        return TemporalTrainer(model, self._error, self.settings, settings)

    def _error(self, online: QNetwork, target: QNetwork, batch: Batch) -> tuple[Tensor, Tensor]:
        following = batch.next_observation
        with torch.no_grad():
            next_q = target.forward(following)
            chooser = masked(
                online.forward(following) if self.settings.double else next_q, following
            )
        q = online.forward(batch.observation)
        return double_q_error(q, batch.action, batch.reward, batch.discount, chooser, next_q), q
