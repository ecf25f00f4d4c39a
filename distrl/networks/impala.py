"""IMPALA's residual encoder (Espeholt et al. 2018), in the form of BTR (Clark et al. 2025)."""

import math

import torch
from torch import Tensor, nn

from distrl.arrays import Shape

CHANNELS, LARGEST_SIDE = (32, 64, 64), 6


class SpectralConvolution(nn.Conv2d):
    """Its weight is divided by its largest singular value. Each trained pass refines that."""

    left: Tensor
    """The singular vector. As a buffer, it reaches actors and target networks."""

    def __init__(self, channels: int) -> None:
        super().__init__(channels, channels, 3, padding=1)
        self.register_buffer("left", nn.functional.normalize(torch.randn(channels), dim=0))

    def forward(self, image: Tensor) -> Tensor:
        rows = self.weight.flatten(1)
        # Sums and not products, which autocast would round.
        if self.training and torch.is_grad_enabled():
            with torch.no_grad():
                moved = (rows * (self.left[:, None] * rows).sum(0)).sum(1)
                self.left.copy_(nn.functional.normalize(moved, dim=0))
        largest = (self.left.clone()[:, None] * rows).sum(0).square().sum().sqrt()
        return torch.conv2d(image, self.weight / largest, self.bias, padding=1)


class Residual(nn.Sequential):
    def __init__(self, channels: int) -> None:
        super().__init__(
            *(one for _ in range(2) for one in (nn.ReLU(), SpectralConvolution(channels)))
        )

    def forward(self, image: Tensor) -> Tensor:
        change: Tensor = super().forward(image)  # type: ignore[no-untyped-call]
        return image + change


def impala(shape: Shape) -> tuple[nn.Module, Shape, int]:
    """The layers, the shape that they give, and the multiplications that they take."""
    tower, multiplications = nn.Sequential(), 0
    for channels in CHANNELS:
        multiplications += 9 * channels * math.prod(shape)
        tower.extend([nn.Conv2d(shape[0], channels, 3, padding=1), nn.MaxPool2d(3, 2, 1)])
        tower.extend([Residual(channels), Residual(channels)])
        shape = _halved((channels, *shape[1:]))
        multiplications += 4 * 9 * channels * math.prod(shape)
    tower.append(nn.ReLU())
    # BTR's adaptive pooling has no repeatable gradient on a GPU, and no ONNX form.
    while max(shape[1:]) > LARGEST_SIDE:
        tower.append(nn.MaxPool2d(3, 2, 1))
        shape = _halved(shape)
    tower.to(memory_format=torch.channels_last)  # type: ignore[call-overload]
    return tower, shape, multiplications


def _halved(shape: Shape) -> Shape:
    return shape[0], *(math.ceil(side / 2) for side in shape[1:])
