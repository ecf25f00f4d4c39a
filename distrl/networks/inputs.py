"""Turning each part of an observation into float32 that a layer can take."""

import math

import torch
from torch import Tensor, nn

from distrl.envs.codec import Part

CLIP = 10.0
"""Normalised values are kept within this many deviations."""


class Input(nn.Module):
    """Takes [B, stack, *part.shape] as stored, and gives [B, *shape]."""

    shape: tuple[int, ...]

    def __init__(self, part: Part) -> None:
        super().__init__()
        self.key = part.key

    def observe(self, values: Tensor) -> None:
        """Learns what it needs from a batch."""


class Vector(Input):
    def __init__(self, part: Part, stack: int) -> None:
        super().__init__(part)
        self.shape = (stack * part.shape[0],)

    def forward(self, values: Tensor) -> Tensor:
        return values.flatten(1).float()


class NormalizedVector(Vector):
    """Its statistics are buffers, so they travel with the weights and are saved with them."""

    count: Tensor
    mean: Tensor
    variance: Tensor
    scale: Tensor

    def __init__(self, part: Part, stack: int) -> None:
        super().__init__(part, stack)
        self.register_buffer("count", torch.zeros(()))
        self.register_buffer("mean", torch.zeros(self.shape))
        self.register_buffer("variance", torch.ones(self.shape))
        self.register_buffer("scale", torch.ones(self.shape))

    def forward(self, values: Tensor) -> Tensor:
        return (values.flatten(1) - self.mean).mul_(self.scale).clamp_(-CLIP, CLIP)

    def observe(self, values: Tensor) -> None:
        batch = values.flatten(1).double()
        mean = batch.mean(0)
        variance = (batch - mean).square_().mean(0)
        self.count += len(batch)
        share, shift = len(batch) / self.count.double(), mean - self.mean
        self.variance.copy_((1 - share) * (self.variance + share * shift**2) + share * variance)
        self.mean += share * shift
        # The floor keeps a constant column's rounding errors from being blown up.
        self.scale.copy_(1 / (self.variance.sqrt() + 1e-6 * self.mean.abs() + 1e-8))


class OneHot(Input):
    offsets: Tensor

    def __init__(self, part: Part, stack: int) -> None:
        super().__init__(part)
        sizes = torch.tensor(part.sizes * stack)
        self.shape = (stack * sum(part.sizes),)
        self.register_buffer("offsets", sizes.cumsum(0) - sizes, persistent=False)

    def forward(self, values: Tensor) -> Tensor:
        hot = torch.zeros(len(values), *self.shape, device=values.device)
        return hot.scatter_(1, values.flatten(1) + self.offsets, 1.0)


class Image(Input):
    """The stack becomes channels, in the memory order in which convolutions are fastest."""

    def __init__(self, part: Part, stack: int) -> None:
        super().__init__(part)
        self.shape = (stack * part.shape[0], *part.shape[1:])
        self._scale = part.scale

    def forward(self, values: Tensor) -> Tensor:
        # Reordering is quicker while the values are bytes.
        ordered = values.flatten(1, 2).contiguous(memory_format=torch.channels_last)
        image = ordered.to(torch.float32, copy=True)
        return image if math.isclose(self._scale, 1) else image.mul_(self._scale)


def input_for(part: Part, stack: int, normalize: bool) -> Input:
    if part.kind == "category":
        return OneHot(part, stack)
    if part.kind == "image":
        return Image(part, stack)
    return (NormalizedVector if normalize and part.dtype != "bool" else Vector)(part, stack)
