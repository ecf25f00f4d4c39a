"""The `Builder` of an agent on `distrl.agent`."""

import copy
from typing import Any

import numpy as np
import torch

from distrl.agent import (
    Agent,
    AgentSpec,
    Episodes,
    PolicyModule,
    Position,
    Rollouts,
    Sequences,
    Transitions,
)
from distrl.agent.acting import Behaviour, PolicyModel
from distrl.agent.checks import call, mistake
from distrl.agent.trainer import ModuleTrainer
from distrl.config import usercode
from distrl.networks.devices import CPU
from distrl.replay.data_spec import DataSpec, rule_of


class ModuleBuilder:
    def __init__(self, kind: type[Agent], spec: AgentSpec) -> None:
        self.spec, self.agent = spec, call(kind, spec)
        match call(self.agent.data):
            case Transitions(int(n_step)) if n_step >= 1:
                self.data_spec = DataSpec(rule_of(spec.settings, n_step))
            case Episodes(int(steps), int(lag)) as rounds if steps >= 1 and lag >= 0:
                self.data_spec = DataSpec(rule_of(spec.settings), False, True, rounds)
            case Sequences(int(steps), int(burn_in), int(n)) as some if (
                min(steps, burn_in + 1, n) >= 1
            ):
                self.data_spec = DataSpec(rule_of(spec.settings, n), sequences=some)
            case Rollouts(int(steps), int(epochs), int(lag)) as one if (
                min(steps, epochs, lag + 1) >= 1
            ):
                self.data_spec = DataSpec(rule_of(spec.settings), False, True, one)
            case other:
                remedy = "Return Transitions, Sequences, Rollouts or Episodes, with counts from 1."
                raise mistake(self.agent.data, f"returned {other!r:.80}", remedy)
        self.why_eager = None
        if self.data_spec.whole_episodes:
            self.why_eager = "rounds of episodes differ in length"
        elif not kind.capturable:
            self.why_eager = f"{kind.__name__} does not set capturable = True"

    def __reduce__(self) -> tuple[Any, ...]:
        """Another node may find the user's file elsewhere, so its classes travel by name."""
        kind, (settings, *others) = type(self.agent), self.spec
        by_name = usercode.name_of(kind) is not None and ":" in settings.name
        return _rebuilt, (None if by_name else kind, self.spec.settings.model_dump(), others)

    def check_settings(self) -> None:
        call(self.agent.check_settings)

    def exploration_settings(self) -> set[str]:
        """Those that its `exploration` reads."""
        settings, read, agent = self.spec.settings, set[str](), copy.copy(self.agent)

        class Watched:
            def __getattr__(self, name: str) -> Any:
                read.add(name)
                return getattr(settings, name)

        agent.settings = Watched()
        call(agent.exploration, Position(0, 0, 0, 1))
        return read & type(settings).model_fields.keys()

    def with_spec(self, spec: AgentSpec) -> "ModuleBuilder":
        return ModuleBuilder(type(self.agent), spec)

    def model(self, device: torch.device = CPU, only_acts: bool = False) -> PolicyModel:
        policy = call(self.agent.make_policy, returns=PolicyModule)
        for name in policy.saved_only:
            if name not in dict(policy.named_children()):
                raise mistake(type(policy), f"has no submodule {name!r}", "Correct saved_only.")
            if only_acts:
                delattr(policy, name)
        return PolicyModel(policy, device, self.spec)

    def behaviour(self, model: PolicyModel, envs: int, rng: np.random.Generator) -> Behaviour:
        return Behaviour(self.agent, model, envs, rng, self.data_spec.sequences is not None)

    def trainer(self, model: PolicyModel, for_graph: bool = False) -> ModuleTrainer:
        return ModuleTrainer(self.agent, model, for_graph)


def _rebuilt(kind: Any, settings: dict[str, Any], others: list[Any]) -> ModuleBuilder:
    kind = kind or usercode.load_callable(settings["name"], "agent.name")
    return ModuleBuilder(kind, AgentSpec(kind.Settings.model_validate(settings), *others))
