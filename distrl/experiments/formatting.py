"""A summary in words, for the terminal, plain lines, notebooks and `distrl status` alike."""

import os
import shlex
from pathlib import Path
from typing import Any

from distrl.experiments import findings_from_logs
from distrl.machine import describe_bytes
from distrl.roles.tally import is_clear
from distrl.storage.directory import LIVE, Summary
from distrl.storage.filenames import CHECKPOINTS, LOG

_BOTTLENECKS = {
    "learner": "the learner, so more actors cannot help",
    "actors": "the actors. More of them (actors.count, or `scale`) would help, given the cores",
    "replay": "the replay. More shards (replay.shards) would help, given the cores",
    "callback": "your callback, which has not returned",
    "on_eval": "your on_eval, which has not returned",
}
_REASONS = {
    "stop.steps": "its budget of steps",
    "stop.updates": "its budget of updates",
    "stop.episodes": "its budget of episodes",
    "stop.seconds": "its budget of time",
    "stop.score": "the score that it was set",
    "callback": "the callback's stop",
}


def duration(seconds: float) -> str:
    minutes, second = divmod(round(seconds), 60)
    hours, minute = divmod(minutes, 60)
    return f"{hours}:{minute:02}:{second:02}" if hours else f"{minute}:{second:02}"


def number(value: float) -> str:
    return f"{value:,.0f}" if abs(value) >= 1000 else f"{value:.4g}"


def counted(count: int, noun: str) -> str:
    return f"{count:,} {noun}{'' if count == 1 else 's'}"


def printable(text: str) -> str:
    """No line break, and nothing that a terminal would obey."""
    return "".join(letter if letter.isprintable() else ascii(letter)[1:-1] for letter in text)


def metric_label(summary: Summary) -> str:
    if not has_env(summary):
        return "estimate"
    name = printable(summary["score_metric"].partition("/")[2])
    is_taken = name in ("progress", "speed", "replay", "bottleneck", "actors", "restarts")
    is_taken |= name in ("baseline", "limits", "games")
    return f"info's {name}" if is_taken else name


def is_offline(summary: Summary) -> bool:
    return "estimate" in summary


def has_env(summary: Summary) -> bool:
    return bool(summary.get("logs", {}).get("has_env", True))


def done(summary: Summary) -> str:
    """By the run's clock."""
    if is_offline(summary):
        return f"{summary['updates']:,} updates"
    return f"{summary['env_steps']:,} steps"


def facts(summary: Summary) -> dict[str, str]:
    """Labelled lines about a run."""
    progress = done(summary)
    if not is_offline(summary):
        progress += f", {summary['updates']:,} updates, {summary['episodes']:,} episodes"
    progress += f" in {duration(summary['seconds'])}"
    if summary["status"] == "running" and summary["seconds_left"] is not None:
        progress += f"; at most {duration(summary['seconds_left'])} left"
    lines = {"progress": progress, "speed": _speed(summary), metric_label(summary): _score(summary)}
    if summary.get("gain") is not None:
        lines["baseline"] = f"the best policy {against_baseline(summary, summary['best_episodes'])}"
    if summary.get("results"):
        lines["games"] = _games(summary)
    if summary.get("best_costs"):
        lines["limits"] = against_limits(summary["best_costs"], summary["at_most"])
    if summary["replay_capacity"]:
        lines["replay"] = (
            f"{summary['replay_size']:,} of {summary['replay_capacity']:,} "
            f"({summary['replay_size'] / summary['replay_capacity']:.0%}), "
            f"{describe_bytes(summary['replay_bytes'])}"
        )
    if summary["updates"] or summary["bottleneck"] in ("callback", "on_eval", "env"):
        lines["bottleneck"] = bottleneck(summary)
    if summary["status"] in LIVE and not is_offline(summary):
        waiting = summary["actors_wanted"] - summary["actors"]
        lines["actors"] = f"{summary['actors']:,} at work"
        lines["actors"] += f", {waiting:,} starting or waiting for room" if waiting > 0 else ""
    if summary["restarts"]:
        lines["restarts"] = f"{summary['restarts']:,}; {LOG} has the causes"
    return lines


def results(shares: dict[str, float]) -> str:
    return ", ".join(f"{key} {shares[key]:.0%}" for key in ("won", "drawn", "lost"))


def opponent_name(opponent: str | dict[str, float]) -> str:
    names = [opponent] if isinstance(opponent, str) else opponent
    return printable(" and ".join(Path(name).name for name in names))


