"""Writing an agent: a policy, a learner, and the kind of data that it learns from.

All that this module exports is public. Shapes use B for the envs or the batch. A discrete action
is an index, [B]. A continuous one is [B, action_size], and runs from −1 to 1 whatever the env's
bounds. A factored one is [B, action_size] too: an index for each discrete element, as a float, and
then the continuous elements.
"""

from collections.abc import Callable, Iterable, Mapping
from typing import Annotated, Any, ClassVar, Literal, NamedTuple, Self

import torch
from pydantic import ConfigDict, Field, model_validator
from torch import Tensor, nn

from distrl.agent.batches import (
    Batch,
    EpisodeBatch,
    Minibatch,
    Progress,
    RolloutBatch,
    SequenceBatch,
)
from distrl.arrays import MASK, Array
from distrl.config.epsilon import Epsilon, Ladder, epsilons
from distrl.config.settings import AgentSettings, LearnerSettings, NetworkSettings
from distrl.config.values import (
    Conflict,
    Count,
    Fraction,
    NonNegative,
    Number,
    Position,
    Positive,
    Schedule,
    Whole,
    value_at,
)
from distrl.envs.spaces.codec import Codec
from distrl.errors import InputError
from distrl.networks.encoders import Encoder, Tensors
from distrl.networks.ensemble import Ensemble
from distrl.networks.heads import ActionHead
from distrl.networks.network import Network
from distrl.networks.optimizer import Optimizer
from distrl.networks.target import Target
from distrl.replay.data_spec import Episodes, Rollouts, Sequences, Transitions

__all__ = [
    "Agent",
    "Batch",
    "Count",
    "EpisodeBatch",
    "Episodes",
    "Epsilon",
    "Fraction",
    "InputError",
    "Ladder",
    "LearnerModule",
    "Minibatch",
    "NonNegative",
    "Number",
    "PolicyModule",
    "Position",
    "Positive",
    "Progress",
    "RolloutBatch",
    "Rollouts",
    "Schedule",
    "SequenceBatch",
    "Sequences",
    "Step",
    "Target",
    "TdSettings",
    "Tensors",
    "Transitions",
    "Update",
    "Whole",
    "epsilon_greedy",
    "epsilons",
    "masked",
    "standardized",
    "td_loss",
    "value_at",
]


class AgentSpec(NamedTuple):
    """All that an agent is made from."""

    settings: AgentSettings
    network: NetworkSettings
    codec: Codec
    learner: LearnerSettings = LearnerSettings()


class Step(NamedTuple):
    """What a policy does in B envs."""

    action: Tensor
    state: Tensors | None = None
    """For the next call. None keeps it as it was."""
    extras: Tensors | None = None
    """Each [B, ...]. They are recorded with the step, and come back in the batch."""
    q: Tensor | None = None
    value: Tensor | None = None
    """Q of `action`, and the observation's value, each [B]. With both, a new transition's priority
    is its TD error. Without, it is the highest priority so far."""


class Update(NamedTuple):
    priorities: Tensor | None = None
    """[B], usually TD errors: their sign is dropped. None keeps the priorities as they were."""
    metrics: Mapping[str, Tensor | float] | None = None
    """The mean of each is logged, as `learner/<name>`."""


class PolicyModule(nn.Module):
    """What acts. Its whole `state_dict` is broadcast, saved and exported.

    It may also define `value(observation)`, [B], and `q_values(observation)`, [B, actions], which
    a loaded policy then offers. With `distribution(observation)` and no state, it is evaluated and
    saved as a policy that samples, where that is clearly better.
    """

    saved_only: ClassVar[tuple[str, ...]] = ()
    """Submodules that `forward` does not need, so that actors never get them."""

    def initial_state(self, count: int) -> Tensors:
        """Each [count, ...]. An env's state goes back to this at the start of each episode.

        If it has a `last_reward`, [count], distrl writes the env's reward there before each step.
        """
        return {}

    def forward(self, observation: Tensors, state: Tensors, explore: Tensor | None) -> Step:
        """`explore` is [B], from `Agent.exploration`. None asks for the best action."""
        raise NotImplementedError


class LearnerModule(nn.Module):
    """What learns. Its `state_dict` and the optimisers among its attributes go into checkpoints."""

    def __init__(self, policy: Any) -> None:
        super().__init__()
        self.policy = policy
        self._periodic: list[tuple[int, Callable[[Any, Progress], Update | None]]] = []

    def update(self, batch: Any, progress: Progress) -> Update | None:
        """`batch` is a `Batch`, `SequenceBatch`, `Minibatch` or `EpisodeBatch`, as `data` asks."""
        raise NotImplementedError

    def prepare(self, rollouts: RolloutBatch, progress: Progress) -> Tensors:
        """For `Rollouts`: the `targets` of a round's minibatches, each [N, ...]. No gradients."""
        return {}

    def every(self, updates: int, work: Callable[[Any, Progress], Update | None]) -> None:
        """Has `work` called after every so many updates, with that update's arguments."""
        self._periodic.append((updates, work))


