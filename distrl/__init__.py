"""Distributed actor-learner reinforcement learning.

What is public is what this module, `distrl.agent`, `distrl.agents` and `distrl.simulators` export.
"""

import importlib
from typing import TYPE_CHECKING, Any

from distrl.errors import DistrlError, InputError, RunError
from distrl.version import __version__ as __version__

if TYPE_CHECKING:
    from distrl.experiments.estimation import estimate
    from distrl.experiments.run import Run, load_run
    from distrl.policies.episode import PolicyEpisode
    from distrl.policies.evaluation import EvalResult, evaluate
    from distrl.policies.policy import Policy, load_policy
    from distrl.roles.estimate import Estimate
    from distrl.runtime.driver.callbacks import EvalEvent
    from distrl.training import resume, train

__all__ = [
    "DistrlError",
    "Estimate",
    "EvalEvent",
    "EvalResult",
    "InputError",
    "Policy",
    "PolicyEpisode",
    "Run",
    "RunError",
    "estimate",
    "evaluate",
    "load_policy",
    "load_run",
    "resume",
    "train",
]

# Each is imported at first use: torch takes seconds, and `--help` and the shards do without it.
_HOMES = {
    "Estimate": "roles.estimate",
    "estimate": "experiments.estimation",
    "EvalEvent": "runtime.driver.callbacks",
    "PolicyEpisode": "policies.episode",
    "EvalResult": "policies.evaluation",
    "Policy": "policies.policy",
    "evaluate": "policies.evaluation",
    "load_policy": "policies.policy",
    "Run": "experiments.run",
    "load_run": "experiments.run",
    "resume": "training",
    "train": "training",
}


def __getattr__(name: str) -> Any:
    if name in ("agent", "agents", "simulators"):
        return importlib.import_module(f"distrl.{name}")
    if name not in _HOMES:
        raise AttributeError(f"module 'distrl' has no attribute {name!r}")
    return getattr(importlib.import_module(f"distrl.{_HOMES[name]}"), name)


def __dir__() -> list[str]:
    return __all__
