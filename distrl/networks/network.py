"""The network that every agent starts from: an encoder, hidden layers and a linear head."""

from typing import NamedTuple

import torch
from torch import Tensor, nn
from torch.nn import functional

from distrl.config.settings import NetworkSettings
from distrl.envs.codec import Codec
from distrl.networks.encoders import Encoder, Tensors


class Layer(NamedTuple):
    weight: Tensor
    bias: Tensor
    gain: Tensor | None = None
    shift: Tensor | None = None
    """Those of its LayerNorm, if it has one."""


class Network(nn.Module):
    """Gives float32 [B, outputs]. The head is float32 whatever the precision before it.

    With `dense`, each hidden layer after the first also sees the encoder's output (D2RL). A
    subclass may put its own head in place of the linear one, by `make_head`.
    """

    def __init__(
        self, codec: Codec, settings: NetworkSettings, outputs: int, dense: bool = False
    ) -> None:
        super().__init__()
        self.encoder = Encoder(codec, settings)
        self.bf16 = False
        self._dense = dense
        self.layers, self.norms = nn.ModuleList(), nn.ModuleList()
        # A small network spends more time finding its modules than computing, so they are listed.
        self._hidden: list[Layer] = []
        inputs = self.encoder.width
        for index, width in enumerate(settings.hidden):
            linear = nn.Linear(inputs + (self.encoder.width if dense and index else 0), width)
            self.layers.append(linear)
            layer, inputs = Layer(linear.weight, linear.bias), width
            if settings.layer_norm:
                self.norms.append(norm := nn.LayerNorm(width))
                layer = layer._replace(gain=norm.weight, shift=norm.bias)
            self._hidden.append(layer)
        self.head = self.make_head(inputs, outputs)

    def make_head(self, inputs: int, outputs: int) -> nn.Module:
        return nn.Linear(inputs, outputs)

    @property
    def is_plain(self) -> bool:
        """Whether all that it learns is one chain of layers, on the CPU."""
        chain = isinstance(self.head, nn.Linear) and not self._dense and self.encoder.is_plain
        return chain and next(self.parameters()).is_cpu

    def plain_layers(self) -> list[Layer]:
        assert isinstance(self.head, nn.Linear)
        return [*self._hidden, Layer(self.head.weight, self.head.bias)]

    def forward(self, observation: Tensors) -> Tensor:
        if self.bf16:
            with torch.autocast(next(iter(observation.values())).device.type, torch.bfloat16):
                features = self._features(observation).float()
        else:
            features = self._features(observation)
        outputs: Tensor = self.head.forward(features)
        return outputs

    def _features(self, observation: Tensors) -> Tensor:
        features = encoded = self.encoder.forward(observation)
        for index, (weight, bias, gain, shift) in enumerate(self._hidden):
            if self._dense and index:
                features = torch.cat([features, encoded], dim=1)
            features = functional.linear(features, weight, bias)
            if gain is not None:
                features = torch.layer_norm(features, bias.shape, gain, shift)
            features = features.relu_()
        return features
