"""Normalized advantage functions (Gu et al. 2016): Q-learning with continuous actions.

Q(s, a) = V(s) − ½ (a − μ)ᵀ L Lᵀ (a − μ), so the best action is μ(s), and it is worth V(s).
The head gives V, then μ before its tanh, then L's diagonal, then L's entries below that.
"""

from typing import ClassVar, Literal

import numpy as np
import torch
from torch import Tensor

from distrl.agents.contract import CPU, Q_BEST, Q_TAKEN, AgentSpec, Batch, Decision
from distrl.agents.neural import Chooser, NeuralModel
from distrl.agents.temporal import Forward, TemporalSettings, TemporalTrainer
from distrl.arrays import Array, Observation
from distrl.config.settings import AgentSettings, LearnerSettings
from distrl.config.values import Fraction, Schedule, value_at
from distrl.envs.records import Position
from distrl.errors import InputError
from distrl.networks.network import Network
from distrl.replay.data_spec import DataSpec, rule_of

LOG_BOUND = 5.0
"""L's diagonal stays between exp(−5) and exp(5)."""
D2RL_LAYERS = 4


class NafSettings(TemporalSettings):
    body: Literal["mlp", "d2rl"] = "mlp"
    """`d2rl` gives the observation to every hidden layer, and repeats the last width of
    `network.hidden` until there are four."""
    noise: Literal["gaussian", "ou", "precision"] = "gaussian"
    """Independent; Ornstein–Uhlenbeck; or from N(μ, (LLᵀ)⁻¹), so widest where Q cares least."""
    noise_scale: Schedule = 0.3
    """Multiplies the noise. Actions run from −1 to 1 here, whatever the env's bounds."""
    ou_theta: Fraction = 0.15
    """The share of Ornstein–Uhlenbeck noise that fades with each step."""


def triangle(actions: int) -> tuple[Array, Array]:
    """The row and column in L of each of the head's entries for it."""
    rows, columns = np.tril_indices(actions, -1)
    return np.append(np.arange(actions), rows), np.append(np.arange(actions), columns)


def naf_q(value: Tensor, mean: Tensor, lower: Tensor, action: Tensor) -> Tensor:
    """Q per item, shape [B], from V [B], μ [B, A], L [B, A, A] and actions [B, A]."""
    projected = ((action - mean).unsqueeze(2) * lower).sum(1)
    return value - projected.square().sum(1) / 2


class NafNetwork(Network):
    places: Tensor

    def __init__(self, spec: AgentSpec, settings: NafSettings) -> None:
        self.size = size = spec.codec.actions.size
        rows, columns = triangle(size)
        network, dense = spec.network, settings.body == "d2rl"
        if dense:
            hidden = network.hidden + network.hidden[-1:] * (D2RL_LAYERS - len(network.hidden))
            network = network.model_copy(update={"hidden": hidden})
        super().__init__(spec.codec, network, 1 + size + len(rows), dense)
        self.register_buffer("places", torch.tensor(rows * size + columns), persistent=False)
        with torch.no_grad():  # μ starts near the middle, and L near the identity.
            for parameter in self.head.parameters():
                parameter.mul_(0.1)

    def split(self, outputs: Tensor) -> tuple[Tensor, Tensor, Tensor]:
        """V, μ and L."""
        size = self.size
        value, mean, diagonal, below = outputs.tensor_split([1, 1 + size, 1 + 2 * size], dim=1)
        entries = torch.cat([(LOG_BOUND * (diagonal / LOG_BOUND).tanh()).exp(), below], dim=1)
        lower = outputs.new_zeros(len(outputs), size * size).index_copy(1, self.places, entries)
        return value.squeeze(1), mean.tanh(), lower.view(-1, size, size)