def _games(summary: Summary) -> str:
    text = f"{results(summary['results'])} against {opponent_name(summary['opponent'])}"
    return text if summary["rating"] is None else f"{text}; rating {summary['rating']:+,.0f}"


def for_waiting(stepping: str) -> str:
    """What would help an env that waits."""
    if stepping == "serial":
        return "With actors.stepping=processes, its instances would wait at the same time"
    return "More of them at once (actors.envs_total) would help"


def bottleneck(summary: Summary) -> str:
    if summary["bottleneck"] == "env":
        return f"the env, whose steps wait. {for_waiting(summary['stepping'])}"
    if is_offline(summary) and summary["bottleneck"] in ("learner", "replay"):
        return f"the {summary['bottleneck']}"
    words = _BOTTLENECKS.get(summary["bottleneck"], "none: each side runs free")
    if summary["bottleneck"] == "learner" and summary["replay_capacity"]:
        words += ". A lower replay.samples_per_insert would"
    return words


def one_line(summary: Summary) -> str:
    parts = [duration(summary["seconds"]), done(summary)]
    if summary["progress"] is not None:
        parts[-1] += f" ({summary['progress']:.0%})"
    if summary["seconds_left"] is not None:
        parts.append(f"at most {duration(summary['seconds_left'])} left")
    parts += [_speed(summary), f"{metric_label(summary)} {_score(summary)}"]
    if summary.get("gain") is not None:
        parts.append(f"the best {against_baseline(summary, summary['best_episodes'])}")
    if summary.get("results"):
        parts.append(_games(summary))
    if summary.get("best_costs"):
        parts.append(against_limits(summary["best_costs"], summary["at_most"]))
    if summary["replay_capacity"]:
        parts.append(f"replay {summary['replay_size'] / summary['replay_capacity']:.0%}")
    if summary["bottleneck"]:
        waits = f", whose steps wait. {for_waiting(summary.get('stepping', ''))}"
        parts.append(
            f"bottleneck: the {summary['bottleneck']}{waits * (summary['bottleneck'] == 'env')}"
        )
    return " | ".join(parts)


def state(summary: Summary) -> str:
    status, reason = summary["status"], summary["stop_reason"]
    if status in LIVE:
        return "ending" if reason else str(status)
    if status == "finished":
        return f"finished at {_REASONS.get(reason, reason)}"
    return f"interrupted by {reason}" if status == "interrupted" else "failed"


def closing_lines(path: Path, summary: Summary) -> list[str]:
    """How the run ended, where it is, and what to type next."""
    shown = path.relative_to(Path.cwd()) if path.is_relative_to(Path.cwd()) else path
    best = (
        ""
        if summary["best_score"] is None or not has_env(summary)
        else f" Best {metric_label(summary)}: {best_figure(summary)}."
    )
    if summary.get("best_actions") == "sampled":
        best += " That policy samples its actions."
    was = "was " if summary["status"] == "interrupted" else ""
    findings, is_over = conclusions(summary), breaks_limits(summary)
    lines = [
        *findings[:is_over],
        f"The run {was}{state(summary)}, after {done(summary)} "
        f"in {duration(summary['seconds'])}.{best}",
        *findings[is_over:],
        f"It is in {shown}",
    ]
    quoted = shlex.quote(str(shown))
    if summary["status"] == "failed":
        lines.append(f"Its log: {shown / LOG}")
    elif any(path.glob("*.safetensors")):
        lines.append(
            f"Score it:  {command()} {'eval' if has_env(summary) else 'estimate'} {quoted}"
        )
    if summary["status"] != "finished" and any(path.glob(f"{CHECKPOINTS}/*/*.json")):
        lines.append(f"Resume it: {command()} resume {quoted}")
    return lines


def conclusions(summary: Summary) -> list[str]:
    """Sentences on the best policy: its limits, the baseline, and its actions."""
    lines = []
    if costs := summary.get("best_costs"):
        how = "Its limits" if None in costs.values() else "It keeps its limits"
        how = "The run never met its limits" if breaks_limits(summary) else how
        if summary["best_excess"] and summary["shared_excess"] == 0:
            how = "The best policy kept its limits when it was chosen, but not on fresh episodes"
        lines.append(f"{how}: {against_limits(costs, summary['at_most'])}.")
    if failed := summary.get("baseline_failed_episodes"):
        lines.append(baseline_faults(failed))
    if summary.get("gain") is not None:
        lines.append(f"The best policy {against_baseline(summary, summary['best_episodes'])}.")
    if summary.get("estimate"):
        lines.append(findings_from_logs.verdict(summary["estimate"]))
    return lines + ([remark] if (remark := summary.get("best_remark")) else [])


