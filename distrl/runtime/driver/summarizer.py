"""Working out `summary.json` and the speed metrics from the coordinator's statuses."""

import dataclasses
from collections import deque

from distrl.config.settings import Config
from distrl.roles.messages import Metric, RunStatus
from distrl.roles.tally import Score
from distrl.roles.weights import Weights
from distrl.storage.directory import FORMAT_VERSION, Summary

WINDOW = 10
"""Statuses over which the recent speed and the bottleneck are judged."""


class Summarizer:
    def __init__(self, config: Config, first: RunStatus, traits: Summary | None = None) -> None:
        self._config, self.latest, self._traits = config, first, traits or {}
        self._recent = deque([first], maxlen=WINDOW)

    def add(self, status: RunStatus) -> list[Metric]:
        """Takes the next status, and returns the metrics of the time since the one before."""
        # The weights that it names must not be kept alive.
        best = status.best and dataclasses.replace(
            status.best, weights=Weights(), curve=None, traces={}
        )
        status = dataclasses.replace(
            status, latest=None, best=best, evaluated=[], numbered={}, saved=None
        )
        before, self.latest = self._recent[-1], status
        seconds = status.training_seconds - before.training_seconds
        if seconds <= 0 or status.progress == before.progress:
            return []
        self._recent.append(status)
        values = {
            "speed/steps_per_second": (status.env_steps - before.env_steps) / seconds,
            "speed/updates_per_second": (status.updates - before.updates) / seconds,
            "replay/size": sum(shard.size for shard in status.shards),
            "replay/dropped_updates": sum(shard.dropped_updates for shard in status.shards),
        }
        for role, busy in status.busy.items():
            values[f"busy/{role}"] = (busy - before.busy.get(role, 0.0)) / seconds
        return [Metric(status.progress, status.seconds, *pair) for pair in values.items()]

    def summary(self, status: str) -> Summary:
        config, now = self._config, self.latest
        steps_before, seconds_before = now.warmed_up or (0, 0.0)
        seconds = now.training_seconds - seconds_before
        progress, seconds_left = self._outlook()
        source = "eval" if config.eval_period or config.is_offline else "train"
        return {
            "format_version": FORMAT_VERSION,
            "status": status,
            "stop_reason": now.stop_reason,
            "env_steps": now.env_steps,
            "updates": now.updates,
            "episodes": now.episodes,
            "seconds": now.seconds,
            "progress": progress,
            "seconds_left": seconds_left if status == "running" else None,
            "steps_per_second": (now.env_steps - steps_before) / seconds if seconds > 0 else 0.0,
            "updates_per_second": now.updates / seconds if seconds > 0 else 0.0,
            **self._scores(),
            "random_score": now.random_score,
            "score_metric": f"{source}/{config.eval.metric}",
            "score_mode": config.eval.mode,
            "policy_lag": now.policy_lag,
            "replay_size": sum(shard.size for shard in now.shards),
            "replay_capacity": config.replay.capacity if now.shards else 0,
            "replay_bytes": sum(shard.nbytes for shard in now.shards),
            "bottleneck": self._bottleneck(),
            **self._particulars(),
            "device": now.device and now.device._asdict(),
        }

    def _scores(self) -> Summary:
        """With evaluation off the best policy is the last, so its score is the latest."""
        latest, best = self.latest.score or Score(None), self.latest.best
        of_best = best.score if best else Score(None) if self._config.eval_period else latest
        return {
            "score": latest.mean,
            "failed_episodes": latest.failed,
            "missing_episodes": latest.missing,
            "cutoff_steps": latest.cutoff_steps,
            "best_score": of_best.mean,
            "best_stderr": of_best.stderr,
            "best_is_provisional": best.is_provisional if best else True,
            "best_episodes": of_best.episodes,
            "best_failed_episodes": of_best.failed,
            "best_missing_episodes": of_best.missing,
            "best_cutoff_steps": of_best.cutoff_steps,
            "best_actions": best and ("sampled" if best.samples else "greedy"),
            "shared_scores": list(best.shared_scores) if best else [],
            "best_remark": best.remark if best else "",
            "cases": len(self._config.eval.cases or ()),
            "baseline_score": of_best.baseline,
            "baseline_failed_episodes": of_best.baseline_failed,
            "gain": of_best.gain,
            "gain_stderr": of_best.gain_stderr,
            "wins": of_best.wins,
            "at_most": dict(self._config.eval.at_most),
            "best_costs": dict(of_best.costs),
            "shared_excess": best and best.shared_excess,
            "best_excess": of_best.excess,
        }

    def _particulars(self) -> Summary:
        """Of games, and of logs."""
        now, found = self.latest, dict(self._traits)
        if "opponent" in found:
            found |= {"results": now.results, "rating": now.rating}
        if self._config.is_offline:
            estimate = now.best and now.best.estimate
            found["estimate"] = estimate and dataclasses.asdict(estimate)
        return found

    def _bottleneck(self) -> str | None:
        """The busiest role: the others wait for it. With no replay ratio, none waits."""
        then, now = self._recent[0], self._recent[-1]
        if not (now.updates or now.env_steps):
            return None
        busy = {
            role: now.busy.get(role, 0.0) - then.busy.get(role, 0.0)
            for role in ("learner", "replay", "actors")
        }
        if now.updates and now.shards and self._config.replay.samples_per_insert is None:
            return "replay" if busy["replay"] > busy["learner"] else None
        busiest = max(busy, key=busy.__getitem__) if now.updates else "actors"
        is_waiting = busiest == "actors" and now.waited - then.waited > busy["actors"] / 2
        return "env" if is_waiting else busiest

    def _outlook(self) -> tuple[float | None, float | None]:
        """The share of the nearest budget that is used, and the seconds until it is all used."""
        stop, then, now = self._config.stop, self._recent[0], self.latest
        elapsed = now.training_seconds - then.training_seconds
        counts = [
            (stop.steps, now.progress, then.progress),
            (stop.updates, now.updates, then.updates),
            (stop.episodes, now.episodes, then.episodes),
            (stop.seconds, now.training_seconds, then.training_seconds),
        ]
        budgets = [(budget, used, used - before) for budget, used, before in counts if budget]
        shares = [min(1.0, used / budget) for budget, used, _ in budgets]
        left = [max(0.0, budget - used) * elapsed / new for budget, used, new in budgets if new > 0]
        return max(shares, default=None), min(left, default=None) if now.updates else None
