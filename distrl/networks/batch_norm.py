"""Batch normalisation, for one network or for each member of an ensemble."""

import torch
from torch import Tensor, nn

RATE, FLOOR = 0.01, 1e-3
"""The least weight of a batch in the running statistics, and what is added to each variance."""


class BatchNorm(nn.Module):
    """Of [..., B, width]. Its running statistics are buffers, so actors and targets get them."""

    count: Tensor
    mean: Tensor
    variance: Tensor

    def __init__(self, width: int, *members: int) -> None:
        super().__init__()
        shape = (*members, 1, width)
        self.gain, self.shift = nn.Parameter(torch.ones(shape)), nn.Parameter(torch.zeros(shape))
        self.register_buffer("count", torch.zeros(()))
        self.register_buffer("mean", torch.zeros(shape))
        self.register_buffer("variance", torch.ones(shape))

    def forward(self, values: Tensor, by_batch: bool | None = None) -> Tensor:
        """By default, only a pass that is trained uses the batch's own statistics."""
        is_trained, values = self.training and torch.is_grad_enabled(), values.float()
        if not (is_trained if by_batch is None else by_batch):
            scale = self.gain * (self.variance + FLOOR).rsqrt()
            return values * scale + (self.shift - self.mean * scale)
        if values.shape[-2] < 2:
            raise ValueError("one row has no variance. Set learner.batch_size to at least 2")
        centred = values - (mean := values.mean(-2, keepdim=True))
        variance = centred.square().mean(-2, keepdim=True)
        if is_trained:
            rate = self.count.add_(1).reciprocal().clamp(min=RATE)
            self.mean.lerp_(mean.detach(), rate)
            self.variance.lerp_(variance.detach(), rate)
        return centred * (self.gain * (variance + FLOOR).rsqrt()) + self.shift
