"""The network that agents start from: an encoder, hidden layers and a linear head."""

from itertools import pairwise

import torch
from torch import Tensor, nn

from distrl.config.settings import NetworkSettings
from distrl.envs.spaces.codec import Codec
from distrl.networks.batch_norm import BatchNorm
from distrl.networks.encoders import Encoder, Tensors, require_memory
from distrl.networks.precision import MixedPrecision

D2RL_LAYERS = 4


class Network(MixedPrecision):
    """Gives float32 [B, outputs]. The head is float32 whatever the precision before it.

    With `d2rl`, there are at least four hidden layers, and each also sees the first one's input.
    """

    def __init__(
        self,
        codec: Codec,
        settings: NetworkSettings,
        outputs: int,
        extra_inputs: int = 0,
        d2rl: bool = False,
        batch_norm: bool = False,
    ) -> None:
        super().__init__()
        self.encoder, self.d2rl = Encoder(codec, settings), d2rl
        self.layers, self.norms = nn.ModuleList(), nn.ModuleList()
        hidden = settings.hidden
        hidden = hidden + hidden[-1:] * (D2RL_LAYERS - len(hidden)) if d2rl else hidden
        self.width = first = self.encoder.width + extra_inputs
        """Of the head's input."""
        sizes = pairwise([first, *hidden, outputs])
        require_memory(sum(before * after for before, after in sizes), "network.hidden")
        for index, width in enumerate(hidden):
            inputs = self.width + (first if d2rl and index else 0)
            self.layers.append(nn.Linear(inputs, width, bias=not batch_norm))
            self.norms.append(nn.LayerNorm(width) if settings.layer_norm else nn.Identity())
            self.width = width
        self.batch_norms = nn.ModuleList(map(BatchNorm, [first, *hidden] if batch_norm else []))
        self.head: nn.Module = nn.Linear(self.width, outputs)

    def forward(
        self, observation: Tensors, extra: Tensor | None = None, by_batch: bool | None = None
    ) -> Tensor:
        """`extra` is [B, extra_inputs], such as a critic's action. It joins the features."""
        with self.autocast(next(iter(observation.values()))):
            features = self._features(observation, extra, by_batch)
        outputs: Tensor = self.head(features.float() if self.bf16 else features)
        return outputs

    @torch.no_grad()
    def normalize_weights(self) -> None:
        """Gives each hidden unit's weights a length of 1."""
        for layer in self.layers:
            weight = layer.get_parameter("weight")
            weight.copy_(nn.functional.normalize(weight))

    def _features(
        self, observation: Tensors, extra: Tensor | None, by_batch: bool | None
    ) -> Tensor:
        def normalized(place: int, values: Tensor) -> Tensor:
            return self.batch_norms[place](values, by_batch) if self.batch_norms else values

        first: Tensor = self.encoder(observation)
        features = first = normalized(0, first if extra is None else torch.cat([first, extra], 1))
        for index, (layer, norm) in enumerate(zip(self.layers, self.norms, strict=True)):
            if self.d2rl and index:
                features = torch.cat([features, first], dim=1)
            features = norm(normalized(index + 1, layer(features))).relu()
        return features
