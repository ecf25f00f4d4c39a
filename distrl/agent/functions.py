"""Settings and functions of tensors that many agents need."""

from typing import Annotated, Any, Literal, Self

import torch
from pydantic import Field, model_validator
from torch import Tensor, nn

from distrl.agent.algorithm import Agent
from distrl.arrays import MASK
from distrl.config.values import (
    Conflict,
    Count,
    Positive,
)
from distrl.networks.encoders import Tensors


class TdSettings(Agent.Settings):
    """For agents that learn from TD errors against a target network."""

    alternatives = ("target_every_updates", "tau")

    n_step: Annotated[Count, Field(le=10_000)] = 3
    """Rewards summed before bootstrapping."""
    loss: Literal["huber", "squared"] = "huber"
    """Half the squared TD error; `huber` makes it linear beyond 1."""
    target_every_updates: Count | None = None
    """Updates between copies to the target network. Setting it turns an inherited `tau` off."""
    tau: Annotated[Positive, Field(le=1)] | None = 0.005
    """The target network's soft step after each update. Setting it turns an inherited
    `target_every_updates` off. If both are set, a soft step takes the place of each copy."""

    @classmethod
    def __pydantic_init_subclass__(cls, **options: Any) -> None:
        if set(cls.alternatives) & set(cls.__annotations__) == {"target_every_updates"}:
            raise TypeError("with a default for target_every_updates, give tau one too: None")

    @model_validator(mode="after")
    def _target_moves(self) -> Self:
        if self.tau is None and self.target_every_updates is None:
            raise Conflict(
                "the target network would never move. Set agent.tau or agent.target_every_updates.",
                "tau",
                "target_every_updates",
            )
        return self


def td_loss(error: Tensor, kind: str) -> Tensor:
    """Half the square of each error. With `huber`, it is linear beyond 1."""
    if kind == "huber":
        return nn.functional.huber_loss(error, torch.zeros_like(error), "none")
    return error.square() / 2


def masked(scores: Tensor, observation: Tensors, fill: float = -torch.inf) -> Tensor:
    """`scores` [B, actions], with `fill` for the actions that the env's mask forbids."""
    return scores.where(observation[MASK], fill) if MASK in observation else scores


def epsilon_greedy(greedy: Tensor, q: Tensor, epsilon: Tensor) -> Tensor:
    """`greedy` [B] or, with probability `epsilon` [B], a random action whose Q is not −inf."""
    random = torch.rand_like(q).masked_fill_(q.isneginf(), -1).argmax(1)
    return random.where(torch.rand_like(epsilon) < epsilon, greedy)


def held_actions(count: int, size: int) -> Tensors:
    """The first state for `held_epsilon_greedy`."""
    return {"held": torch.zeros(count, size), "is_held": torch.zeros(count)}


def held_epsilon_greedy(
    action: Tensor, state: Tensors, epsilon: Tensor, steps: float
) -> tuple[Tensor, Tensors]:
    """εz-greedy (Dabney et al. 2020) for continuous actions, [B, size], and the next state.

    With probability `epsilon` [B], a random action is held for so many `steps` on average.
    """
    was_held, draw = state["is_held"] > 0, torch.rand_like(epsilon)
    is_held = (draw >= 1 / steps).where(was_held, draw < epsilon)
    held = state["held"].where(was_held.unsqueeze(1), 2 * torch.rand_like(action) - 1)
    return held.where(is_held.unsqueeze(1), action), {"held": held, "is_held": is_held.float()}


def standardized(values: Tensor) -> Tensor:
    """With a mean of 0 and a deviation of 1; all zero if they are the same, but for rounding."""
    deviation, rounding = values.std(correction=0), 1e-12 if values.dtype == torch.float64 else 1e-6
    return ((values - values.mean()) / deviation).where(
        deviation > rounding * values.abs().max(), 0
    )


def gae(
    reward: Tensor,
    discount: Tensor,
    value: Tensor,
    next_value: Tensor,
    continues: Tensor,
    gae_lambda: float = 0.95,
    ratio: Tensor | None = None,
) -> Tensor:
    """The advantage of each step, [N]. With `ratio`, π/μ, it is V-trace's target less the value.

    `continues` is false where the next item is not the step that followed.
    """
    weight = 1 if ratio is None else ratio.clamp(max=1)
    advantage = weight * (reward + discount * next_value - value)
    carry = gae_lambda * weight * discount * continues
    # Each pass doubles the steps that are summed, so the recursion takes log N operations.
    for reach in (2**power for power in range((len(reward) - 1).bit_length())):
        advantage[:-reach] += carry[:-reach] * advantage[reach:]
        carry[:-reach] = carry[:-reach] * carry[reach:]
    return advantage
