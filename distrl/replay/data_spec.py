"""What an agent learns from."""

from dataclasses import dataclass

from distrl.config.settings import AgentSettings
from distrl.replay.chunk import ReturnRule


@dataclass(frozen=True)
class Rounds:
    """Whole episodes, each played on one version of the weights, and learned from once."""

    steps: int
    """The fewest in a round."""
    max_lag: int
    """How many rounds actors may be ahead of the learner."""


@dataclass(frozen=True)
class DataSpec:
    rule: ReturnRule
    replay: bool = True
    queue: bool = False
    """Whether the learner gets each whole episode, once."""
    rounds: Rounds | None = None
    """Makes the queue on-policy. Without them it carries the agent's columns, but no frames."""


def rule_of(settings: AgentSettings, n_step: int = 1) -> ReturnRule:
    return ReturnRule(
        settings.gamma,
        n_step,
        settings.reward_scale,
        settings.reward_clip,
        settings.terminal_on_life_loss,
    )
