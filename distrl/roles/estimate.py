"""What the logs say of a policy."""

from dataclasses import dataclass, field
from typing import Any, Literal


@dataclass(frozen=True)
class Estimate:
    """Values are discounted returns from an episode's start. Those that are unknown are None."""

    value: float | None = None
    """The policy's."""
    low: float | None = None
    """The lower end of its 95% interval."""
    high: float | None = None
    """The upper end."""
    logged: float | None = None
    """The value of the behaviour in the logs."""
    gain_low: float | None = None
    """The lower end of the 95% interval of `value` less `logged`."""
    gain_high: float | None = None
    """The upper end."""
    verdict: Literal["better", "worse", "unknown"] = "unknown"
    """How the policy compares with that behaviour: `better`, `worse` or `unknown`."""
    supported: float | None = None
    """The share of the policy's actions that the logs back."""
    episodes: int = 0
    """Those that it rests on, none of which trained or chose the policy."""
    stderr: float | None = None
    """The standard error of `value`."""
    why_no_value: str = ""
    """If there is none, a clause that says why."""
    checks: dict[str, float] = field(default_factory=dict)
    """With `data.probability`: the `importance_sampling` and `doubly_robust` estimates, and their
    `effective_episodes`."""
    differences: list[dict[str, Any]] = field(default_factory=list)
    """For ranges of the columns that matter most: what the logs and the policy do there."""
