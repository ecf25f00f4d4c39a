"""The modules that follow `learner.precision`."""

from contextlib import AbstractContextManager, nullcontext

import torch
from torch import Tensor, nn


class MixedPrecision(nn.Module):
    bf16 = False
    """The model sets it."""

    def autocast(self, like: Tensor) -> AbstractContextManager[object]:
        return torch.autocast(like.device.type, torch.bfloat16) if self.bf16 else nullcontext()


def follow_precision(module: nn.Module, bf16: bool) -> bool:
    """Sets it in the outermost parts that follow it, and returns whether there are any."""
    if isinstance(module, MixedPrecision):
        module.bf16 = bf16
        return True
    return any([follow_precision(child, bf16) for child in module.children()])  # noqa: C419
