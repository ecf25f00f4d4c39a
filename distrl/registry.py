"""Finding an agent by its name, and reading a config that names one."""

import sys
from pathlib import Path
from typing import Any

import torch

from distrl.agent import Agent
from distrl.agent.acting import ActingModel
from distrl.agent.algorithm import AgentSpec
from distrl.agent.builder import Builder
from distrl.agent.checks import mistake
from distrl.agents import (
    Bc,
    Dqn,
    Iql,
    Iqn,
    Mfec,
    Naf,
    Nec,
    Ppo,
    PpoLagrangian,
    R2d2,
    Reinforce,
    Sac,
    Xqc,
)
from distrl.arrays import Array
from distrl.config import reader, usercode, yamltext
from distrl.config.edits import Saved
from distrl.config.entries import Overrides, Source
from distrl.config.settings import Config
from distrl.errors import InputError

BUILT_IN: dict[str, type[Agent]] = {
    "dqn": Dqn,
    "sac": Sac,
    "xqc": Xqc,
    "ppo": Ppo,
    "ppo-lagrangian": PpoLagrangian,
    "iqn": Iqn,
    "r2d2": R2d2,
    "naf": Naf,
    "mfec": Mfec,
    "nec": Nec,
    "reinforce": Reinforce,
    "bc": Bc,
    "iql": Iql,
}
OFFLINE = ("bc", "iql")
"""Those that learn from logs alone."""

AgentClass = type[Agent] | None
"""What a caller passed as `agent=`. It takes the place of the one that a config names."""


class Misfit(Exception):
    """Saved arrays are not those of this agent's model."""


def read_config(
    source: Source | None,
    overrides: Overrides = (),
    agent: AgentClass = None,
    saved: Saved | None = None,
    is_needed: bool = True,
) -> Config:
    name = None if agent is None else name_of(agent)

    def found(one: str) -> Any:
        return find(one, agent if one == name else None)

    return reader.read_config(source, overrides, BUILT_IN, found, name, saved, is_needed)


def read_saved(file: Path, name: str, agent: AgentClass) -> Config:
    """A run's own settings, for a resume whose agent is `name`. Its file may have moved."""
    saved = yamltext.read_file(file).value.get("agent", {}).get("name")
    if usercode.same_class(str(saved), name):
        return read_config(file, {"agent.name": name}, agent, is_needed=False)
    return read_config(file, is_needed=False)


def name_of(agent: type[Agent]) -> str:
    """Its `agent.name`."""
    built_in = [name for name, kind in BUILT_IN.items() if kind is _checked(agent, "agent=")]
    return built_in[0] if built_in else usercode.name_of(agent) or f"__main__:{agent.__name__}"


def find(name: str, agent: AgentClass = None) -> Any:
    """A built-in agent's class, or the user's, which it imports."""
    if agent is not None:
        return _checked(agent, "agent=")
    if ":" not in name:
        return BUILT_IN[name]
    place, attribute = usercode.split_name(name)
    if place == "__main__" and not hasattr(sys.modules[place], attribute):
        raise InputError(
            f"the agent {attribute} was defined in a script or notebook. In Python, pass its class "
            f"as agent=. To resume from a shell, set agent.name=file.py:{attribute}."
        )
    return _checked(usercode.load_callable(name, "agent.name"), "agent.name")


def build(
    spec: AgentSpec, agent: AgentClass = None, env_name: str = "the env", action_space: str = ""
) -> Builder:
    """That of the agent which the settings name, if it fits the env's actions."""
    name, actions = spec.settings.name, spec.codec.actions.kind
    if actions not in (kind := find(name, agent)).actions:
        needs = "a Box" if actions == "discrete" else "a discrete"
        basic = {k: one for k, one in BUILT_IN.items() if one.__base__ not in BUILT_IN.values()}
        fitting = [
            other for other, one in basic.items() if actions in one.actions and other not in OFFLINE
        ]
        remedy = f"Try {', '.join(fitting[:-1])} or {fitting[-1]}."
        raise InputError(
            f"{name} needs {needs} action space, and {env_name} has {action_space}. {remedy}"
        )
    return Builder(kind, spec)


def blank_model(builder: Builder) -> ActingModel:
    """One whose first weights do not matter. Making it leaves the caller's random state alone."""
    with torch.random.fork_rng(devices=[]):
        return builder.model()


def loaded_model(builder: Builder, arrays: dict[str, Array]) -> ActingModel:
    """Raises `Misfit` if the arrays do not fit."""
    model = blank_model(builder)
    try:
        model.load_state_dict(arrays)
    except (RuntimeError, LookupError, TypeError, ValueError) as error:
        raise Misfit(error) from None
    return model


def _checked(kind: Any, given_as: str) -> type[Agent]:
    if not (isinstance(kind, type) and issubclass(kind, Agent)):
        raise InputError(f"{given_as} is {kind!r:.80}. Give a subclass of distrl.agent.Agent.")
    if not (isinstance(kind.Settings, type) and issubclass(kind.Settings, Agent.Settings)):
        raise mistake(kind, "has Settings of another kind", "Derive them from Agent.Settings.")
    if not kind.actions or not set(kind.actions) <= {*Agent.actions, "factored"}:
        remedy = 'Give a tuple of "discrete", "continuous" and "factored", or some of them.'
        raise mistake(kind, f"has actions = {kind.actions!r}", remedy)
    return kind