def breaks_limits(summary: Summary) -> bool:
    is_unknown = None in summary.get("best_costs", {}).values()
    return bool(summary.get("best_excess") or (is_unknown and summary["best_missing_episodes"]))


def baseline_faults(count: int) -> str:
    return (
        f"The env raised in {count:,} of the baseline's episodes, which are left out of the "
        "comparison. See whether the env can take its actions."
    )


def against_limits(costs: dict[str, float | None], limits: dict[str, float]) -> str:
    def words(key: str, limit: float) -> str:
        if (cost := costs.get(key)) is None:
            return f"no episode gave {printable(key)}"
        side = "over" if cost > limit else "within"
        return f"{printable(key)} is {number(cost)}, {side} its limit of {number(limit)}"

    return "; ".join(words(*pair) for pair in limits.items())


def against_baseline(figures: dict[str, Any], episodes: int) -> str:
    """What a policy does, given its `gain`, `gain_stderr`, `wins` and `baseline_score`."""
    gain, error = figures["gain"], figures["gain_stderr"] or 0.0
    error *= error > 1e-9 * abs(gain)  # That much is rounding.
    episodes -= figures["baseline_failed_episodes"]
    baseline = f"the baseline ({number(figures['baseline_score'])})"
    if gain == error == 0:
        return f"ties with {baseline}"
    lead = f"{baseline} by {number(abs(gain))}" + (f" ± {number(error)}" if episodes > 1 else "")
    if is_clear(gain, error, episodes):
        verdict = f"{'beats' if gain > 0 else 'loses to'} {lead}, which is beyond noise"
    else:
        verdict = f"{'leads' if gain > 0 else 'trails'} {lead}, which is within noise"
    return f"{verdict}, and wins {figures['wins']:.0%} of {counted(episodes, 'episode')}"


def best_figure(summary: Summary) -> str:
    """The best score, with its standard error and whatever qualifies it."""
    text, remarks = number(summary["best_score"]), qualifiers(summary, "best_")
    if summary.get("best_is_provisional", True):
        remarks.insert(0, "provisional")
    elif (error := summary["best_stderr"]) is not None:
        text += f" ± {number(error)}"
    if summary.get("cases"):
        remarks.append(f"on the {counted(summary['cases'], 'case')} that chose it")
    if breaks_limits(summary):
        remarks.append("over its limits")
    return f"{text} ({'; '.join(remarks)})" if remarks else text


def qualifiers(figures: dict[str, Any], prefix: str = "") -> list[str]:
    """What keeps a score from being the plain mean of whole episodes."""
    remarks = []
    if steps := figures.get(f"{prefix}cutoff_steps"):
        remarks.append(f"over the first {steps:,} steps")
    if failed := figures.get(f"{prefix}failed_episodes"):
        remarks.append(f"the env raised in {counted(failed, 'episode')}")
    if missing := figures.get(f"{prefix}missing_episodes"):
        remarks.append(f"{counted(missing, 'episode')} without it")
    return remarks


def command() -> str:
    """What the user typed to run distrl. `scripts/run` says so, as it is not on their PATH."""
    return os.environ.get("DISTRL_COMMAND", "distrl")


def _speed(summary: Summary) -> str:
    if not summary["updates"]:
        return "warming up" if summary["status"] in LIVE else "no update was made"
    steps, updates = summary["steps_per_second"], summary["updates_per_second"]
    return f"{number(steps)} steps/s, " * (not is_offline(summary)) + f"{number(updates)} updates/s"


def _score(summary: Summary) -> str:
    waiting = "" if summary["episodes"] or is_offline(summary) else "no episode has finished"
    if summary["score"] is None:
        source, _, metric = summary["score_metric"].partition("/")
        if not waiting and metric != "score":
            waiting = f"no {'evaluation' if source == 'eval' else 'episode'} has given it"
        if summary["best_score"] is not None and summary.get("missing_episodes"):
            return f"none in the latest evaluation (best {best_figure(summary)})"
        return f"none yet ({waiting})" if waiting else "none yet"
    random = "" if (found := summary.get("random_score")) is None else f", random {number(found)}"
    score = ", ".join([number(summary["score"]), *qualifiers(summary)])
    if summary["best_score"] is not None:
        is_early = summary["status"] in LIVE and summary.get("best_is_provisional", True)
        best = f"so far {number(summary['best_score'])}" if is_early else best_figure(summary)
        score += f" (best {best}{random})"
    return f"{score}; in training {waiting}" if waiting else score
