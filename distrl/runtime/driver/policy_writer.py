"""Writing a run's best, last and numbered policies."""

import functools
import time
from pathlib import Path

from distrl.agents.registry import blank_model
from distrl.errors import InputError
from distrl.policies.policy_file import read_policy, save_policy
from distrl.roles.messages import RunStatus
from distrl.roles.weights import Follower, Store, Weights
from distrl.runtime.plan import Plan
from distrl.storage import files
from distrl.storage.filenames import BEST, LAST, SNAPSHOTS

SECONDS_BETWEEN_LAST_POLICIES = 10.0


def best_score(run_dir: Path) -> float | None:
    """That of the run's best policy, if an evaluation chose it.

    A file that cannot be read just now looks like a damaged one, which any policy would replace.
    """
    for _ in range(2):
        try:
            stored = files.read(run_dir / BEST, lambda file: read_policy(file, arrays=False))
        except InputError:
            try:
                files.read(run_dir / BEST, files.checksum)
            except files.MISSING:
                break
        else:
            score: float | None = stored.header.get("score")
            return score
    return None


class PolicyWriter:
    """It serves one learner's weights. What it fails to write, it tries again the next time."""

    def __init__(self, plan: Plan, run_dir: Path) -> None:
        self._plan, self._run_dir, self._model = plan, run_dir, blank_model(plan.agent)
        self._follower: Follower | None = None
        self._owed: dict[str, tuple[Weights, float | None]] = {}
        self._earlier_best = best_score(run_dir)
        """From before a resume or a rollback. Only a better policy replaces that one."""
        self._last_is_due = time.monotonic() + SECONDS_BETWEEN_LAST_POLICIES

    def write(self, status: RunStatus, store: Store, final: bool) -> None:
        started = time.monotonic()
        earlier, config = self._earlier_best, self._plan.config
        if status.best and (
            earlier is None or config.eval.sign * ((status.best_score or 0) - earlier) >= 0
        ):
            self._owed[BEST] = status.best, status.best_score
        for steps, weights in status.numbered.items():
            self._owed[f"{SNAPSHOTS}/{steps:012}.safetensors"] = weights, None
        last = status.latest if final or started >= self._last_is_due else None
        if last is not None:
            self._owed[LAST] = last, None
            # Training scores mix many weights with exploration, so they cannot pick a policy.
            if self._plan.evaluator is None and earlier is None:
                self._owed[BEST] = last, None
        self._follower = self._follower or Follower(self._model.receive, store)
        for name, (weights, score) in list(self._owed.items()):
            self._follower.follow(weights)
            policy = self._plan.agent, self._model, config.env, score, config.eval.env
            files.patiently(functools.partial(save_policy, self._run_dir / name, *policy))
            del self._owed[name]
        if last is not None:
            # A policy with large dictionaries is saved more seldom.
            pause = max(SECONDS_BETWEEN_LAST_POLICIES, 50 * (time.monotonic() - started))
            self._last_is_due = started + pause
