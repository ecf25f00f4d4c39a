"""PPO within limits on costs, with a PI controller for each multiplier (Stooke et al. 2020)."""

import dataclasses
from collections.abc import Mapping
from typing import Any, ClassVar

import torch
from torch import Tensor, nn

from distrl.agent import (
    Fraction,
    InputError,
    Minibatch,
    NonNegative,
    Positive,
    Progress,
    ReturnScale,
    RolloutBatch,
    Rollouts,
    Tensors,
    Update,
    gae,
)
from distrl.agents.ppo import Ppo, PpoLearner, PpoPolicy

RATE = 0.3
"""The weight of a round in the running errors, and in the running sizes of the advantages."""
TINY, LEAST_SIZE = 1e-30, 0.2


class PpoLagrangian(Ppo):
    preset: ClassVar[Mapping[str, Any]] = {"extends": "ppo-lagrangian"}
    capturable = True

    class Settings(Ppo.Settings):
        multiplier_rate: Positive = 0.1
        """What a round adds to a multiplier, if its cost is twice the limit."""
        multiplier_damping: NonNegative = 2.0
        """What is added to it for as long as the cost is that high. This stops its swinging."""
        margin: Fraction = 0.02
        """Training aims below each limit by this share of it, so that evaluations keep to it."""

    settings: Settings

    def check_settings(self) -> None:
        super().check_settings()
        if not self.limits:
            raise InputError(
                "ppo-lagrangian trains to limits, and there are none. Give them for keys of info, "
                "such as eval.at_most.cost=25, or use ppo."
            )

    def data(self) -> Rollouts:
        return dataclasses.replace(super().data(), info=sorted(self.limits))

    def make_learner(self, policy: PpoPolicy) -> "LagrangianLearner":
        return LagrangianLearner(self, policy)


class Multipliers(nn.Module):
    """A cost counts by its excess as a share of its limit, so its unit plays no part."""

    largest: Tensor
    error: Tensor
    integral: Tensor
    values: Tensor

    def __init__(self, count: int, settings: PpoLagrangian.Settings) -> None:
        super().__init__()
        self.settings = settings
        for name in ("largest", "error", "integral", "values"):
            self.register_buffer(name, torch.zeros(count))

    def follow(self, costs: Tensor, limits: Tensor) -> None:
        """Takes the means of the episodes that have just ended."""
        settings = self.settings
        self.largest.clamp_(min=costs.abs())
        unit = limits.abs().where(limits != 0, self.largest.clamp(min=TINY))
        error = ((costs - limits + settings.margin * limits.abs()) / unit).clamp(-1, 1)
        self.error.lerp_(error, RATE)
        self.integral.add_(settings.multiplier_rate * error).clamp_(min=0)
        self.values.copy_((self.integral + settings.multiplier_damping * self.error).clamp(min=0))


class LagrangianLearner(PpoLearner):
    """The critics of the costs read the policy's features, and do not train them."""

    limits: Tensor
    sizes: Tensor
    peaks: Tensor

    def __init__(self, agent: PpoLagrangian, policy: PpoPolicy) -> None:
        super().__init__(agent, policy)
        self.keys, count = sorted(agent.limits), len(agent.limits)
        self.multipliers = Multipliers(count, agent.settings)
        self.critics = agent.ensemble(count, policy.privileged.width, 1)
        self.scales = nn.ModuleList(ReturnScale() for _ in self.keys)
        self.cost_optimizer = agent.optimizer(self.critics.parameters())
        limits = torch.tensor([float(agent.limits[key]) for key in self.keys])
        self.register_buffer("limits", limits, persistent=False)
        self.register_buffer("sizes", torch.zeros(1 + count))
        self.register_buffer("peaks", torch.full((count,), TINY))
        with torch.no_grad():
            for parameter in self.critics.head.parameters():
                parameter.mul_(0.01)

    def prepare(self, rollouts: RolloutBatch, progress: Progress) -> Tensors:
        targets, settings = super().prepare(rollouts, progress), self.agent.settings
        ended = torch.stack([rollouts.episode_info[key] for key in self.keys])
        if ended.numel():
            self.multipliers.follow(ended.mean(1), self.limits)
        ratio = (targets["log_prob"] - rollouts.extras["log_prob"]).exp()
        now, then = self.values(rollouts, lambda features: self.critics(features).squeeze(2).T)
        advantages, returns = [targets["advantage"]], []
        for index, (key, scale) in enumerate(zip(self.keys, list[Any](self.scales), strict=True)):
            scale.observe(rollouts.info[key], rollouts.discount)
            steps = (
                rollouts.info[key] / scale.size,
                rollouts.discount,
                now[:, index],
                then[:, index],
            )
            advantages.append(gae(*steps, rollouts.continues, settings.gae_lambda, ratio))
            returns.append(now[:, index] + advantages[-1])
        advantage = self._combined(torch.stack(advantages))
        return targets | {"advantage": advantage, "cost_returns": torch.stack(returns, 1)}

    def update(self, batch: Minibatch, progress: Progress) -> Update:
        with torch.no_grad():
            features = self.policy.privileged(self.policy.unrolled(batch), batch.observation)
        error = self.critics(features).squeeze(2) - batch.targets["cost_returns"].T
        self.cost_optimizer.minimize(loss := error.square().mean())
        metrics = dict(super().update(batch, progress).metrics or {}, cost_loss=loss)
        weights = zip(self.keys, self.multipliers.values.unbind(), strict=True)
        return Update(metrics=metrics | {f"multiplier/{key}": one for key, one in weights})

    def _combined(self, advantages: Tensor) -> Tensor:
        """[N], from the reward's and the costs', [1 + limits, N]. Each is in its own usual size."""
        found = advantages.std(1, correction=0)
        self.sizes.copy_(self.sizes.lerp(found, RATE).where(self.sizes > 0, found))
        # Once a cost is avoided, its advantages are only noise, which must not be blown up.
        sizes = self.sizes[1:].maximum(LEAST_SIZE * self.peaks.clamp_(min=self.sizes[1:]))
        costs = (self.multipliers.values / sizes) @ advantages[1:]
        return (advantages[0] / self.sizes[0].clamp(min=TINY) - costs) / (
            1 + self.multipliers.values.sum()
        )
