"""What an agent learns from."""

from dataclasses import dataclass

from distrl.config.settings import AgentSettings
from distrl.replay.chunk import ReturnRule


@dataclass(frozen=True)
class Diet:
    rule: ReturnRule


def rule_of(settings: AgentSettings, n_step: int) -> ReturnRule:
    return ReturnRule(
        settings.gamma,
        n_step,
        settings.reward_scale,
        settings.reward_clip,
        settings.terminal_on_life_loss,
    )
