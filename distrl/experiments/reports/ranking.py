"""Which group did best, whether its lead is more than noise, and which policy to take."""

from typing import NamedTuple

import numpy as np

from distrl.arrays import Array
from distrl.experiments.formatting import number
from distrl.experiments.reports.groups import Group
from distrl.experiments.reports.statistics import differs, interquartile_mean
from distrl.storage.filenames import BEST


class Verdict(NamedTuple):
    winner: Group
    policy: str
    text: str


def ranked(groups: list[Group]) -> list[Group]:
    """The best first, among those of each contest."""
    contests = list(dict.fromkeys(group.contest for group in groups))

    def place(group: Group) -> tuple[int, float]:
        scores = _finals(group)
        merit = group.sign * float(interquartile_mean(scores)) if len(scores) else -np.inf
        return contests.index(group.contest), -merit

    return sorted(groups, key=place)


def verdicts(groups: list[Group]) -> list[Verdict]:
    """One for each contest in which any run has a score. `groups` are `ranked`."""
    found = []
    for contest in dict.fromkeys(group.contest for group in groups):
        if scored := [one for one in groups if one.contest == contest and len(_finals(one))]:
            found.append(_verdict(*scored[:2]))
    return found


def _verdict(winner: Group, second: Group | None = None) -> Verdict:
    scored = [run for run in winner.runs if run.summary["best_score"] is not None]
    best = max(scored, key=lambda run: winner.sign * run.summary["best_score"])
    text = f"On {winner.env}, no other group has a score to compare with."
    if second is not None:
        mine, theirs = _finals(winner), _finals(second)
        lead = abs(float(interquartile_mean(mine) - interquartile_mean(theirs)))
        text = f"On {winner.env}, it leads the runner-up by {number(lead)}"
        if min(len(mine), len(theirs)) < 2:
            text += ". One seed cannot show whether that is within the noise, so run more."
        elif differs(winner.sign * mine, winner.sign * theirs):
            text += ", which is beyond the noise of the seeds."
        else:
            text += ", which is within the noise of the seeds."
        if keys := _test_differences(winner, second):
            text += f" They differ in {', '.join(keys)}, so their scores may not be comparable."
    return Verdict(winner, f"{best.place}/{BEST}", text)


def _test_differences(*groups: Group) -> list[str]:
    """The settings in which their evaluations differ."""

    def in_effect(group: Group, name: str) -> object:
        own, base = (group.runs[0].settings.get(f"{side}env.{name}") for side in ("eval.", ""))
        return (base or {}) | (own or {}) if name == "kwargs" else base if own is None else own

    epsilons = {group.runs[0].settings.get("eval.epsilon") for group in groups}
    return ["eval.epsilon"] * (len(epsilons) > 1) + [
        f"the env's {name}"
        for name in ("kwargs", "wrappers", "max_episode_steps")
        if in_effect(groups[0], name) != in_effect(groups[1], name)
    ]


def _finals(group: Group) -> Array:
    return np.array([one for run in group.runs if (one := run.summary["score"]) is not None])
