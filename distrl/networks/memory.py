"""A gated recurrent unit (Cho et al. 2014) that takes in all steps' inputs at once."""

from math import log

import torch
from torch import Tensor, nn


class Gru(nn.Module):
    """Call `step` with each step's rows of `entry(features)`."""

    def __init__(self, inputs: int, size: int, span: int) -> None:
        """Its units start with memories from 2 steps to `span` long (Tallec and Ollivier 2018)."""
        super().__init__()
        self.size, self.entry = size, nn.Linear(inputs, 3 * size)
        self.loop = nn.Parameter(nn.init.orthogonal_(torch.empty(size, 3 * size)))
        with torch.no_grad():
            self.entry.bias[:size] = torch.empty(size).uniform_(0, 1).mul(log(span))

    def step(self, entered: Tensor, memory: Tensor) -> Tensor:
        gates, new = entered.split_with_sizes([2 * self.size, self.size], 1)
        more, recalled = memory.mm(self.loop).split_with_sizes([2 * self.size, self.size], 1)
        keep, recall = (gates + more).sigmoid().split_with_sizes([self.size] * 2, 1)
        new = new.addcmul(recall, recalled).tanh()
        return new.addcmul(keep, memory - new)
