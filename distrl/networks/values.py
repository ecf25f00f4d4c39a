"""Parts for a critic that learns a distribution of returns, in units that fit any env."""

import torch
from torch import Tensor, nn

RATE = 1e-3
"""The least weight of a batch in the running means."""
MARGIN = 2.0
"""A policy earns more than the mean of the replay that has taught it."""
LONGEST_HORIZON = 1000


class Atoms(nn.Module):
    """A categorical value head (Bellemare et al. 2017), with `count` values from −`bound` to it."""

    values: Tensor

    def __init__(self, count: int, bound: float) -> None:
        super().__init__()
        self.count, self.bound = count, bound
        self.register_buffer("values", torch.linspace(-bound, bound, count), persistent=False)

    def mean(self, shares: Tensor) -> Tensor:
        """From probabilities [..., count] to [...]."""
        return (shares * self.values).sum(-1)

    def project(self, shares: Tensor, returns: Tensor) -> Tensor:
        """Splits the share of each return, both [B, N], between the atoms around it: [B, count]."""
        bound, last = self.bound, self.count - 1
        place = (returns.clamp(-bound, bound) + bound) * (last / (2 * bound))
        # NaN must reach the loss, and not be taken for an index.
        below = place.nan_to_num().floor().clamp(max=last - 1)
        upper, index = shares * (place - below), below.long()
        projected = shares.new_zeros(len(shares), self.count)
        return projected.scatter_add_(1, index, shares - upper).scatter_add_(1, index + 1, upper)


class ReturnScale(nn.Module):
    """How large returns get, judged by all the transitions that it has observed."""

    count: Tensor
    means: Tensor
    largest: Tensor
    size: Tensor

    def __init__(self) -> None:
        super().__init__()
        self.register_buffer("count", torch.zeros(()))
        self.register_buffer("means", torch.zeros(2))
        self.register_buffer("largest", torch.tensor(1e-12))
        self.register_buffer("size", torch.ones(()))

    @torch.no_grad()
    def observe(self, reward: Tensor, discount: Tensor) -> None:
        """`size` is twice the return of the root mean square reward, or else the largest reward."""
        self.count += 1
        found = torch.stack([reward.square().mean(), (1 - discount).mean()])
        self.means.lerp_(found, self.count.reciprocal().clamp(min=RATE))
        self.largest.clamp_(min=reward.abs().amax())
        steady = self.means[0].sqrt() / self.means[1].clamp(min=1 / LONGEST_HORIZON)
        self.size.copy_(self.largest.maximum(MARGIN * steady))
