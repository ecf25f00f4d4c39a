"""REINFORCE (Williams 1992), on rounds of whole episodes."""

from collections.abc import Mapping
from typing import Any, ClassVar

import torch
from torch import Tensor

from distrl.agent import (
    Agent,
    Count,
    EpisodeBatch,
    Episodes,
    InputError,
    LearnerModule,
    NonNegative,
    PolicyModule,
    Positive,
    Progress,
    Step,
    Tensors,
    Update,
    Whole,
    standardized,
    td_loss,
)


class Reinforce(Agent):
    actions = ("discrete", "continuous", "factored")
    preset: ClassVar[Mapping[str, Any]] = {"extends": "reinforce"}

    class Settings(Agent.Settings):
        round_steps: Count = 2000
        """The fewest steps in an update. Episodes are never cut to fit."""
        max_lag_rounds: Whole = 0
        """How far actors may run ahead of the learner. At 0 this is the exact algorithm; above,
        each step is weighted by min(1, π/μ)."""
        standardize: bool = True
        """Gives each update's returns a mean of 0 and a deviation of 1."""
        baseline: bool = False
        """Subtracts a learned value from the returns, and bootstraps truncated episodes from it."""
        entropy_bonus: NonNegative = 0.0
        """The weight of the policy's entropy in the loss."""
        initial_std: Positive = 0.5
        """For continuous actions, which run from −1 to 1 here: the deviation before it is
        learned."""

    settings: Settings

    def check_settings(self) -> None:
        if self.settings.standardize and self.settings.round_steps < 2:
            raise InputError(
                "agent.round_steps is 1, and one standardised return is always 0. Set it to at "
                "least 2, or set agent.standardize=false."
            )

    def data(self) -> Episodes:
        return Episodes(self.settings.round_steps, self.settings.max_lag_rounds)

    def make_policy(self) -> "StochasticPolicy":
        return StochasticPolicy(self)

    def make_learner(self, policy: "StochasticPolicy") -> "PolicyGradient":
        return PolicyGradient(self, policy)

    def loss(self, log_prob: Tensor, entropy: Tensor, advantage: Tensor) -> Tensor:
        """Of each step, [B]."""
        return -log_prob * advantage - self.settings.entropy_bonus * entropy


class StochasticPolicy(PolicyModule):
    """The network gives the action head's inputs, and then the baseline, if there is one."""

    def __init__(self, agent: Reinforce) -> None:
        super().__init__()
        self.head = agent.action_head(agent.settings.initial_std)
        self.network = agent.network(self.head.width + agent.settings.baseline)
        with torch.no_grad():  # No action starts with an advantage.
            for parameter in self.network.head.parameters():
                parameter.mul_(0.01)

    def forward(self, observation: Tensors, state: Tensors, explore: Tensor | None) -> Step:
        actions = self.distribution(observation)
        if explore is None:
            return Step(actions.mode())
        action = actions.sample()
        return Step(action, extras={"log_prob": actions.log_prob(action)})

    def distribution(self, observation: Tensors) -> Any:
        return self.head(self.network(observation), observation)


class PolicyGradient(LearnerModule):
    def __init__(self, agent: Reinforce, policy: StochasticPolicy) -> None:
        super().__init__(policy)
        self.agent, self.optimizer = agent, agent.optimizer(policy.parameters())

    def update(self, batch: EpisodeBatch, progress: Progress) -> Update:
        """One step from all the episodes. They pass through the network a part at a time."""
        settings, policy = self.agent.settings, self.policy
        if settings.baseline:
            returns = batch.returns(self._baseline)
            values = torch.cat([self._baseline(batch.observation(one)) for one in batch.parts()])
            advantages = returns - values
        else:
            advantages = values = returns = batch.returns()
        advantages = (standardized(advantages) if settings.standardize else advantages).float()
        losses, entropies = [], []
        for part in batch.parts():
            outputs = policy.network(observation := batch.observation(part))
            actions, advantage = policy.head(outputs, observation), advantages[part]
            log_prob, entropy = actions.log_prob(batch.action[part]), actions.entropy()
            if settings.max_lag_rounds:
                ratio = (log_prob.detach() - batch.extras["log_prob"][part]).exp()
                advantage = advantage * ratio.clamp(max=1)
            loss = self.agent.loss(log_prob, entropy, advantage)
            if loss.shape != log_prob.shape:
                raise InputError("the agent's loss must give one number for each step.")
            if settings.baseline:
                loss = loss + td_loss(outputs[:, -1] - returns[part].float(), "huber")
            self.optimizer.backward(loss.sum() / len(returns))
            losses.append(loss.detach())
            entropies.append(entropy.detach())
        self.optimizer.step()
        metrics = {"loss": torch.cat(losses), "entropy": torch.cat(entropies), "value": values}
        return Update(metrics=metrics | {"gradient_norm": self.optimizer.gradient_norm})

    @torch.no_grad()
    def _baseline(self, observation: Tensors) -> Tensor:
        outputs: Tensor = self.policy.network(observation)
        return outputs[:, -1]