class Quadratic:
    """`NafNetwork.split` and `naf_q` in NumPy, which is quicker on small arrays."""

    def __init__(self, outputs: Array, places: tuple[Array, Array]) -> None:
        self._rows, self._columns = places
        self._size = size = outputs.shape[1] - 1 - len(self._rows)
        self.value, self.mean = outputs[:, 0], np.tanh(outputs[:, 1 : 1 + size])
        self._squashed = np.tanh(outputs[:, 1 + size : 1 + 2 * size] / LOG_BOUND)
        self._diagonal = np.exp(LOG_BOUND * self._squashed)
        self.lower = np.zeros((len(outputs), size, size), np.float32)
        self.lower[:, *places] = np.hstack([self._diagonal, outputs[:, 1 + 2 * size :]])

    def q(self, action: Array) -> Array:
        self._offset = action - self.mean
        self._projected = np.einsum("bi,bij->bj", self._offset, self.lower)
        q: Array = self.value - np.einsum("bj,bj->b", self._projected, self._projected) / 2
        return q

    def derivative(self) -> Array:
        """Of the last `q`, by the head's outputs."""
        by_mean = np.einsum("bij,bj->bi", self.lower, self._projected) * (1 - self.mean**2)
        by_entry = -self._offset[:, self._rows] * self._projected[:, self._columns]
        by_entry[:, : self._size] *= self._diagonal * (1 - self._squashed**2)
        return np.hstack([np.ones_like(by_mean[:, :1]), by_mean, by_entry])


class NafModel(NeuralModel[NafNetwork]):
    def greedy(self, observation: Observation) -> Array:
        return np.tanh(self.outputs(observation)[:, 1 : 1 + self.network.size])

    def values(self, observation: Observation) -> Array:
        return self.outputs(observation)[:, 0]

    def chooser(self) -> Chooser:
        size = self.network.size
        return Chooser(self.network, lambda outputs, _: outputs[:, 1 : 1 + size].tanh())

    def q_values(self, observation: Observation) -> Array:
        raise InputError("q_values is for discrete actions. Use value, which is Q of the best one.")


class NoisyMean:
    def __init__(
        self, model: NafModel, settings: NafSettings, envs: int, rng: np.random.Generator
    ) -> None:
        self._model, self._settings, self._rng = model, settings, rng
        self._places = triangle(model.network.size)
        self._drift = np.zeros((envs, model.network.size))
        self._scale = 0.0

    def follow(self, position: Position) -> None:
        self._scale = value_at(self._settings.noise_scale, position.env_steps)

    def act(self, observation: Observation, first: Array) -> Decision:
        quadratic = Quadratic(self._model.outputs(observation), self._places)
        noise: Array = self._rng.standard_normal(self._drift.shape)
        if self._settings.noise == "ou":
            noise = self._drift = (
                noise + (1 - self._settings.ou_theta) * self._drift * ~first[:, None]
            )
        elif self._settings.noise == "precision":
            noise = np.linalg.solve(quadratic.lower.mT, noise[..., None])[..., 0]
        action = (quadratic.mean + self._scale * noise).clip(-1, 1).astype(np.float32)
        return Decision(action, {Q_TAKEN: quadratic.q(action), Q_BEST: quadratic.value})


class Naf:
    Settings: ClassVar[type[AgentSettings]] = NafSettings
    actions: ClassVar[tuple[str, ...]] = ("continuous",)
    is_capturable: ClassVar[bool] = True

    def __init__(self, spec: AgentSpec) -> None:
        assert isinstance(spec.settings, NafSettings)
        self.spec, self.settings = spec, spec.settings
        self.data_spec = DataSpec(rule_of(self.settings, self.settings.n_step))
        self._places = triangle(spec.codec.actions.size)

    def model(self, device: torch.device = CPU) -> NafModel:
        return NafModel(lambda: NafNetwork(self.spec, self.settings), device)

    def behaviour(self, model: NafModel, envs: int, rng: np.random.Generator) -> NoisyMean:
        return NoisyMean(model, self.settings, envs, rng)

    def trainer(self, model: NafModel, settings: LearnerSettings) -> TemporalTrainer[NafNetwork]:
        return TemporalTrainer(model, self, self.settings, settings)

    def error(self, online: NafNetwork, target: NafNetwork, batch: Batch) -> tuple[Tensor, Tensor]:
        with torch.no_grad():
            aim = batch.reward.addcmul(batch.discount, target.forward(batch.next_observation)[:, 0])
        value, mean, lower = online.split(online.forward(batch.observation))
        return naf_q(value, mean, lower, batch.action) - aim, value

    def fused_error(
        self, online: Forward, target: Forward, batch: Batch
    ) -> tuple[Array, Array, Array]:
        aim = batch.reward.numpy() + batch.discount.numpy() * target(batch.next_observation)[:, 0]
        quadratic = Quadratic(online(batch.observation), self._places)
        return quadratic.q(batch.action.numpy()) - aim, quadratic.value, quadratic.derivative()
