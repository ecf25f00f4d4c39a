"""From a network's outputs to a distribution over actions, with a part for each element."""

import math
from itertools import groupby
from typing import NamedTuple

import torch
from torch import Tensor, nn

from distrl.arrays import MASK
from distrl.envs.spaces.actions import Actions
from distrl.networks.encoders import Tensors

FORBIDDEN = -1e9
"""The logit of a masked action. With −inf, its share of the entropy would be NaN."""
LOG_STD_LOW, LOG_STD_HIGH = -5.0, 2.0
_LOG_ROOT_TAU = math.log(math.tau) / 2


class Categorical(NamedTuple):
    log_probs: Tensor
    """[B, values], or [B, elements, values]."""

    def mode(self) -> Tensor:
        return self.log_probs.argmax(-1)

    def sample(self) -> Tensor:
        # The largest logit, each with Gumbel noise, is a draw from their softmax.
        noise = torch.empty_like(self.log_probs).exponential_().clamp_(min=1e-30).log_()
        return (self.log_probs - noise).argmax(-1)

    def log_prob(self, action: Tensor) -> Tensor:
        return self.log_probs.gather(-1, action.unsqueeze(-1)).flatten(1).sum(1)

    def entropy(self) -> Tensor:
        return -(self.log_probs.exp() * self.log_probs).flatten(1).sum(1)


class Gaussian(NamedTuple):
    mean: Tensor
    log_std: Tensor

    def mode(self) -> Tensor:
        return self.mean

    def sample(self) -> Tensor:
        """The env gets it clipped. It is stored as drawn, which has `log_prob`."""
        return self.mean + self.log_std.exp() * torch.randn_like(self.mean)

    def log_prob(self, action: Tensor) -> Tensor:
        distance = ((action - self.mean) / self.log_std.exp()).square().sum(1)
        return -distance / 2 - (self.log_std + _LOG_ROOT_TAU).sum()

    def entropy(self) -> Tensor:
        return (self.log_std + _LOG_ROOT_TAU + 0.5).sum().expand(len(self.mean))


class SquashedGaussian(NamedTuple):
    """The tanh of a Gaussian, whose deviation depends on the observation."""

    mean: Tensor
    log_std: Tensor

    @staticmethod
    def of(outputs: Tensor) -> "SquashedGaussian":
        """From a network's [B, 2 × action_size]."""
        mean, spread = outputs.tensor_split(2, dim=1)
        log_std = LOG_STD_LOW + (LOG_STD_HIGH - LOG_STD_LOW) * (spread + 1).sigmoid()
        return SquashedGaussian(mean, log_std)

    def mode(self) -> Tensor:
        return self.mean.tanh()

    def sample(self) -> Tensor:
        return self.mean.addcmul(self.log_std.exp(), torch.randn_like(self.mean)).tanh()

    def sample_with_log_prob(self, noise: Tensor | None = None) -> tuple[Tensor, Tensor]:
        """The tanh's share is worked out from its argument, so it is exact where that saturates."""
        noise = torch.randn_like(self.mean) if noise is None else noise
        drawn = self.mean.addcmul(self.log_std.exp(), noise)
        squash = 2 * (math.log(2) - drawn - nn.functional.softplus(-2 * drawn))
        return drawn.tanh(), -(noise.square() / 2 + _LOG_ROOT_TAU + self.log_std + squash).sum(1)


class Factored(NamedTuple):
    """Independent parts, whose elements lie side by side in one row of floats."""

    parts: list[Categorical | Gaussian]
    widths: list[int]

    def mode(self) -> Tensor:
        return torch.cat([part.mode().float() for part in self.parts], dim=1)

    def sample(self) -> Tensor:
        return torch.cat([part.sample().float() for part in self.parts], dim=1)

    def log_prob(self, action: Tensor) -> Tensor:
        pairs = zip(self.parts, action.split_with_sizes(self.widths, dim=1), strict=True)
        each = [
            part.log_prob(mine.long() if isinstance(part, Categorical) else mine)
            for part, mine in pairs
        ]
        return sum(each[1:], each[0])

    def entropy(self) -> Tensor:
        return sum((part.entropy() for part in self.parts[1:]), self.parts[0].entropy())


Distribution = Categorical | Gaussian | Factored


class ActionHead(nn.Module):
    """Reads the first `width` outputs: each discrete element's logits, and then the means.

    Means pass through a tanh. One far outside the bounds would only ever be clipped, and never
    learn its way back. Deviations are learned, but do not depend on the observation.
    """

    def __init__(self, actions: Actions, initial_std: float) -> None:
        super().__init__()
        self._kind, self._logits = actions.kind, actions.mask_size
        self.means = 0 if actions.kind == "discrete" else len(actions.low)
        """The continuous elements, which are an action's last."""
        self.width = self._logits + self.means
        if self.means:
            self.log_std = nn.Parameter(torch.full([self.means], math.log(initial_std)))
        # Neighbouring elements of one size are one softmax.
        sizes = actions.sizes if actions.kind == "factored" else ()
        self._runs = [(len(list(run)), size) for size, run in groupby(sizes)]

    def forward(self, outputs: Tensor, observation: Tensors) -> Distribution:
        """It has `mode()`, `sample()`, `log_prob(action)` and `entropy()`, and obeys the mask."""
        parts: list[Categorical | Gaussian] = []
        if self._logits:
            logits = outputs[:, : self._logits]
            logits = logits.where(observation[MASK], FORBIDDEN) if MASK in observation else logits
            if self._kind == "discrete":
                return Categorical(logits.log_softmax(1))
            pieces = logits.split_with_sizes(list(map(math.prod, self._runs)), dim=1)
            for piece, shape in zip(pieces, self._runs, strict=True):
                parts.append(Categorical(piece.reshape(-1, *shape).log_softmax(2)))
        widths = [count for count, _ in self._runs]
        if self.means:
            parts.append(Gaussian(outputs[:, self._logits : self.width].tanh(), self.log_std))
            widths.append(self.means)
        return Factored(parts, widths) if self._kind == "factored" else parts[0]
