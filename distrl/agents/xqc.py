"""XQC (Palenicek et al. 2025): SAC with batch norms, unit weights and categorical critics."""

import math
from collections.abc import Mapping
from typing import Any, ClassVar

import torch
from torch import Tensor, nn

from distrl.agent import (
    Agent,
    Atoms,
    Batch,
    Count,
    Fraction,
    InputError,
    LearnerModule,
    Number,
    PolicyModule,
    Position,
    Positive,
    Progress,
    ReturnScale,
    SquashedGaussian,
    Step,
    Target,
    Tensors,
    Transitions,
    Update,
    held_actions,
    held_epsilon_greedy,
)

BOUND = 5.0
"""Of the atoms. Rewards are scaled so that returns stay within it."""


class Xqc(Agent):
    actions = ("continuous",)
    preset: ClassVar[Mapping[str, Any]] = {"extends": "xqc"}
    capturable = True

    class Settings(Agent.Settings):
        fixed = (*Agent.Settings.fixed, "actor_hidden", "atoms")

        n_step: Count = 1
        """Rewards summed before bootstrapping."""
        tau: Fraction = 0.005
        """The target network's soft step after each update."""
        atoms: Count = 101
        """The values to which a critic gives probabilities."""
        actor_hidden: list[Count] | None = None
        """As for `sac`."""
        actor_every_updates: Count = 3
        """As for `sac`."""
        initial_temperature: Positive = 0.01
        """The weight of the entropy before it is learned, where returns run from −5 to 5."""
        target_entropy: Number = -0.5
        """As for `sac`."""
        epsilon: Fraction = 0.0
        """As for `sac`."""
        hold_steps: Count = 5
        """As for `sac`."""

    settings: Settings

    def check_settings(self) -> None:
        settings, batch_size = self.settings, self.learner_settings.batch_size
        for is_wrong, what in (
            (batch_size < 2, "learner.batch_size is 1, which has no variance. Set it to 2 or more"),
            (settings.atoms < 2, "agent.atoms is 1, so no value could differ. Set it to 2 or more"),
            (settings.tau == 0, "agent.tau is 0, so the target would never move. Set it above 0"),
            (
                settings.target_entropy >= math.log(2),
                "agent.target_entropy is out of reach. Set it below ln 2, which is 0.693",
            ),
        ):
            if is_wrong:
                raise InputError(f"{what}.")

    def data(self) -> Transitions:
        return Transitions(self.settings.n_step)

    def exploration(self, position: Position) -> float:
        return self.settings.epsilon

    def make_policy(self) -> "XqcPolicy":
        return XqcPolicy(self)

    def make_learner(self, policy: "XqcPolicy") -> "XqcLearner":
        return XqcLearner(self, policy)


class XqcPolicy(PolicyModule):
    """The actor and the critics share the encoder, which only the critics train."""

    saved_only = ("critics", "privileged", "scale")

    def __init__(self, agent: Xqc) -> None:
        super().__init__()
        settings, size, self.encoder = agent.settings, agent.action_size, agent.encoder()
        self._settings, self._size = settings, size
        self.atoms, self.scale = Atoms(settings.atoms, BOUND), ReturnScale()
        self.privileged = agent.privileged(width := self.encoder.width)
        self.critics = agent.ensemble(
            2, self.privileged.width + size, settings.atoms, batch_norm=True
        )
        self.actor = agent.ensemble(1, width, 2 * size, settings.actor_hidden, batch_norm=True)
        self.critics.normalize_weights()
        self.actor.normalize_weights()
        with torch.no_grad():  # The first actions spread over the whole of their range.
            for parameter in self.actor.head.parameters():
                parameter.mul_(0.01)

    def initial_state(self, count: int) -> Tensors:
        return held_actions(count, self._size) if self._settings.epsilon else {}

    def forward(self, observation: Tensors, state: Tensors, explore: Tensor | None) -> Step:
        actions = self.actions(self.encoder(observation))
        if explore is None or not self._settings.epsilon:
            return Step(actions.mode() if explore is None else actions.sample())
        return Step(
            *held_epsilon_greedy(actions.sample(), state, explore, self._settings.hold_steps)
        )

    def actions(self, features: Tensor) -> SquashedGaussian:
        return SquashedGaussian.of(self.actor(features).squeeze(0))

    def q(self, features: Tensor, action: Tensor) -> Tensor:
        """[B]: the lower critic's, by its running statistics."""
        logits = self.critics(torch.cat([features, action], dim=1), by_batch=False)
        return self.atoms.mean(logits.softmax(2)).amin(0)

    def value(self, observation: Tensors) -> Tensor:
        """Q of the best action. It includes the entropy bonus of the later steps."""
        features = self.encoder(observation)
        q = self.q(self.privileged(features, observation), self.actions(features).mode())
        return q * self.scale.size / BOUND


