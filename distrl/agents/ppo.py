"""Proximal policy optimisation (Schulman et al. 2017), with V-trace (Espeholt et al. 2018)."""

from collections.abc import Callable, Mapping
from typing import Any, ClassVar

import torch
from torch import Tensor

from distrl.agent import (
    Agent,
    Count,
    Fraction,
    Gru,
    InputError,
    LearnerModule,
    Minibatch,
    NonNegative,
    PolicyModule,
    Positive,
    Progress,
    RolloutBatch,
    Rollouts,
    Schedule,
    Step,
    Tensors,
    Update,
    Whole,
    gae,
    standardized,
    value_at,
)

RETURN_RATE = 0.2
"""The least weight of a round in the running statistics of the returns."""


class Ppo(Agent):
    actions = ("factored", "discrete", "continuous")
    preset: ClassVar[Mapping[str, Any]] = {"extends": "ppo"}
    capturable = True

    class Settings(Agent.Settings):
        rollout_steps: Count = 128
        """The steps of each env in a round."""
        epochs: Count = 4
        """Passes over a round, in minibatches of `learner.batch_size`."""
        max_lag_rounds: Whole = 0
        """How far actors may run ahead of the learner. At 0 this is PPO with GAE; above, V-trace
        corrects for the lag."""
        gae_lambda: Fraction = 0.95
        """Lower values trust the critic more, and the rewards that followed less."""
        clip: Schedule = 0.2
        """How far a round may move an action's probability, as a share of it."""
        entropy_bonus: Schedule = 0.01
        """The weight of the policy's entropy in the loss."""
        mean_penalty: Schedule = 0.0
        """For continuous actions: the weight of the squared mean in the loss. It draws the policy
        back from actions that the env clips, where no gradient would."""
        value_weight: NonNegative = 0.25
        """The weight of the critic's squared error in the loss."""
        standardize: bool = True
        """Gives each minibatch's advantages a mean of 0 and a deviation of 1."""
        normalize_values: bool = True
        """The critic learns returns less their running mean, over their deviation (PopArt)."""
        initial_std: Positive = 0.5
        """For continuous actions, which run from −1 to 1 here: the deviation before it is
        learned."""
        recurrent: bool = False
        """Gives the policy a memory, for an env that hides part of its state."""
        memory_size: Count = 64
        """With `recurrent`: the units of its GRU."""
        sequence_steps: Count = 32
        """With `recurrent`: the steps that a gradient reaches back through."""

    settings: Settings

    def check_settings(self) -> None:
        settings = self.settings
        if settings.standardize and self.learner_settings.batch_size < 2:
            raise InputError(
                "learner.batch_size is 1, and one standardised advantage is always 0. Set it to at "
                "least 2, or set agent.standardize=false."
            )
        if value_at(settings.clip, 0) == 0:
            raise InputError("agent.clip is 0, so the policy could never move. Set it above 0.")

    def data(self) -> Rollouts:
        settings = self.settings
        steps = settings.sequence_steps if settings.recurrent else 0
        return Rollouts(settings.rollout_steps, settings.epochs, settings.max_lag_rounds, steps)

    def make_policy(self) -> "PpoPolicy":
        return PpoPolicy(self)

    def make_learner(self, policy: "PpoPolicy") -> "PpoLearner":
        return PpoLearner(self, policy)

    def loss(self, ratio: Tensor, advantage: Tensor, clip: Tensor | float) -> Tensor:
        """The policy's, of each step, [B]."""
        return -torch.minimum(ratio * advantage, ratio.clamp(1 - clip, 1 + clip) * advantage)  # type: ignore[arg-type]


class PpoPolicy(PolicyModule):
    """The actor and the critic share only any memory, and the encoder of any image."""

    saved_only = ("critic", "privileged")
    value_mean: Tensor
    value_std: Tensor

    def __init__(self, agent: Ppo) -> None:
        super().__init__()
        settings, self.memory = agent.settings, None
        self.encoder, self.head = agent.encoder(), agent.action_head(settings.initial_std)
        width = self.encoder.width
        if settings.recurrent:
            self.memory = Gru(width, settings.memory_size, settings.sequence_steps)
            width += settings.memory_size
        self.privileged = agent.privileged(width)
        self.critic = agent.ensemble(1, self.privileged.width, 1)
        self.actor = agent.ensemble(1, width, self.head.width)
        self.register_buffer("value_mean", torch.zeros(()))
        self.register_buffer("value_std", torch.ones(()))
        with torch.no_grad():  # No action starts with an advantage.
            for parameter in (*self.actor.head.parameters(), *self.critic.head.parameters()):
                parameter.mul_(0.01)

    def initial_state(self, count: int) -> Tensors:
        return {"memory": torch.zeros(count, self.memory.size)} if self.memory else {}

    def forward(self, observation: Tensors, state: Tensors, explore: Tensor | None) -> Step:
        features, state = self.features(observation, state)
        actions = self.actions(features, observation)
        if explore is None:
            return Step(actions.mode(), state)
        action = actions.sample()
        return Step(action, state, {"log_prob": actions.log_prob(action)})

    def features(self, observation: Tensors, state: Tensors | None) -> tuple[Tensor, Tensors]:
        """And the next state."""
        features = self.encoder(observation)
        if self.memory is None:
            return features, {}
        if not state:
            raise InputError("this policy has a memory, so one observation has no value.")
        memory, state = self._remember(self.memory.entry(features), state)
        return torch.cat([features, memory], dim=1), state

    def unrolled(self, batch: Minibatch) -> Tensor:
        """The features of a minibatch."""
        features: Tensor = self.encoder(batch.observation)
        if self.memory is None:
            return features
        return torch.cat([features, batch.unroll(self._remember, self.memory.entry(features))], 1)

    def distribution(self, observation: Tensors, state: Tensors | None = None) -> Any:
        return self.actions(self.features(observation, state)[0], observation)

    def actions(self, features: Tensor, observation: Tensors) -> Any:
        return self.head(self.actor(features).squeeze(0), observation)

    def log_prob(
        self, observation: Tensors, action: Tensor, state: Tensors | None = None
    ) -> Tensor:
        log_prob: Tensor = self.distribution(observation, state).log_prob(action)
        return log_prob

    def value(self, observation: Tensors) -> Tensor:
        """Of the policy that samples its actions, as in training."""
        return self.judge(self.privileged(self.features(observation, None)[0], observation))

    def judge(self, features: Tensor) -> Tensor:
        """The value, from the critic's features."""
        normalized: Tensor = self.critic(features).view(-1)
        return self.value_mean + self.value_std * normalized

    def _remember(self, entered: Tensor, state: Tensors) -> tuple[Tensor, Tensors]:
        assert self.memory is not None
        memory = self.memory.step(entered, state["memory"])
        return memory, {"memory": memory}


