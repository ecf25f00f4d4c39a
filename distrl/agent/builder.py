"""What the roles need of an algorithm. `adapter.py` gives it for any agent on `distrl.agent`.

A `Builder` is made in the driver, and sent to every process. There it makes a `Model`:

- the learner wraps its model in a `Trainer`, and now and then calls `Model.publish`;
- an actor passes what was published to `Model.receive`, and acts through a `BehaviourPolicy`;
- the evaluator and a saved policy act greedily.
"""

from collections.abc import Callable, Mapping
from typing import Any, NamedTuple, Protocol

import numpy as np
import torch
from torch import Tensor, nn

from distrl.agent import AgentSpec, Batch, Position, SequenceBatch
from distrl.arrays import Array, Changes, Observation, State
from distrl.networks.devices import CPU
from distrl.replay.data_spec import DataSpec
from distrl.replay.episodes import EpisodeRows
from distrl.replay.reward_scale import RewardScale

Q_TAKEN, Q_BEST = "q_taken", "q_best"
"""Columns from which an actor works out first priorities: Q of the action taken, and max Q."""

GreedyPolicy = Callable[[Observation, Array, Array, Array], Array]
"""As `Act` in `envs/eval_envs.py`."""


class Decision(NamedTuple):
    action: Array
    columns: dict[str, Array]
    """Recorded with each step."""
    state: dict[str, Array] = {}  # noqa: RUF012
    """For sequences: the policy's, before it acted."""


class Footprint(NamedTuple):
    description: str
    nbytes: int
    """Of one copy of the network."""
    multiplications: int
    """In the forward pass of one observation."""
    entries: int = 0
    """The most that its dictionaries hold. Each step adds one at most."""
    entry_bytes: int = 0
    extras_bytes: int = 0
    """Of one step."""


class Model(Protocol):
    """Observations have a batch axis. Values are the env's, times any fixed reward scale."""

    module: Any
    device: torch.device
    reward_scale: RewardScale
    """The automatic one. It changes nothing beside a fixed one, which is in the rule of returns."""

    def fit_reward_scale(self, reward: Array, discount: Array, n_step: int) -> None:
        """The learner calls it with all that it is about to learn from."""

    def greedy(self, observation: Observation) -> Array:
        """Raises `InputError` if the action depends on earlier steps too."""

    def greedy_policy(self, envs: int) -> GreedyPolicy: ...

    @property
    def can_sample(self) -> bool:
        """Whether its policy has a distribution. If so, it is a `PolicyModel`."""

    def values(self, observation: Observation) -> Array:
        """[B]: max Q."""

    def q_values(self, observation: Observation) -> Array:
        """[B, actions], with −inf where the mask forbids."""

    def exportable(self) -> nn.Module:
        """From observations and a state to actions and the next. If none, `InputError` says why."""

    def initial_state(self, envs: int) -> dict[str, Tensor]: ...

    def observe(self, observation: Mapping[str, Tensor]) -> None:
        """Updates the running normalisation."""

    def is_due(self) -> bool:
        """Whether enough has changed to be worth publishing now."""

    def publish(self) -> Changes:
        """Copies of the arrays that changed since the last call; at first, of all.

        It does not wait for a GPU: the copies are whole once that has caught up.
        """

    def is_finite(self, changes: Changes) -> bool: ...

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

    def act(self, observation: Observation, first: Array, reward: Array | None = None) -> Decision:
        """`first` marks the envs that have just begun an episode."""

    def peek(self, observation: Observation, reward: Array) -> dict[str, Array]:
        """The columns of a last observation, in which nothing is done."""


class Trainer(Protocol):
    """An agent's is a `ReplayTrainer`, an `EpisodeTrainer` or both, as its data spec says."""

    def metrics(self) -> dict[str, float]:
        """Of the latest update."""

    def state_dict(self) -> State:
        """All but the model."""

    def load_state_dict(self, state: State) -> None: ...


class ReplayTrainer(Trainer, Protocol):
    def observe(self, observation: Mapping[str, Tensor]) -> None:
        """Updates the running normalisation. The learner calls it with all that it samples."""

    def update(self, batch: Batch | SequenceBatch, env_steps: int) -> Tensor | None:
        """One update. Returns new priorities, without waiting for the device."""


class EpisodeTrainer(Trainer, Protocol):
    def learn(self, episodes: EpisodeRows, env_steps: int) -> None:
        """Learns from whole episodes. With no replay, that counts as one update."""


class Builder(Protocol):
    spec: AgentSpec
    data_spec: DataSpec
    why_eager: str | None
    """Why no graph can hold its update, as a clause. If None, its trainer is a `ModuleTrainer`."""

    def check_settings(self) -> None: ...

    def exploration_settings(self) -> set[str]:
        """The names of those that say how much it explores."""

    def with_spec(self, spec: AgentSpec) -> "Builder": ...

    def model(self, device: torch.device = CPU, only_acts: bool = False) -> Model: ...

    def behaviour(self, model: Any, envs: int, rng: np.random.Generator) -> BehaviourPolicy:
        """`model` is one that this builder made."""

    def trainer(self, model: Any, for_graph: bool = False) -> Trainer: ...
