"""Several MLPs of one shape, each layer of which is one batched product."""

import math
from itertools import pairwise

import torch
from torch import Tensor, nn

from distrl.networks.batch_norm import BatchNorm
from distrl.networks.encoders import require_memory
from distrl.networks.precision import MixedPrecision


class Ensemble(MixedPrecision):
    """From features [B, inputs] to float32 [members, B, outputs]. The members share nothing."""

    def __init__(
        self, members: int, sizes: list[int], layer_norm: bool, batch_norm: bool = False
    ) -> None:
        """`sizes` are those of the input, of each hidden layer, and of the output."""
        super().__init__()
        shapes = [(members, before, after) for before, after in pairwise(sizes)]
        require_memory(sum(map(math.prod, shapes)), "network.hidden")
        self.members, self.hidden = members, sizes[1:-1]
        self.input_norm = BatchNorm(sizes[0], members) if batch_norm else None
        self.layers = nn.ModuleList(Hidden(*one, layer_norm, batch_norm) for one in shapes[:-1])
        self.head = Linear(*shapes[-1])

    def forward(
        self, features: Tensor, by_batch: bool | None = None, rows: slice | None = None
    ) -> Tensor:
        """Only `rows` get outputs. The others count towards the batch's statistics."""
        features = features.expand(self.members, -1, -1)
        if self.input_norm is not None:
            features = self.input_norm(features, by_batch)
        with self.autocast(features):
            for layer in self.layers:
                features = layer(features, by_batch)
        outputs: Tensor = self.head((features if rows is None else features[:, rows]).float())
        return outputs

    @torch.no_grad()
    def normalize_weights(self) -> None:
        """Gives each hidden unit's weights a length of 1."""
        for layer in self.layers:
            weight = layer.get_parameter("weight")
            weight.div_(weight.square().sum(1, keepdim=True).sqrt().clamp(min=1e-12))


class Linear(nn.Module):
    """It starts as `nn.Linear` does."""

    def __init__(self, members: int, inputs: int, outputs: int, has_bias: bool = True) -> None:
        super().__init__()

        def drawn(rows: int) -> nn.Parameter:
            bound = inputs**-0.5
            return nn.Parameter(torch.empty(members, rows, outputs).uniform_(-bound, bound))

        self.weight, self.bias = drawn(inputs), drawn(1) if has_bias else None

    def forward(self, features: Tensor) -> Tensor:
        if self.bias is None:
            return features.bmm(self.weight)
        return self.bias.baddbmm(features, self.weight)


class Hidden(Linear):
    """Its LayerNorm has no gain and no shift, which would cost two more sweeps each way."""

    def __init__(
        self, members: int, inputs: int, outputs: int, layer_norm: bool, batch_norm: bool
    ) -> None:
        super().__init__(members, inputs, outputs, has_bias=not batch_norm)
        self.layer_norm = layer_norm
        self.batch_norm = BatchNorm(outputs, members) if batch_norm else None

    def forward(self, features: Tensor, by_batch: bool | None = None) -> Tensor:
        sums = super().forward(features)
        sums = sums if self.batch_norm is None else self.batch_norm(sums, by_batch)
        return (torch.layer_norm(sums, sums.shape[-1:]) if self.layer_norm else sums).relu_()