class PpoLearner(LearnerModule):
    rounds: Tensor

    def __init__(self, agent: Ppo, policy: PpoPolicy) -> None:
        super().__init__(policy)
        self.agent, self.optimizer = agent, agent.optimizer(policy.parameters())
        self.register_buffer("rounds", torch.zeros(()))

    def prepare(self, rollouts: RolloutBatch, progress: Progress) -> Tensors:
        policy, settings, acted = self.policy, self.agent.settings, rollouts.extras["log_prob"]
        value, next_value = self.values(rollouts, policy.judge)
        log_prob = rollouts.map(policy.log_prob) if settings.max_lag_rounds else acted
        steps = rollouts.reward, rollouts.discount, value, next_value, rollouts.continues
        advantage = gae(*steps, settings.gae_lambda, (log_prob - acted).exp())
        if settings.normalize_values:
            self._follow_returns(value + advantage, advantage)
        return {"log_prob": log_prob, "advantage": advantage, "return": value + advantage}

    def values(
        self, rollouts: RolloutBatch, judge: Callable[[Tensor], Tensor]
    ) -> tuple[Tensor, Tensor]:
        """`judge` of the critic's features, before and after each step."""

        def value(observation: Tensors, _: Any = None, state: Tensors | None = None) -> Any:
            features, state = self.policy.features(observation, state)
            found = judge(self.policy.privileged(features, observation))
            return (found, state) if state else found

        return rollouts.values(value)

    def update(self, batch: Minibatch, progress: Progress) -> Update:
        policy, settings, targets = self.policy, self.agent.settings, batch.targets
        actions = policy.actions(features := policy.unrolled(batch), batch.observation)
        ratio = (log_ratio := actions.log_prob(batch.action) - targets["log_prob"]).exp()
        advantage = (standardized if settings.standardize else torch.clone)(targets["advantage"])
        policy_loss = self.agent.loss(ratio, advantage, progress.at(settings.clip)).mean()
        wanted = (targets["return"] - policy.value_mean) / policy.value_std
        value = policy.critic(policy.privileged(features, batch.observation)).view(-1)
        value_loss = torch.nn.functional.mse_loss(value, wanted)
        entropy = actions.entropy().mean()
        loss = policy_loss + settings.value_weight * value_loss
        if settings.mean_penalty and (count := policy.head.means):
            means = actions.mode()[:, -count:]
            loss = loss + progress.at(settings.mean_penalty) * means.square().mean()
        self.optimizer.minimize(loss := loss - progress.at(settings.entropy_bonus) * entropy)
        metrics = {"loss": loss, "value_loss": value_loss, "value": targets["return"]}
        metrics |= {"entropy": entropy, "kl": ratio.detach() - 1 - log_ratio.detach()}
        return Update(metrics=metrics | {"gradient_norm": self.optimizer.gradient_norm})

    def _follow_returns(self, returns: Tensor, error: Tensor) -> None:
        """Moves their statistics on, and the critic's head with them, so that no value changes."""
        policy, head = self.policy, self.policy.critic.head
        self.rounds += 1
        rate, shift = (1 / self.rounds).clamp(min=RETURN_RATE), returns.mean() - policy.value_mean
        # A critic that is far off must be able to move that far, however alike the returns are.
        spread = returns.var(correction=0).maximum(error.square().mean())
        variance = (policy.value_std**2 + rate * shift**2).lerp(spread, rate)
        mean = policy.value_mean + rate * shift
        # The floor keeps a perfect fit from blowing the head up.
        std = variance.sqrt().maximum(1e-2 + 1e-3 * mean.abs())
        head.weight.mul_(policy.value_std / std)
        head.bias.copy_((policy.value_std * head.bias + policy.value_mean - mean) / std)
        policy.value_mean.copy_(mean)
        policy.value_std.copy_(std)
