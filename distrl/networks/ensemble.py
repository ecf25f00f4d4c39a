"""Several MLPs of one shape, each layer of which is one batched product."""

import math
from itertools import pairwise

import torch
from torch import Tensor, nn

from distrl.networks.encoders import require_memory
from distrl.networks.precision import MixedPrecision


class Ensemble(MixedPrecision):
    """From features [B, inputs] to float32 [members, B, outputs]. The members share nothing."""

    def __init__(self, members: int, sizes: list[int], layer_norm: bool) -> None:
        """`sizes` are those of the input, of each hidden layer, and of the output."""
        super().__init__()
        shapes = [(members, before, after) for before, after in pairwise(sizes)]
        require_memory(sum(map(math.prod, shapes)), "network.hidden")
        self.members, self.hidden = members, sizes[1:-1]
        self.layers = nn.ModuleList(Hidden(*shape, layer_norm) for shape in shapes[:-1])
        self.head = Linear(*shapes[-1])

    def forward(self, features: Tensor) -> Tensor:
        features = features.expand(self.members, -1, -1)
        with self.autocast(features):
            for layer in self.layers:
                features = layer(features)
        outputs: Tensor = self.head(features.float())
        return outputs


class Linear(nn.Module):
    """It starts as `nn.Linear` does."""

    def __init__(self, members: int, inputs: int, outputs: int) -> None:
        super().__init__()
        bound = inputs**-0.5
        self.weight = nn.Parameter(torch.empty(members, inputs, outputs).uniform_(-bound, bound))
        self.bias = nn.Parameter(torch.empty(members, 1, outputs).uniform_(-bound, bound))

    def forward(self, features: Tensor) -> Tensor:
        return self.bias.baddbmm(features, self.weight)


class Hidden(Linear):
    """Its LayerNorm has no gain and no shift, which would cost two more sweeps each way."""

    def __init__(self, members: int, inputs: int, outputs: int, layer_norm: bool) -> None:
        super().__init__(members, inputs, outputs)
        self.layer_norm = layer_norm

    def forward(self, features: Tensor) -> Tensor:
        sums = super().forward(features)
        return (torch.layer_norm(sums, sums.shape[-1:]) if self.layer_norm else sums).relu_()
