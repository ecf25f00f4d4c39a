"""What all models that hold a torch module have in common."""

from collections.abc import Iterator, Mapping
from typing import Generic, TypeVar

import numpy as np
import torch
from torch import Tensor, nn

from distrl.agent.builder import Footprint
from distrl.arrays import SAVED_ONLY, Array, Changes
from distrl.config.settings import AgentSettings
from distrl.networks import devices
from distrl.networks.encoders import Encoder
from distrl.networks.ensemble import Ensemble
from distrl.networks.network import Network
from distrl.networks.precision import follow_precision
from distrl.networks.state import load_arrays, to_arrays
from distrl.networks.target import Target
from distrl.replay.reward_scale import BUFFER, RewardScale

WEIGHTS = "weights"

M = TypeVar("M", bound=nn.Module)


class TorchModel(Generic[M]):
    """Publishes and saves the module's whole `state_dict`."""

    def __init__(
        self,
        module: M,
        device: torch.device,
        settings: AgentSettings,
        saved_only: tuple[str, ...] = (),
    ) -> None:
        if settings.reward_scale == "auto":
            module.register_buffer(
                BUFFER, torch.tensor(RewardScale(is_chosen=False), dtype=torch.float64)
            )
        devices.move(module, device)
        self.module, self.device, self.bf16 = module.eval(), device, False
        self._saved_only, self._is_auto = saved_only, settings.reward_scale == "auto"
        self.reward_scale = RewardScale(is_chosen=not self._is_auto)

    def fit_reward_scale(self, reward: Array, discount: Array, n_step: int) -> None:
        if self._is_auto:
            before, self.reward_scale = (
                self.reward_scale,
                self.reward_scale.fitted(reward, discount, n_step),
            )
            if self.reward_scale != before:
                self.module.get_buffer(BUFFER).copy_(
                    torch.tensor(self.reward_scale, dtype=torch.float64)
                )

    def observe(self, observation: Mapping[str, Tensor]) -> None:
        observe(self.module, observation)

    def initial_state(self, envs: int) -> dict[str, Tensor]:
        return {}

    @property
    def can_sample(self) -> bool:
        return False

    def is_due(self) -> bool:
        return True

    def publish(self) -> Changes:
        changes: Changes = {WEIGHTS: {}}
        for name, array in to_arrays(self.module.state_dict(), waits=False).items():
            group = SAVED_ONLY if name.partition(".")[0] in self._saved_only else WEIGHTS
            changes.setdefault(group, {})[name] = array
        return changes

    def is_finite(self, changes: Changes) -> bool:
        """A buffer may well hold an infinity, so only parameters count."""
        arrays, parameters = _joined(changes), self.module.named_parameters()
        return all(np.isfinite(arrays.get(name, 0)).all() for name, _ in parameters)

    def receive(self, changes: Changes) -> None:
        if WEIGHTS in changes:
            with torch.inference_mode():  # Acting may have rebound a buffer in that mode.
                self._load(_joined(changes))

    def use_precision(self, precision: str, batch_size: int) -> str:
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
        return Footprint(
            f"{', '.join(layers) or type(self.module).__name__}; {count:,} parameters",
            sum(one.nbytes for one in (*self.module.parameters(), *self.module.buffers())),
            count + sum(one.multiplications for one in encoders),
        )

    def state_dict(self) -> dict[str, Array]:
        return to_arrays(self.module.state_dict())

    def load_state_dict(self, state: dict[str, Array]) -> None:
        self._load(state)

    def _load(self, arrays: dict[str, Array]) -> None:
        load_arrays(self.module, arrays)
        if self._is_auto:
            factor, offset, is_chosen = arrays[BUFFER].tolist()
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


def _joined(changes: Changes) -> dict[str, Array]:
    return {**changes.get(WEIGHTS, {}), **changes.get(SAVED_ONLY, {})}
