"""The part of a network that every agent shares: the encoder and the hidden layers."""

import torch
from torch import Tensor, nn
from torch.nn import functional

from distrl.config.settings import NetworkSettings
from distrl.envs.codec import Codec
from distrl.networks.encoders import Encoder, Tensors


class Torso(nn.Module):
    """Gives float32 features [B, width], so that heads are exact whatever the precision here.

    With `dense`, each hidden layer after the first also sees the encoder's output (D2RL).
    """

    def __init__(self, codec: Codec, settings: NetworkSettings, dense: bool = False) -> None:
        super().__init__()
        self.encoder = Encoder(codec, settings)
        self.bf16 = False
        self.width = self.encoder.width
        self._dense = dense
        self.layers, self.norms = nn.ModuleList(), nn.ModuleList()
        # A small network spends more time finding its modules than computing, so they are listed.
        self._weights: list[tuple[Tensor, Tensor, tuple[Tensor, Tensor] | None]] = []
        for index, width in enumerate(settings.hidden):
            layer = nn.Linear(self.width + (self.encoder.width if dense and index else 0), width)
            self.layers.append(layer)
            gains = None
            if settings.layer_norm:
                self.norms.append(norm := nn.LayerNorm(width))
                gains = (norm.weight, norm.bias)
            self._weights.append((layer.weight, layer.bias, gains))
            self.width = width

    def forward(self, observation: Tensors) -> Tensor:
        if not self.bf16:
            return self._features(observation)
        with torch.autocast(next(iter(observation.values())).device.type, torch.bfloat16):
            return self._features(observation).float()

    def _features(self, observation: Tensors) -> Tensor:
        features = encoded = self.encoder.forward(observation)
        for index, (weight, bias, gains) in enumerate(self._weights):
            if self._dense and index:
                features = torch.cat([features, encoded], dim=1)
            features = functional.linear(features, weight, bias)
            if gains is not None:
                features = torch.layer_norm(features, bias.shape, *gains)
            features = features.relu_()
        return features
