"""What an agent learns from."""

from dataclasses import dataclass

from distrl.config.settings import AgentSettings
from distrl.replay.chunk import ReturnRule


@dataclass(frozen=True)
class Transitions:
    """Steps that are sampled from the replay, by priority."""

    n_step: int = 1
    """Rewards summed before the next observation."""


@dataclass(frozen=True)
class Sequences:
    """Consecutive steps of one env, sampled by priority, with the policy's state at their start."""

    length: int = 40
    """The steps to learn from. A sequence starts every half of that."""
    burn_in: int = 0
    """Steps before those."""
    n_step: int = 1
    """Rewards summed before the next observation. So many more steps follow."""

    @property
    def rows(self) -> int:
        return self.burn_in + self.length + self.n_step

    @property
    def stride(self) -> int:
        return max(1, self.length // 2)


@dataclass(frozen=True)
class Episodes:
    """Rounds of whole episodes, each played on one version of the weights and delivered once."""

    steps: int = 2000
    """The fewest in a round."""
    max_lag: int = 0
    """How many rounds actors may be ahead of the learner."""


@dataclass(frozen=True)
class Rollouts:
    """Rounds of consecutive steps from every env, each learned from in minibatches and dropped."""

    length: int = 128
    """The steps of each env in a round."""
    epochs: int = 1
    """Passes over a round, in minibatches of `learner.batch_size`."""
    max_lag: int = 0
    """How many rounds actors may be ahead of the learner."""


@dataclass(frozen=True)
class DataSpec:
    rule: ReturnRule
    replay: bool = True
    queue: bool = False
    """Whether the learner gets each step once, straight from the actors."""
    rounds: Episodes | Rollouts | None = None
    """Makes the queue on-policy. Without them it carries the agent's columns, but no frames."""
    sequences: Sequences | None = None

    @property
    def steps_each(self) -> int:
        """The steps that one item of a batch is learned from."""
        return self.sequences.length if self.sequences else 1

    @property
    def rollouts(self) -> Rollouts | None:
        return self.rounds if isinstance(self.rounds, Rollouts) else None

    @property
    def whole_episodes(self) -> bool:
        return self.queue and self.rollouts is None

    @property
    def can_relabel(self) -> bool:
        return self.replay and not (self.queue or self.sequences)


def rule_of(settings: AgentSettings, n_step: int = 1) -> ReturnRule:
    return ReturnRule(
        settings.gamma,
        n_step,
        settings.fixed_reward_scale,
        settings.reward_clip,
        settings.terminal_on_life_loss,
    )
