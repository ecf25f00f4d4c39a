"""The base of every agent, and the parts that it offers."""

from collections.abc import Iterable, Mapping
from typing import Any, ClassVar, NamedTuple

from pydantic import ConfigDict
from torch import Tensor

from distrl.agent.modules import LearnerModule, PolicyModule
from distrl.arrays import Array
from distrl.config.settings import AgentSettings, LearnerSettings, NetworkSettings
from distrl.config.values import (
    Position,
    Schedule,
)
from distrl.envs.spaces.codec import Codec
from distrl.networks.encoders import Encoder, Privileged
from distrl.networks.ensemble import Ensemble
from distrl.networks.heads import ActionHead
from distrl.networks.network import Network
from distrl.networks.optimizer import Optimizer
from distrl.replay.kinds.kind import Kind
from distrl.replay.kinds.transitions import Transitions


class AgentSpec(NamedTuple):
    """All that an agent is made from."""

    settings: AgentSettings
    network: NetworkSettings
    codec: Codec
    learner: LearnerSettings = LearnerSettings()
    limits: dict[str, float] = {}  # noqa: RUF012
    """`eval.at_most`."""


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
        self._is_making_learner = self._has_critic = False
        self.learner_settings, self.limits = spec.learner, spec.limits
        self.action_size = spec.codec.actions.size
        self.is_discrete = spec.codec.actions.kind == "discrete"

    def check_settings(self) -> None:
        """Raises `InputError` for settings that cannot work. Only training calls it."""

    def data(self) -> Kind:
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
        return Encoder(self._codec(), self._spec.network)

    def privileged(self, width: int) -> Privileged:
        """A new module from a policy's features and the observation to those of its critics."""
        self._has_critic = True
        return Privileged(self._spec.codec, self._spec.network, width)

    def network(
        self, outputs: int, extra_inputs: int = 0, d2rl: bool = False, batch_norm: bool = False
    ) -> Network:
        """A new encoder, with the hidden layers of the `network` settings and a linear `head`."""
        return Network(self._codec(), self._spec.network, outputs, extra_inputs, d2rl, batch_norm)

    def ensemble(
        self,
        members: int,
        inputs: int,
        outputs: int,
        hidden: list[int] | None = None,
        batch_norm: bool = False,
    ) -> Ensemble:
        """New MLPs that run as one, from features [B, inputs] to [members, B, outputs]."""
        network = self._spec.network
        sizes = [inputs, *(network.hidden if hidden is None else hidden), outputs]
        return Ensemble(members, sizes, network.layer_norm, batch_norm)

    def action_head(self, initial_std: float = 0.5) -> ActionHead:
        """A new module from a network's outputs, [B, its `width`], to this env's actions."""
        return ActionHead(self._spec.codec.actions, initial_std)

    def optimizer(self, parameters: Iterable[Tensor], lr: Schedule | None = None) -> Optimizer:
        """One that follows the `learner` settings. No parameter may be in two."""
        self._optimizers.append(Optimizer(parameters, self._spec.learner, lr))
        return self._optimizers[-1]

    def _codec(self) -> Codec:
        """What the learner makes is no part of the policy, and so may see everything."""
        self._has_critic |= self._is_making_learner
        return self._spec.codec if self._is_making_learner else self._spec.codec.public
