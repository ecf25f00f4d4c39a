"""A network's numbers in one buffer, so that a broadcast, a copy or a step is one operation."""

import torch
from torch import Tensor, nn

ALIGNMENT = 16
"""Each tensor starts on a cache line."""


class Flat:
    """Moves a module's float tensors into `values`: first the trained ones, then the others."""

    def __init__(self, module: nn.Module) -> None:
        self.parameters = [one for one in module.parameters() if one.requires_grad]
        others: list[Tensor] = [one for one in module.parameters() if not one.requires_grad]
        others += [one for one in module.buffers() if one.is_floating_point()]
        tensors: list[Tensor] = [*self.parameters, *others]
        self.values = torch.zeros(_size(tensors), device=tensors[0].device if tensors else None)
        self.trained = self.values[: _size(tensors[: len(self.parameters)])]
        for tensor, view in zip(tensors, views(self.values, tensors), strict=True):
            tensor.data = view.copy_(tensor.detach())


def views(buffer: Tensor, like: list[Tensor] | list[nn.Parameter]) -> list[Tensor]:
    """Consecutive pieces of `buffer`, shaped as `like`. Convolution kernels are channels-last."""
    pieces, start = [], 0
    for tensor in like:
        piece = buffer[start : start + tensor.numel()]
        if tensor.ndim == 4:
            outputs, inputs, height, width = tensor.shape
            piece = piece.view(outputs, height, width, inputs).permute(0, 3, 1, 2)
        pieces.append(piece.view(tensor.shape) if tensor.ndim != 4 else piece)
        start += _size([tensor])
    return pieces


def _size(tensors: list[Tensor]) -> int:
    return sum(-(-tensor.numel() // ALIGNMENT) * ALIGNMENT for tensor in tensors)
