"""An agent as the roles get it. It is made in the driver, and makes each process's own parts."""

import copy
from typing import Any

import numpy as np
import torch

from distrl import seeds
from distrl.agent import Agent, PolicyModule, Position
from distrl.agent.acting import ActingModel, Behaviour
from distrl.agent.algorithm import AgentSpec
from distrl.agent.checks import call, mistake
from distrl.agent.trainer import Trainer
from distrl.config import usercode
from distrl.errors import InputError
from distrl.networks.devices import CPU, torch_state
from distrl.replay.kinds.kind import Kind


class Builder:
    def __init__(self, kind: type[Agent], spec: AgentSpec) -> None:
        self.spec, self.agent = spec, call(kind, spec)
        self.data: Kind = call(self.agent.data)
        if not (isinstance(self.data, Kind) and self.data.is_valid):
            remedy = "Return Transitions, Sequences, Rollouts or Episodes, with counts from 1."
            remedy += " Their info is a list of keys."
            raise mistake(self.agent.data, f"returned {self.data!r:.80}", remedy)
        self.rule = self.data.rule(spec.settings)
        self.items = self.data.items(self.rule)
        unclaimed = None if kind.capturable else f"{kind.__name__} does not set capturable = True"
        self.why_eager = self.data.why_eager or unclaimed
        """Why no graph can hold its update, as a clause."""

    def __reduce__(self) -> tuple[Any, ...]:
        """Another node may find the user's file elsewhere, so its classes travel by name."""
        kind, (settings, *others) = type(self.agent), self.spec
        by_name = usercode.name_of(kind) is not None and ":" in settings.name
        return _rebuilt, (None if by_name else kind, self.spec.settings.model_dump(), others)

    def check_settings(self) -> None:
        call(self.agent.check_settings)
        if self.spec.codec.privileged.parts and not self.has_critic():
            raise InputError(
                f"env.privileged is for critics, and {self.spec.settings.name} has none apart from "
                "its policy. Use ppo, sac or xqc, or make a critic with agent.network in the "
                "learner."
            )

    def has_critic(self) -> bool:
        """Whether anything that it makes would see privileged parts."""
        with torch_state(threads=1, seed=0):
            self.trainer(self.model(), for_graph=True)
        return bool(self.agent._has_critic)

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

    def with_spec(self, spec: AgentSpec) -> "Builder":
        return Builder(type(self.agent), spec)

    def model(self, device: torch.device = CPU, only_acts: bool = False) -> ActingModel:
        policy = call(self.agent.make_policy, returns=PolicyModule)
        for name in policy.saved_only:
            if name not in dict(policy.named_children()):
                raise mistake(type(policy), f"has no submodule {name!r}", "Correct saved_only.")
            if only_acts:
                delattr(policy, name)
        return ActingModel(policy, device, self.spec, self.data.is_scaled)

    def behaviour(self, model: ActingModel, envs: int, rng: np.random.Generator) -> Behaviour:
        return Behaviour(self.agent, model, envs, seeds.draw_seed(rng), self.data.records_state)

    def trainer(self, model: ActingModel, for_graph: bool = False) -> Trainer:
        return Trainer(self.agent, self.data, model, for_graph)


def _rebuilt(kind: Any, settings: dict[str, Any], others: list[Any]) -> Builder:
    kind = kind or usercode.load_callable(settings["name"], "agent.name")
    return Builder(kind, AgentSpec(kind.Settings.model_validate(settings), *others))
