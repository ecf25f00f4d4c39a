"""What all models that are one neural network have in common."""

from collections.abc import Callable, Mapping
from typing import Generic, TypeVar

import torch
from torch import Tensor, nn

from distrl.agents.contract import Footprint
from distrl.arrays import MASK, Array, Changes, Observation
from distrl.networks import devices
from distrl.networks.encoders import Tensors
from distrl.networks.flat import Flat
from distrl.networks.network import Network

WEIGHTS = "weights"


N = TypeVar("N", bound=Network)


class NeuralModel(Generic[N]):
    """Publishes one flat buffer, and saves tensors by name."""

    def __init__(self, build: Callable[[], N], device: torch.device) -> None:
        self._build, self.device = build, device
        with device:
            self.network = build()
        self.flat = Flat(self.network)

    def twin(self) -> "NeuralModel[N]":
        """A copy of the network, for a target."""
        twin = NeuralModel(self._build, self.device)
        twin.network.bf16 = self.network.bf16
        twin.flat.values.copy_(self.flat.values)
        return twin

    def tensors(self, observation: Observation) -> Tensors:
        return {key: devices.as_tensor(array).to(self.device) for key, array in observation.items()}

    def outputs(self, observation: Observation) -> Array:
        with torch.inference_mode():
            return self.network.forward(self.tensors(observation)).cpu().numpy()

    def observe(self, observation: Mapping[str, Tensor]) -> None:
        self.network.encoder.observe(observation)

    def is_due(self) -> bool:
        return True

    def publish(self) -> Changes:
        return {WEIGHTS: self.flat.values.to("cpu", non_blocking=True, copy=True).numpy()}

    def receive(self, changes: Changes) -> None:
        if (weights := changes.get(WEIGHTS)) is not None:
            self.flat.values.copy_(devices.as_tensor(weights))

    def use_precision(self, precision: str, batch_size: int) -> str:
        work = batch_size * self.footprint().multiplications
        self.network.bf16 = devices.wants_bf16(precision, self.device, work)
        return "bf16" if self.network.bf16 else "fp32"

    def footprint(self) -> Footprint:
        network = self.network
        layers = [
            network.encoder.description,
            *(str(layer.out_features) for layer in network.layers),
        ]
        count = sum(one.numel() for one in self.flat.parameters)
        return Footprint(
            f"{', '.join(filter(None, layers)) or 'linear'}; {count:,} parameters",
            self.flat.values.nbytes,
            count + network.encoder.multiplications,
        )

    def state_dict(self) -> dict[str, Array]:
        return {name: _array(tensor) for name, tensor in self.network.state_dict().items()}

    def load_state_dict(self, state: dict[str, Array]) -> None:
        self.network.load_state_dict({name: torch.tensor(array) for name, array in state.items()})


class Chooser(nn.Module):
    """A network, and the rule that turns its outputs into actions."""

    def __init__(self, network: Network, rule: Callable[[Tensor, Tensors], Tensor]) -> None:
        super().__init__()
        self.network, self._rule = network, rule

    def forward(self, observation: Tensors) -> Tensor:
        return self._rule(self.network.forward(observation), observation)


def masked(scores: Tensor, observation: Tensors) -> Tensor:
    return scores.where(observation[MASK], -torch.inf) if MASK in observation else scores


def _array(tensor: Tensor) -> Array:
    return tensor.detach().to("cpu", copy=True, memory_format=torch.contiguous_format).numpy()
