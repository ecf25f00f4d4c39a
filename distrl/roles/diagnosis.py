"""Noticing that a run goes nowhere. Each cause is told once."""

import numpy as np

from distrl.arrays import Array

ADVICE = 'The manual\'s page "When it does not learn" has more.'
EVALUATIONS, EVALUATIONS_AT_END = 5, 3
"""So many in a row, none of which beats random play, show it: in a run, and at its end."""
FEWEST_STEPS = 2000
"""Earlier evaluations show nothing."""


def no_better_than_random(scores: list[float], random: float, error: float, is_over: bool) -> str:
    """A note, or nothing. `error` is the standard error of the random policy's score."""
    latest = scores[-EVALUATIONS:]
    if len(latest) < (EVALUATIONS_AT_END if is_over else EVALUATIONS):
        return ""
    if np.mean(latest) > random + error or max(latest) > random + 3 * error:
        return ""
    return (
        f"the last {len(latest)} evaluations are no better than a random policy, which scores "
        f"{random:.4g}. If rewards are rare, explore for longer (agent.epsilon or "
        "agent.noise_scale). If the observation hides something, set env.frame_stack. Also try "
        f"agent.reward_scale=auto, another agent.gamma, or a lower learner.lr. {ADVICE}"
    )


class ValueBound:
    """No true value is larger than the largest reward, earned for ever."""

    def __init__(self) -> None:
        self._bound = 0.0

    def note(self, value: float, reward: Array, discount: Array) -> str:
        """A note, or nothing. All three are in the units of learning."""
        with np.errstate(all="ignore"):
            self._bound = float(
                np.fmax.reduce(np.abs(reward) / (1 - discount), None, initial=self._bound)
            )
        # The margin is for a network's first guesses.
        if not abs(value) > 2 * self._bound + 10:
            return ""
        bound, self._bound = self._bound, np.inf
        return (
            f"the learner's values have grown to {value:.3g}, and its rewards allow {bound:.3g} at "
            "most. Try a lower learner.lr, agent.tau or agent.gamma, a higher agent.n_step, or "
            f"network.layer_norm=true. {ADVICE}"
        )
