"""Calling the functions that a user gave to `train`."""

import copy
import json
import math
from collections.abc import Callable
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from distrl.arrays import under
from distrl.config.reader import SCORING
from distrl.envs.stepping.calls import lacks_attribute
from distrl.errors import InputError, warn
from distrl.policies.policy import Policy
from distrl.registry import blank_model
from distrl.roles.messages import Assignment, Evaluated, RunStatus
from distrl.roles.weights import Store, WeightsReceiver
from distrl.runtime import signals
from distrl.runtime.plan import Plan
from distrl.storage.directory import Summary

SLOW_SECONDS = 2.0


@dataclass(frozen=True)
class EvalEvent:
    """One evaluation, as `on_eval` gets it."""

    env_steps: int
    """The multiple of `eval.every_steps` at which the evaluation was due."""
    score: float
    """The mean of `eval.metric`. It is NaN until an episode's `info` has held that."""
    info: dict[str, float]
    """The mean of each number in the episodes' `info`."""
    metrics: dict[str, float]
    """The latest value of each of the run's metrics."""
    policy: Policy
    """The policy that was evaluated."""
    run_path: Path
    """The run's directory."""
    _attributes: dict[str, Assignment] = field(repr=False)
    _known: frozenset[str] | None = field(repr=False)

    def set_env_attr(self, name: str, value: Any) -> None:
        """Sets an attribute of every training env. It stays set after a restart or a resume."""
        if self._known is not None and name not in self._known:
            raise lacks_attribute(name)
        try:
            plain = json.loads(json.dumps(value, default=_scalar))
        except (TypeError, ValueError):
            raise InputError(
                f"set_env_attr got a {type(value).__name__} for {name}. It is saved with the run, "
                "so give numbers, text, lists or mappings."
            ) from None
        if not _has_text_keys(value):
            raise InputError(
                f"set_env_attr got a mapping for {name} with a key that is not text. It is saved "
                "with the run as JSON, so use text for the keys."
            )
        times = self._attributes[name].times if name in self._attributes else 0
        self._attributes[name] = Assignment(plain, times + 1)


Callback = Callable[[Summary], Any]
OnEval = Callable[[EvalEvent], Any]


class _Abandoned(BaseException):
    """Raised inside a call that is no longer waited for."""


class Callbacks:
    def __init__(self, callback: Callback | None = None, on_eval: OnEval | None = None) -> None:
        self._callback, self.on_eval, self._metrics = callback, on_eval, dict[str, float]()
        self.env_attributes: dict[str, Assignment] = {}
        self.answered_steps = 0
        """Those of the latest event. A rollback repeats evaluations, but no event."""
        self.has_stopped = False
        self.raised: BaseException | None = None
        """A tuner's way to stop a trial. It is raised again once the run is saved."""
        self.is_hurried = False
        """Whether the run is to stop at once. A call that then goes on for long is abandoned."""
        self.on_slow_call: Callable[[str], None] = lambda _: None

    def summarized(self, summary: Summary) -> None:
        if self._callback is not None and self.raised is None:
            self._call("callback", self._callback, summary)

    def evaluated(self, status: RunStatus, store: Store, plan: Plan, path: Path) -> None:
        self._metrics |= {one.name: one.value for one in status.metrics}
        for one in status.evaluated:
            if self.on_eval and one.job.env_steps > self.answered_steps and not self.has_stopped:
                self._call("on_eval", self.on_eval, self._event(one, store, plan, path))
                self.answered_steps = one.job.env_steps

    def _event(self, one: Evaluated, store: Store, plan: Plan, path: Path) -> EvalEvent:
        WeightsReceiver((model := blank_model(plan.agent)).receive, store).follow(one.job.weights)
        model.load_state_dict(copy.deepcopy(model.state_dict()))  # Ray's arrays die with the run.
        factory = plan.env.recipe.source.factory
        env = plan.config.env.model_copy(update={"cutoff_steps": one.job.cutoff_steps})
        header = {"eval": plan.config.eval.model_dump(include=set(SCORING))}
        others = factory, True, plan.config.eval.env, one.samples
        policy = Policy(plan.agent, model, env, *others, header=header)
        means = under("eval", one.metrics)
        info = {name: value for name, value in means.items() if name not in ("score", "length")}
        score, metrics = means.get(plan.config.eval.metric, math.nan), self._metrics | one.metrics
        return EvalEvent(
            one.job.env_steps,
            score,
            info,
            metrics,
            policy,
            path,
            self.env_attributes,
            plan.env.attributes,
        )

    def _call(self, name: str, function: Callable[[Any], Any], argument: Any) -> None:
        def is_given_up() -> _Abandoned | None:
            self.on_slow_call(name)
            return _Abandoned() if self.is_hurried else None

        try:
            with signals.interrupted_by(SLOW_SECONDS, is_given_up):
                answer = function(argument)
        except _Abandoned:
            warn(f"{name} had not returned, so the run ends without it.")
            self._callback = self.on_eval = answer = None
        except BaseException as error:
            # Optuna raises `TrialPruned`, and Ray Tune `SystemExit`.
            if not {"TrialPruned", "SystemExit"} & {one.__name__ for one in type(error).__mro__}:
                self.on_eval = None
                raise
            answer, self.raised = False, error
        self.has_stopped |= answer is not None and not answer


def _has_text_keys(value: Any) -> bool:
    if isinstance(value, dict):
        return all(isinstance(key, str) and _has_text_keys(one) for key, one in value.items())
    return not isinstance(value, list | tuple) or all(map(_has_text_keys, value))


def _scalar(value: Any) -> Any:
    if getattr(value, "ndim", None) != 0:
        raise TypeError
    return value.item()
