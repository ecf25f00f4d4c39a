"""Transitions, sampled from the replay by priority."""

from dataclasses import dataclass
from typing import NamedTuple

from torch import Tensor

from distrl.networks.encoders import Tensors
from distrl.replay.chunk import Q_BEST, Q_TAKEN, Chunk, ReturnRule
from distrl.replay.kinds.kind import USUAL_BATCHES, Delivery, Kind, named_fields, weighted_mean
from distrl.replay.reward_scale import RewardScale

CALL_SAMPLES, MOST_BATCHES = 2**14, 256


class Batch(NamedTuple):
    """B transitions, on the learner's device."""

    observation: Tensors
    next_observation: Tensors
    """The one after the n steps."""
    action: Tensor
    reward: Tensor
    """[B]: the discounted sum over the n steps, clipped and scaled as the settings say."""
    discount: Tensor
    """[B]: γ to the number of those steps, or 0 where the episode terminated."""
    importance: Tensor
    """[B]: multiplies each loss, to make up for prioritized sampling."""
    extras: Tensors = {}  # noqa: RUF012
    info: Tensors = {}  # noqa: RUF012
    """Each [B], of the first of the n steps."""

    def mean(self, losses: Tensor) -> Tensor:
        """Of each transition's loss, [B], weighted by `importance`."""
        return weighted_mean(losses, self.importance, "transition")


@dataclass(frozen=True)
class Transitions(Kind):
    """Steps that are sampled from the replay, by priority."""

    n_step: int = 1
    """Rewards summed before the next observation."""

    can_relabel = True

    def deliver(self, chunk: Chunk, rule: ReturnRule, scale: RewardScale) -> Delivery:
        """First priorities are the TD errors of the values that were computed while acting."""
        delivery = super().deliver(chunk, rule, scale)
        # The values of hindsight's copies are those of the old goal.
        if Q_TAKEN not in chunk.columns or not scale.is_chosen or chunk.id.holds_copies:
            return delivery
        row, length, reward, discount = rule.windows(chunk)
        target = scale.rewards(reward, discount) + discount * chunk.columns[Q_BEST][row + length]
        return delivery._replace(errors=target - chunk.columns[Q_TAKEN][row])

    def batches_per_call(self, batch_size: int) -> int:
        """Small batches are quickly learned, so a call brings more."""
        return min(MOST_BATCHES, max(USUAL_BATCHES, CALL_SAMPLES // batch_size))

    def batch(self, now: Tensors, then: Tensors, fields: Tensors) -> Batch:
        return Batch(now, then, **named_fields(fields))