class XqcLearner(LearnerModule):
    def __init__(self, agent: Xqc, policy: XqcPolicy) -> None:
        super().__init__(policy)
        self.agent, settings = agent, agent.settings
        self.target = Target(policy.critics, settings.tau)
        self.log_temperature = nn.Parameter(torch.tensor(math.log(settings.initial_temperature)))
        trained = nn.ModuleList([policy.critics, policy.encoder, policy.privileged])
        self.optimizer = agent.optimizer(trained.parameters())
        self.actor_optimizer = agent.optimizer([*policy.actor.parameters(), self.log_temperature])
        self.every(settings.actor_every_updates, self.update_actor)

    def update(self, batch: Batch, progress: Progress) -> Update:
        policy, atoms = self.policy, self.policy.atoms
        policy.scale.observe(batch.reward, batch.discount)
        unit = policy.scale.size / BOUND
        with torch.no_grad():
            following = policy.encoder(batch.next_observation)
            action, log_prob = policy.actions(following).sample_with_log_prob()
            then = torch.cat([policy.privileged(following, batch.next_observation), action], dim=1)
        features = policy.privileged(policy.encoder(batch.observation), batch.observation)
        now = torch.cat([features, batch.action], dim=1)
        joint, size = torch.cat([now, then]), len(now)  # As one batch, they are normalised alike.
        with torch.no_grad():
            both = self.target(joint, by_batch=True, rows=slice(size, None)).softmax(2)
            first, second = atoms.mean(both).unsqueeze(2)
            soft = atoms.values - (self.log_temperature.exp() * log_prob).unsqueeze(1)
            returns = (batch.reward / unit).unsqueeze(1) + batch.discount.unsqueeze(1) * soft
            wanted = atoms.project(both[0].where(first <= second, both[1]), returns)
        log_shares = policy.critics(joint, by_batch=True, rows=slice(size)).log_softmax(2)
        self.optimizer.minimize(loss := batch.mean(-(wanted * log_shares).sum(2).sum(0)))
        policy.critics.normalize_weights()
        q = atoms.mean(log_shares.detach().exp())
        metrics = {"loss": loss, "value": q * unit, "gradient_norm": self.optimizer.gradient_norm}
        return Update((q - atoms.mean(wanted)).abs().mean(0) * unit, metrics)

    def update_actor(self, batch: Batch, progress: Progress) -> Update:
        policy, settings = self.policy, self.agent.settings
        with torch.no_grad():
            features, temperature = policy.encoder(batch.observation), self.log_temperature.exp()
            judged = policy.privileged(features, batch.observation)
        action, log_prob = policy.actions(features).sample_with_log_prob()
        loss = (temperature * log_prob - policy.q(judged, action)).mean()
        entropy = -log_prob.detach().mean()
        excess = entropy - settings.target_entropy * self.agent.action_size
        self.actor_optimizer.minimize(loss + self.log_temperature * excess)
        policy.actor.normalize_weights()
        return Update(metrics={"actor_loss": loss, "entropy": entropy, "temperature": temperature})
