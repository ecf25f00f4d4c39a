"""Noticing that a run goes nowhere. Each cause is told once."""

import numpy as np

from distrl.arrays import Array
from distrl.config.settings import EvalSettings
from distrl.envs.spaces.actions import Actions
from distrl.envs.stepping.records import Episode
from distrl.envs.stepping.traces import flattened
from distrl.roles.tally import standard_error

ADVICE = 'The manual\'s page "When it does not learn" has more.'
EVALUATIONS, EVALUATIONS_AT_END, NOISY_EVALUATIONS = 5, 3, 10
"""So many in a row, none of which beats random play, show it: in a run, at its end, and where the
noise of the scores could hide a lead."""
KEPT_EVALUATIONS = 30
FEWEST_STEPS = 2000
"""Earlier evaluations show nothing."""
STEPS_TO_SEE_INFO = 20_000
FEWEST_ACTIONS, MOST_ACTIONS, NEAR, MOSTLY = 20, 2000, 0.02, 0.98
"""Actions are judged on so many steps. They are alike within a share of their range, or in a share
of the steps."""


def no_better_than_random(
    scores: list[float], random: list[float], settings: EvalSettings, is_over: bool
) -> str:
    """A note, or nothing. `scores` has one for each evaluation, and `random` for each episode."""
    sign, episodes = settings.sign, settings.episodes
    scores, random = [sign * one for one in scores], [sign * one for one in random]
    latest, level, error = scores[-EVALUATIONS:], np.mean(random), standard_error(random)
    if len(latest) < (EVALUATIONS_AT_END if is_over else EVALUATIONS):
        return ""
    if np.mean(latest) > level + error or max(latest) > level + 3 * np.std(random) / episodes**0.5:
        return ""
    if np.mean(latest) > level - 4 * error:  # Noise could hide a lead.
        is_early = len(scores) < NOISY_EVALUATIONS and not is_over
        if is_early or np.mean(scores) > level + error:
            return ""
    return (
        f"the last {len(latest)} evaluations are no better than a random policy, which scores "
        f"{sign * level + 0:.4g}. If rewards are rare, explore for longer, or on a goal env set "
        "replay.hindsight. If the observation hides something, set env.frame_stack. Also try "
        f"agent.reward_scale=auto, another agent.gamma, or a lower learner.lr. {ADVICE}"
    )


def on_actions(episodes: list[Episode], actions: Actions) -> str:
    """A note on those that have kept their actions, or nothing."""
    steps = [action for episode in episodes for action in episode.actions]
    some = np.random.default_rng(0).permutation(len(steps))[:MOST_ACTIONS]
    taken = np.array([list(flattened("", steps[one]).values()) for one in some], float)
    if len(steps) < FEWEST_ACTIONS or not taken.size:
        return ""
    advice = (
        "Unless that is right, see whether the env clips or ignores its actions, and whether they "
        "move the reward by more than its noise. Otherwise explore for longer."
    )
    if actions.kind == "continuous":
        advice += " The preset control is tuned for such envs."
        shares = (taken - actions.low) / np.maximum(np.subtract(actions.high, actions.low), 1e-30)
        if (np.maximum((shares < NEAR).mean(0), (shares > 1 - NEAR).mean(0)) > MOSTLY).all():
            return f"The policy's actions sit at a bound. {advice}"
        is_flat = bool((shares.std(0) < NEAR).all())
    else:
        is_flat = np.unique(taken, axis=0, return_counts=True)[1].max() > MOSTLY * len(taken)
    return f"The policy's actions hardly vary. {advice}" if is_flat else ""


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
