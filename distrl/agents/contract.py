"""What an algorithm gives to the roles.

An `Agent` is made once, in the driver, and sent to every process. There it makes a `Model`:

- the learner wraps its model in a `Trainer`, and after each train job calls `Model.publish`;
- an actor passes what was published to `Model.receive`, and acts through an `BehaviourPolicy`;
- the evaluator and a saved policy call `Model.greedy`.
"""

from collections.abc import Callable, Mapping
from dataclasses import dataclass
from typing import Any, ClassVar, NamedTuple, Protocol

import numpy as np
import torch
from torch import Tensor, nn

from distrl.arrays import Array, Changes, Observation, State
from distrl.config.settings import AgentSettings, LearnerSettings, NetworkSettings
from distrl.envs.codec import Codec
from distrl.envs.records import Position
from distrl.networks.encoders import Tensors
from distrl.replay.data_spec import DataSpec
from distrl.replay.episodes import Episodes

CPU = torch.device("cpu")

Q_TAKEN, Q_BEST = "q_taken", "q_best"
"""Columns from which an actor works out first priorities: Q of the action taken, and max Q."""


@dataclass(frozen=True)
class AgentSpec:
    """All that decides a model's shape."""

    settings: AgentSettings
    network: NetworkSettings
    codec: Codec


class Decision(NamedTuple):
    action: Array
    columns: dict[str, Array]
    """Recorded with each step."""


class Batch(NamedTuple):
    """Transitions on the learner's device, [B, ...]."""

    observation: Tensors
    next_observation: Tensors
    action: Tensor
    reward: Tensor
    discount: Tensor
    weight: Tensor


class Footprint(NamedTuple):
    description: str
    nbytes: int
    """Of one copy of the network."""
    multiplications: int
    """In the forward pass of one observation."""
    entries: int = 0
    """The most that its dictionaries hold. Each step adds one at most."""
    entry_bytes: int = 0


class Model(Protocol):
    """Observations have a leading batch axis. Values are in the scale of learning."""

    def greedy(self, observation: Observation) -> Array: ...

    def values(self, observation: Observation) -> Array:
        """[B]: max Q."""

    def q_values(self, observation: Observation) -> Array:
        """[B, actions], with −inf where the mask forbids."""

    def chooser(self) -> nn.Module:
        """`greedy` on tensors, for export. If there is none, `InputError` gives the reason."""

    def observe(self, observation: Mapping[str, Tensor]) -> None:
        """Updates the running normalisation. The learner calls it with all that it samples."""

    def is_due(self) -> bool:
        """Whether enough has changed to be worth publishing now."""

    def publish(self) -> Changes:
        """Copies of the arrays that changed since the last call; at first, of all.

        It does not wait for a GPU: the copies are whole once that has caught up.
        """

    def receive(self, changes: Changes) -> None:
        """Takes arrays that were published. They are read-only."""

    def use_precision(self, precision: str, batch_size: int) -> str:
        """Returns the one in use, `fp32` or `bf16`."""

    def footprint(self) -> Footprint: ...

    def state_dict(self) -> dict[str, Array]: ...

    def load_state_dict(self, state: dict[str, Array]) -> None: ...


class BehaviourPolicy(Protocol):
    """The acting rule of one actor's envs."""

    def follow(self, position: Position) -> None:
        """Called before each rollout, for schedules."""

    def act(self, observation: Observation, first: Array) -> Decision:
        """`first` marks the envs that have just begun an episode."""


class Trainer(Protocol):
    """An agent's is a `ReplayTrainer`, an `EpisodeTrainer` or both, as its data spec says."""

    def metrics(self) -> dict[str, float]:
        """Of the latest update."""

    def state_dict(self) -> State:
        """All but the model."""

    def load_state_dict(self, state: State) -> None: ...


class ReplayTrainer(Trainer, Protocol):
    def update(self, batch: Batch, env_steps: int) -> Tensor:
        """One update. Returns each item's error, without waiting for the device."""


Step = Callable[[Batch], tuple[Tensor, ...]]


class CapturableTrainer(ReplayTrainer, Protocol):
    def step(self, batch: Batch) -> tuple[Tensor, ...]:
        """The part of `update` that a graph can replay: the same calls on the same tensors."""

    def update(self, batch: Batch, env_steps: int, step: Step | None = None) -> Tensor:
        """Moves the schedules, calls `step` in place of its own, and does the periodic work."""


class EpisodeTrainer(Trainer, Protocol):
    def learn(self, episodes: Episodes, env_steps: int) -> None:
        """Learns from whole episodes. With no replay, that counts as one update."""


class Agent(Protocol):
    Settings: ClassVar[type[AgentSettings]]
    actions: ClassVar[tuple[str, ...]]
    """The kinds of action that it can take: "discrete", "continuous"."""
    is_capturable: ClassVar[bool]
    """Whether its trainer is a `CapturableTrainer`."""
    spec: AgentSpec
    data_spec: DataSpec

    def __init__(self, spec: AgentSpec) -> None: ...

    def model(self, device: torch.device = CPU) -> Model: ...

    def behaviour(self, model: Any, envs: int, rng: np.random.Generator) -> BehaviourPolicy:
        """`model` is one that this agent made."""

    def trainer(self, model: Any, settings: LearnerSettings) -> Trainer: ...
