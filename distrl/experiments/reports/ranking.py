"""Which group did best, whether its lead is more than noise, and which policy to take."""

from typing import NamedTuple

import numpy as np

from distrl.arrays import Array
from distrl.experiments.formatting import breaks_limits, conclusions, number
from distrl.experiments.reports.groups import Group, Result
from distrl.experiments.reports.statistics import differs, interquartile_mean
from distrl.storage.filenames import BEST


class Verdict(NamedTuple):
    winner: Group
    policy: str
    text: str
    run: Result


def ranked(groups: list[Group]) -> list[Group]:
    """The best first, among those of each contest."""
    contests = list(dict.fromkeys(group.contest for group in groups))

    def place(group: Group) -> tuple[float, ...]:
        lacking, scores, excess = standings(group, groups).T
        if not len(scores):
            return contests.index(group.contest), np.inf
        merit = group.sign * float(interquartile_mean(scores))
        return contests.index(group.contest), float(lacking.mean()), float(excess.mean()), -merit

    return sorted(groups, key=place)


def verdicts(groups: list[Group]) -> list[Verdict]:
    """One for each contest in which any run has a score. `groups` are `ranked`."""
    found = []
    for contest in dict.fromkeys(group.contest for group in groups):
        if scored := [g for g in groups if g.contest == contest and len(standings(g, groups))]:
            found.append(_verdict(groups, *scored[:2]))
    return found


def shared_episodes(group: Group, groups: list[Group]) -> int:
    """How many of the same episodes all the best policies of this group's contest have played."""
    runs = (run for one in groups if one.contest == group.contest for run in one.runs)
    counts = [len(run.summary.get("shared_scores", ())) for run in runs if _has_score(run)]
    return min(counts, default=0)


def standings(group: Group, groups: list[Group]) -> Array:
    """[runs with a score, 3]: the episodes that failed or lacked the metric, the score, and the
    best policy's excess over its limits.

    The score is the best policy's on the shared episodes. Until all runs have those, it is the
    latest.
    """
    count, rows = shared_episodes(group, groups), list[tuple[int, float, float]]()
    for summary in (run.summary for run in group.runs if _has_score(run)):
        scores = [one for one in summary.get("shared_scores", ())[:count] if one is not None]
        latest = summary["best_score"] if summary["score"] is None else summary["score"]
        lacking = count - len(scores) if count else summary.get("failed_episodes", 0)
        excess = summary.get("shared_excess" if count else "best_excess") or 0.0
        rows.append((lacking, float(np.mean(scores)) if scores else latest, excess))
    return np.array(rows, float).reshape(-1, 3)


def _has_score(run: Result) -> bool:
    return run.summary["score"] is not None or run.summary["best_score"] is not None


def _verdict(groups: list[Group], winner: Group, second: Group | None = None) -> Verdict:
    rows, scored = standings(winner, groups), list(filter(_has_score, winner.runs))
    best = scored[np.lexsort([-winner.sign * rows[:, 1], rows[:, 2], rows[:, 0]])[0]]
    text = f"On {winner.env}, no other group has a score to compare with."
    if second is not None:
        (own, mine, excess), (other, theirs, more) = rows.T, standings(second, groups).T
        lead = abs(float(interquartile_mean(mine) - interquartile_mean(theirs)))
        text = f"On {winner.env}, it leads the runner-up by {number(lead)}"
        if own.mean() < other.mean():
            text = f"On {winner.env}, fewer of its episodes fail or lack the metric."
        elif excess.mean() < more.mean():
            text = f"On {winner.env}, it keeps better to its limits than the runner-up."
        elif min(len(mine), len(theirs)) < 2:
            text += ". One seed cannot show whether that is within the noise, so run more."
        elif differs(winner.sign * mine, winner.sign * theirs):
            text += ", which is beyond the noise of the seeds."
        else:
            text += ", which is within the noise of the seeds."
        if keys := _test_differences(winner, second):
            text += f" They differ in {', '.join(keys)}, so their scores may not be comparable."
    if len(rows) + bool(second) > 1 and not shared_episodes(winner, groups):
        text += " Some runs have had no final evaluation, so this order is provisional."
    findings, is_over = conclusions(best.summary), breaks_limits(best.summary)
    text = " ".join([*findings[:is_over], text, *findings[is_over:]])
    return Verdict(winner, f"{best.place}/{BEST}", text, best)


def _test_differences(*groups: Group) -> list[str]:
    """The settings in which their evaluations differ."""

    def in_effect(group: Group, name: str) -> object:
        own, base = (group.runs[0].settings.get(f"{side}env.{name}") for side in ("eval.", ""))
        return (base or {}) | (own or {}) if name == "kwargs" else base if own is None else own

    first, second = (group.runs[0].settings for group in groups)
    keys = ("eval.epsilon", "eval.cases")
    return [key for key in keys if (first.get(key) or None) != (second.get(key) or None)] + [
        f"the env's {name}"
        for name in ("kwargs", "wrappers", "max_episode_steps")
        if in_effect(groups[0], name) != in_effect(groups[1], name)
    ]
