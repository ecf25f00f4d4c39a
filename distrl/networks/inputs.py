"""Turning each part of an observation into float32 that a layer can take."""

import math

import torch
from torch import Tensor, nn

from distrl.envs.spaces.parts import Part

CLIP = 10.0
"""Normalised values are kept within this many deviations."""
ROUNDING = 1e-7
"""Of float32, as a share of a value."""
SMALLEST_PICTURE = 36
"""The side from which an image is a picture, which the Nature CNN fits, and not a grid."""
GRIDS_OBSERVED = 512
"""Of a train job's grids. Each gives a row for every cell, so these are plenty."""


class Input(nn.Module):
    """Takes [B, stack, *part.shape] as stored, and gives [B, *shape]."""

    shape: tuple[int, ...]
    observes = False
    """Whether it has anything to learn from `observe`."""

    def __init__(self, part: Part) -> None:
        super().__init__()
        self.part, self.key = part, part.key

    def observe(self, values: Tensor) -> None:
        """Learns what it needs from a batch."""


class Vector(Input):
    def __init__(self, part: Part, stack: int) -> None:
        super().__init__(part)
        self.shape = (stack * part.shape[0],)

    def forward(self, values: Tensor) -> Tensor:
        return values.flatten(1).float()


class Standardizer(nn.Module):
    """Standardises each column of the last axis by all the values that it has observed.

    Its statistics are buffers, so they travel with the weights and are saved with them.
    """

    count: Tensor
    mean: Tensor
    variance: Tensor
    deviation: Tensor

    def __init__(self, columns: int) -> None:
        super().__init__()
        self.register_buffer("count", torch.zeros(()))
        self.register_buffer("mean", torch.zeros(columns))
        self.register_buffer("variance", torch.ones(columns))
        self.register_buffer("deviation", torch.ones(columns))

    def forward(self, values: Tensor) -> Tensor:
        return (values - self.mean).div_(self.deviation).clamp_(-CLIP, CLIP)

    def observe(self, rows: Tensor) -> None:
        batch = rows.double()
        mean = batch.mean(0)
        variance = (batch - mean).square_().mean(0)
        self.count += len(batch)
        share, shift = len(batch) / self.count.double(), mean - self.mean
        self.variance.copy_((1 - share) * (self.variance + share * shift**2) + share * variance)
        self.mean += share * shift
        # A column that has never varied, but by rounding, has no scale other than its own size.
        deviation, size = self.variance.sqrt(), self.mean.abs()
        varying = deviation + 1e-6 * size + 1e-8
        self.deviation.copy_(varying.where(deviation > ROUNDING * (size + 0.01), size.clamp(min=1)))


class NormalizedVector(Vector):
    observes = True

    def __init__(self, part: Part, stack: int) -> None:
        super().__init__(part, stack)
        self.norm = Standardizer(self.shape[0])

    def forward(self, values: Tensor) -> Tensor:
        return self.norm.forward(values.flatten(1))

    def observe(self, values: Tensor) -> None:
        self.norm.observe(values.flatten(1))


class OneHot(Input):
    offsets: Tensor

    def __init__(self, part: Part, stack: int) -> None:
        super().__init__(part)
        sizes = torch.tensor(part.sizes * stack)
        self.shape = (stack * sum(part.sizes),)
        self.register_buffer("offsets", sizes.cumsum(0) - sizes, persistent=False)

    def forward(self, values: Tensor) -> Tensor:
        hot = torch.zeros(values.shape[0], *self.shape, device=values.device)
        return hot.scatter_(1, values.flatten(1) + self.offsets, 1.0)


class Image(Input):
    """The stack becomes channels, in the memory order in which convolutions are fastest."""

    def __init__(self, part: Part, stack: int) -> None:
        super().__init__(part)
        self.shape = (stack * part.shape[0], *part.shape[1:])

    def forward(self, values: Tensor) -> Tensor:
        # Reordering is quicker while the values are bytes.
        ordered = values.flatten(1, 2).contiguous(memory_format=torch.channels_last)
        image = ordered.to(torch.float32, copy=True)
        return image if math.isclose(self.part.scale, 1) else image * self.part.scale


class NormalizedGrid(Image):
    """A small image often holds codes far below its bound, so it is standardised."""

    observes = True

    def __init__(self, part: Part, stack: int) -> None:
        super().__init__(part, stack)
        self.norm = Standardizer(self.shape[0])

    def forward(self, values: Tensor) -> Tensor:
        cells = super().forward(values).permute(0, 2, 3, 1)
        return self.norm.forward(cells).permute(0, 3, 1, 2)

    def observe(self, values: Tensor) -> None:
        some = values[:: math.ceil(len(values) / GRIDS_OBSERVED)]
        self.norm.observe(super().forward(some).permute(0, 2, 3, 1).flatten(0, 2))


def input_for(part: Part, stack: int, normalize: bool) -> Input:
    normalize = normalize and part.dtype != "bool"
    if part.kind == "category":
        return OneHot(part, stack)
    if part.kind == "vector":
        return (NormalizedVector if normalize else Vector)(part, stack)
    is_grid = max(part.shape[1:]) < SMALLEST_PICTURE
    return (NormalizedGrid if normalize and is_grid else Image)(part, stack)