class Agent:
    """An algorithm. Each process makes its own, and calls the methods that it needs."""

    class Settings(AgentSettings):
        """The fields of a subclass become the `agent.*` settings."""

        model_config = ConfigDict(validate_default=True)

    actions: ClassVar[tuple[str, ...]] = ("discrete", "continuous")
    """With "factored" before "discrete", a space of several elements is not enumerated. With it
    after, only one that is small enough is."""
    preset: ClassVar[Mapping[str, Any]] = {}
    """The settings that a run starts from when the agent itself is given as the config."""
    capturable: ClassVar[bool] = False
    """Claims that each update does the same work on the same tensors, so that a CUDA graph can
    replay it. A subclass does not inherit the claim."""

    def __init_subclass__(cls) -> None:
        cls.capturable = vars(cls).get("capturable", False)

    def __init__(self, spec: AgentSpec) -> None:
        self._spec, self._optimizers = spec, list[Optimizer]()
        self.settings: Any = spec.settings
        self.learner_settings = spec.learner
        self.action_size = spec.codec.actions.size
        self.is_discrete = spec.codec.actions.kind == "discrete"

    def check_settings(self) -> None:
        """Raises `InputError` for settings that cannot work. Only training calls it."""

    def data(self) -> Transitions | Sequences | Rollouts | Episodes:
        return Transitions()

    def make_policy(self) -> PolicyModule:
        raise NotImplementedError

    def make_learner(self, policy: Any) -> LearnerModule:
        raise NotImplementedError

    def exploration(self, position: Position) -> Array | float:
        """The policy's `explore`, for all of an actor's envs or for each, in the next rollout."""
        return 1.0

    def encoder(self) -> Encoder:
        """A new module from this env's observations to features, [B, its `width`]."""
        return Encoder(self._spec.codec, self._spec.network)

    def network(self, outputs: int, extra_inputs: int = 0, d2rl: bool = False) -> Network:
        """A new encoder, with the hidden layers of the `network` settings and a linear `head`."""
        return Network(self._spec.codec, self._spec.network, outputs, extra_inputs, d2rl)

    def ensemble(
        self, members: int, inputs: int, outputs: int, hidden: list[int] | None = None
    ) -> Ensemble:
        """New MLPs that run as one, from features [B, inputs] to [members, B, outputs]."""
        network = self._spec.network
        sizes = [inputs, *(network.hidden if hidden is None else hidden), outputs]
        return Ensemble(members, sizes, network.layer_norm)

    def action_head(self, initial_std: float = 0.5) -> ActionHead:
        """A new module from a network's outputs, [B, its `width`], to this env's actions."""
        return ActionHead(self._spec.codec.actions, initial_std)

    def optimizer(self, parameters: Iterable[Tensor], lr: Schedule | None = None) -> Optimizer:
        """One that follows the `learner` settings. No parameter may be in two."""
        self._optimizers.append(Optimizer(parameters, self._spec.learner, lr))
        return self._optimizers[-1]


class TdSettings(Agent.Settings):
    """For agents that learn from TD errors against a target network."""

    alternatives = ("target_every_updates", "tau")

    n_step: Annotated[Count, Field(le=10_000)] = 3
    """Rewards summed before bootstrapping."""
    loss: Literal["huber", "squared"] = "huber"
    """Half the squared TD error; `huber` makes it linear beyond 1."""
    target_every_updates: Count | None = None
    """Updates between copies to the target network. Setting it turns an inherited `tau` off."""
    tau: Annotated[Positive, Field(le=1)] | None = 0.005
    """The target network's soft step after each update. Setting it turns an inherited
    `target_every_updates` off. If both are set, a soft step takes the place of each copy."""

    @classmethod
    def __pydantic_init_subclass__(cls, **options: Any) -> None:
        if set(cls.alternatives) & set(cls.__annotations__) == {"target_every_updates"}:
            raise TypeError("with a default for target_every_updates, give tau one too: None")

    @model_validator(mode="after")
    def _target_moves(self) -> Self:
        if self.tau is None and self.target_every_updates is None:
            raise Conflict(
                "the target network would never move. Set agent.tau or agent.target_every_updates.",
                "tau",
                "target_every_updates",
            )
        return self


def td_loss(error: Tensor, kind: str) -> Tensor:
    """Half the square of each error. With `huber`, it is linear beyond 1."""
    if kind == "huber":
        return nn.functional.huber_loss(error, torch.zeros_like(error), "none")
    return error.square() / 2


def masked(scores: Tensor, observation: Tensors, fill: float = -torch.inf) -> Tensor:
    """`scores` [B, actions], with `fill` for the actions that the env's mask forbids."""
    return scores.where(observation[MASK], fill) if MASK in observation else scores


def epsilon_greedy(greedy: Tensor, q: Tensor, epsilon: Tensor) -> Tensor:
    """`greedy` [B] or, with probability `epsilon` [B], a random action whose Q is not −inf."""
    random = torch.rand_like(q).masked_fill_(q.isneginf(), -1).argmax(1)
    return random.where(torch.rand_like(epsilon) < epsilon, greedy)


def standardized(values: Tensor) -> Tensor:
    """With a mean of 0 and a deviation of 1; all zero if they are the same, but for rounding."""
    deviation, rounding = values.std(correction=0), 1e-12 if values.dtype == torch.float64 else 1e-6
    return ((values - values.mean()) / deviation).where(
        deviation > rounding * values.abs().max(), 0
    )
