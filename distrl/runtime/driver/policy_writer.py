"""Writing a run's best, last and numbered policies, and reading the best one back."""

import dataclasses
import functools
import time
from pathlib import Path
from typing import Any

from distrl.errors import InputError
from distrl.policies.policy_file import Stored, header_of, read_policy, save_policy
from distrl.registry import blank_model, loaded_model
from distrl.roles.estimate import Estimate
from distrl.roles.messages import Best, RunStatus
from distrl.roles.tally import Score
from distrl.roles.weights import Store, Weights, WeightsReceiver
from distrl.runtime.plan import Plan
from distrl.storage import files
from distrl.storage.filenames import BEST, LAST, SNAPSHOTS, TRACE
from distrl.storage.traces import write_traces

SECONDS_BETWEEN_LAST_POLICIES = 10.0


def stored_best(plan: Plan, run_dir: Path, store: Store | None = None) -> Best | None:
    """The run's best policy, if an evaluation chose it. It has weights only if given a `store`."""
    stored = _read_best(run_dir, arrays=store is not None)
    if stored is None or (header := stored.header).get("score") is None:
        return None
    # The learner's serials count up from 1, so these weights are taken for none of its own.
    weights, found = Weights(serial=-2), header.get("evaluation", {})
    if store is not None:
        weights = weights.updated(0, loaded_model(plan.agent, stored.arrays).publish(), store)
    score = Score(header["score"], **found.get("score", {}))
    if header.get("eval", {}).get("baseline") != plan.config.saved()["eval"]["baseline"]:
        score = score._replace(
            baseline=None, gain=None, gain_stderr=None, wins=None, baseline_failed=0
        )
    return Best(
        weights,
        header.get("actions") == "sampled",
        score,
        found.get("is_provisional", True),
        tuple(found.get("shared_scores", ())),
        env_steps=found.get("env_steps"),
        shared_excess=found.get("shared_excess"),
        remark=found.get("remark", ""),
        estimate=Estimate(**found["estimate"]) if found.get("estimate") else None,
    )


def _read_best(run_dir: Path, arrays: bool) -> Stored | None:
    """A file that cannot be read just now looks like a damaged one, which would be replaced."""
    for _ in range(2):
        try:
            return files.read(run_dir / BEST, lambda file: read_policy(file, arrays=arrays))
        except InputError:
            try:
                files.read(run_dir / BEST, files.checksum)
            except files.MISSING:
                break
    return None


class PolicyWriter:
    """It serves one learner's weights. What it fails to write, it tries again the next time."""

    def __init__(self, plan: Plan, run_dir: Path) -> None:
        self._plan, self._run_dir, self._model = plan, run_dir, blank_model(plan.agent)
        self._receiver: WeightsReceiver | None = None
        self._owed: dict[str, tuple[Weights, dict[str, Any]]] = {}
        self._traced: Best | None = None
        self._last_is_due = time.monotonic() + SECONDS_BETWEEN_LAST_POLICIES

    def write(self, status: RunStatus, store: Store, final: bool) -> None:
        started, best = time.monotonic(), status.best
        last = status.latest if final or started >= self._last_is_due else None
        if best and status.is_best_new:
            self._owed[BEST] = best.weights, self._header(status, best.samples) | _figures(best)
            self._traced = best if best.traces else None
        for steps, weights in status.numbered.items():
            header = self._header(status, status.samples) | {"position": [steps, status.episodes]}
            self._owed[f"{SNAPSHOTS}/{steps:012}.safetensors"] = weights, header
        if last is not None:
            self._owed[LAST] = last, self._header(status, status.samples)
            # Training scores mix many weights with exploration, so they cannot pick a policy.
            if best is None and (self._plan.evaluator is None or self._plan.config.is_offline):
                self._owed[BEST] = self._owed[LAST]
        self._receiver = self._receiver or WeightsReceiver(self._model.receive, store)
        for name, (weights, header) in list(self._owed.items()):
            self._receiver.follow(weights)
            arrays = self._model.state_dict()
            files.patiently(functools.partial(save_policy, self._run_dir / name, header, arrays))
            del self._owed[name]
        if self._traced is not None:
            write_traces(self._run_dir / TRACE, self._traced.traces)
            self._traced = None
        if last is not None:
            # A policy with large dictionaries is saved more seldom.
            pause = max(SECONDS_BETWEEN_LAST_POLICIES, 50 * (time.monotonic() - started))
            self._last_is_due = started + pause

    def _header(self, status: RunStatus, samples: bool) -> dict[str, Any]:
        header = header_of(self._plan.config, self._plan.agent, samples, status.cutoff_steps)
        ranges = {key: bounds.tolist() for key, bounds in status.ranges.items()}
        if (evaluator := self._plan.evaluator) is not None:
            header["eval_envs"] = {
                "count": evaluator.envs,
                "in_processes": evaluator.recipe.in_processes,
            }
        return header | {"position": [status.env_steps, status.episodes], "ranges": ranges}


def _figures(best: Best) -> dict[str, Any]:
    others = {name: value for name, value in best.score._asdict().items() if name != "mean"}
    found: dict[str, Any] = {
        "is_provisional": best.is_provisional,
        "shared_scores": best.shared_scores,
    }
    found |= {"env_steps": best.env_steps, "remark": best.remark}
    found["shared_excess"] = best.shared_excess
    found |= {"estimate": dataclasses.asdict(best.estimate)} if best.estimate else {}
    return {"score": best.score.mean, "evaluation": found | {"score": others}}
