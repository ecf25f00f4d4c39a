"""An estimate from logs, in words."""

from typing import Any


def verdict(estimate: dict[str, Any]) -> str:
    cannot_tell = (
        "The logs cannot tell whether the policy is better or worse than the logged behaviour"
    )
    if estimate["value"] is None:
        return f"{cannot_tell}, since {estimate['why_no_value']}."
    value, low, high, logged = (_shown(estimate[k]) for k in ("value", "low", "high", "logged"))
    figures = f"its value is {value} (95% interval {low} to {high}), against {logged}."
    if estimate["verdict"] == "unknown":
        return f"{cannot_tell}: {figures}"
    return f"The policy is {estimate['verdict']} than the logged behaviour: {figures}"


def grounds(estimate: dict[str, Any]) -> list[str]:
    if estimate["value"] is None:
        return []
    lines = [
        f"Values are discounted returns. This rests on {estimate['episodes']:,} held-out episodes, "
        f"and the logs back {estimate['supported']:.0%} of the policy's actions.",
        "It holds if the observation has all that the logged actions were based on.",
    ]
    if (checks := estimate["checks"]).get("effective_episodes"):
        lines.append(
            f"As a check, importance sampling gives {_shown(checks['importance_sampling'])} and "
            f"the doubly robust estimate {_shown(checks['doubly_robust'])}, from effectively "
            f"{checks['effective_episodes']:.1f} episodes."
        )
    elif checks:
        lines.append("No logged episode follows the policy throughout, so there is no other check.")
    return lines


def _shown(value: float) -> str:
    return f"{value:,.0f}" if abs(value) >= 1000 else f"{value:.4g}"
