"""The built-in agents' updates without autograd, for plain networks on a CPU.

They repeat the agents' own code, so they stand in for it only where none of that is replaced.
"""

import inspect
from collections.abc import Callable
from typing import Any

from distrl.agent.trainer import Trainer, Work
from distrl.agents.dqn import Dqn
from distrl.agents.fused import q_learning, sac
from distrl.agents.naf import Naf
from distrl.agents.sac import Sac

_MAKERS: dict[type, Callable[[Any, Any], list[Work] | None]] = {
    Dqn: q_learning.work,
    Naf: q_learning.work,
    Sac: sac.work,
}


def fuse(trainer: Trainer) -> None:
    agent = trainer.agent
    for kind, make in _MAKERS.items():
        if isinstance(agent, kind) and _methods(type(agent), kind) == _ORIGINALS[kind]:
            trainer.work = make(agent, trainer.module) or trainer.work


def _methods(kind: type, built_in: type) -> list[object]:
    """Those of the built-in agent that bear on an update, as `kind` has them, and its module's."""
    names = [name for name, _ in inspect.getmembers(built_in, inspect.isfunction)]
    found = [getattr(kind, name) for name in names if name != "exploration"]
    for member in vars(inspect.getmodule(built_in)).values():
        found += filter(
            inspect.isfunction, vars(member).values() if inspect.isclass(member) else [member]
        )
    return found


_ORIGINALS = {kind: _methods(kind, kind) for kind in _MAKERS}
