"""A policy on its device: its weights, its reward scale, its precision and its size."""

from collections.abc import Iterator, Mapping
from typing import NamedTuple, TypeVar

import numpy as np
import torch
from torch import Tensor, nn

from distrl.agent.algorithm import AgentSpec
from distrl.agent.modules import PolicyModule, Tables
from distrl.arrays import SAVED_ONLY, WEIGHTS, Array, Changes
from distrl.networks import devices
from distrl.networks.encoders import Encoder
from distrl.networks.ensemble import Ensemble
from distrl.networks.network import Network
from distrl.networks.precision import follow_precision
from distrl.networks.target import Target
from distrl.replay.reward_scale import BUFFER, RewardScale

M = TypeVar("M", bound=nn.Module)


class Footprint(NamedTuple):
    description: str
    nbytes: int
    """Of one copy of the network."""
    multiplications: int
    """In the forward pass of one observation."""
    entries: int = 0
    entry_bytes: int = 0
    """Both are those of its `Tables`."""
    extras_bytes: int = 0
    """Of one step."""


class Model:
    """The learner's is trained and published. The other roles' receive that, and act."""

    def __init__(
        self, policy: PolicyModule, device: torch.device, spec: AgentSpec, is_scaled: bool
    ) -> None:
        """`is_scaled` says whether its values are in the units of the automatic reward scale."""
        self.spec, self.is_scaled = spec, is_scaled
        self._is_auto = spec.settings.reward_scale == "auto"
        self.reward_scale = RewardScale(is_chosen=not self._is_auto)
        """The automatic one. It changes nothing beside a fixed one, which is in the returns."""
        if self._is_auto:
            policy.register_buffer(BUFFER, torch.tensor(self.reward_scale, dtype=torch.float64))
        devices.move(policy, device)
        self.module, self.device, self.bf16 = policy.eval(), device, False

    def fit_reward_scale(self, reward: Array, discount: Array, n_step: int) -> None:
        """The learner calls it with all that it is about to learn from."""
        scale = self.reward_scale
        if self._is_auto and (fitted := scale.fitted(reward, discount, n_step)) != scale:
            self.reward_scale = fitted
            self.module.get_buffer(BUFFER).copy_(torch.tensor(fitted, dtype=torch.float64))

    def publish(self) -> Changes:
        return self.module.publish_changes()

    def is_finite(self, changes: Changes) -> bool:
        """A buffer may well hold an infinity, so only parameters count."""
        arrays = changes.get(WEIGHTS, {}) | changes.get(SAVED_ONLY, {})
        return all(np.isfinite(arrays.get(k, 0)).all() for k, _ in self.module.named_parameters())

    def receive(self, changes: Changes) -> None:
        with torch.inference_mode():  # Acting may have rebound a buffer in that mode.
            self.module.receive_changes(changes)
        self._read_reward_scale()

    def use_precision(self, precision: str, batch_size: int) -> str:
        """Returns the one in use, `fp32` or `bf16`."""
        work = batch_size * self.footprint().multiplications
        self.bf16 = devices.wants_bf16(precision, self.device, work)
        return "bf16" if follow_precision(self.module, self.bf16) and self.bf16 else "fp32"

    def footprint(self) -> Footprint:
        encoders = parts(self.module, Encoder)
        layers = [one.description for one in encoders[:1] if one.description]
        for network in parts(self.module, Network)[:1]:
            layers += [str(layer.out_features) for layer in network.layers]
            layers = layers or ["linear"]
        for ensemble in parts(self.module, Ensemble)[:1]:
            layers += map(str, ensemble.hidden)
        count = sum(one.numel() for one in self.module.parameters() if one.requires_grad)
        learned = f"{', '.join(layers) or type(self.module).__name__}; {count:,} parameters"
        tables = self.module.table_sizes() or Tables("", 0, 0)
        return Footprint(
            "; ".join(filter(None, [learned if count else "no learned layer", tables.description])),
            sum(one.nbytes for one in (*self.module.parameters(), *self.module.buffers())),
            count + sum(one.multiplications for one in encoders),
            tables.entries,
            tables.entry_bytes,
        )

    def state_dict(self) -> dict[str, Array]:
        return self.module.saved_arrays()

    def load_state_dict(self, state: dict[str, Array]) -> None:
        self.module.load_saved_arrays(state)
        self._read_reward_scale()

    def _read_reward_scale(self) -> None:
        if self._is_auto:
            factor, offset, is_chosen = self.module.get_buffer(BUFFER).tolist()
            self.reward_scale = RewardScale(factor, offset, bool(is_chosen))


def parts(module: nn.Module, kind: type[M]) -> list[M]:
    """Its submodules of one kind, each once, less those inside target networks."""

    def walk(one: nn.Module) -> Iterator[nn.Module]:
        yield one
        for child in () if isinstance(one, Target) else one.children():
            yield from walk(child)

    return [one for one in dict.fromkeys(walk(module)) if isinstance(one, kind)]


def observe(module: nn.Module, observation: Mapping[str, Tensor]) -> None:
    for encoder in parts(module, Encoder):
        encoder.observe(observation)
