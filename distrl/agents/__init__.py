"""The algorithms. Nothing outside this package names one."""

import torch

from distrl.agents.contract import Agent, AgentSpec, Model
from distrl.agents.dqn import Dqn
from distrl.agents.episodic.mfec import Mfec
from distrl.agents.episodic.nec import Nec
from distrl.agents.naf import Naf
from distrl.agents.reinforce import Reinforce
from distrl.arrays import Array
from distrl.errors import InputError

AGENTS: dict[str, type[Agent]] = {
    "dqn": Dqn,
    "naf": Naf,
    "mfec": Mfec,
    "nec": Nec,
    "reinforce": Reinforce,
}
SETTINGS = {name: kind.Settings for name, kind in AGENTS.items()}


class Misfit(Exception):
    """Saved arrays are not those of this agent's model."""


def build(spec: AgentSpec, env_name: str = "the env", action_space: str = "") -> Agent:
    """The agent that the settings name, if it fits the env's actions."""
    name, actions = spec.settings.name, spec.codec.actions.kind
    if actions not in AGENTS[name].actions:
        needs = "a Box" if actions == "discrete" else "a discrete"
        fitting = [other for other, kind in AGENTS.items() if actions in kind.actions]
        remedy = f"Try {', '.join(fitting[:-1])} or {fitting[-1]}."
        raise InputError(
            f"{name} needs {needs} action space, and {env_name} has {action_space}. {remedy}"
        )
    return AGENTS[name](spec)


def blank_model(agent: Agent) -> Model:
    """One whose first weights do not matter. Making it leaves the caller's random state alone."""
    with torch.random.fork_rng(devices=[]):
        return agent.model()


def loaded_model(agent: Agent, arrays: dict[str, Array]) -> Model:
    """Raises `Misfit` if the arrays do not fit."""
    model = blank_model(agent)
    try:
        model.load_state_dict(arrays)
    except (RuntimeError, LookupError, TypeError, ValueError) as error:
        raise Misfit(error) from None
    return model
