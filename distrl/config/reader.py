"""Merging entries into validated settings."""

import copy
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from pydantic import ValidationError

from distrl.config import entries, usercode
from distrl.config.entries import SECTIONS, Entries, Entry, Overrides, Source
from distrl.config.explain import explain
from distrl.config.settings import AgentSettings, Config
from distrl.config.values import Section
from distrl.errors import InputError, did_you_mean

AgentKinds = Mapping[str, type[AgentSettings]]
_NAME = ("agent", "name")


def read_config(source: Source, overrides: Overrides, agents: AgentKinds) -> Config:
    """The settings of a preset or file, with `overrides` on top."""
    layers = [*entries.file_layers(entries.find(source)), entries.override_layer(overrides)]
    name, given = _agent_name(layers, agents), _merge(layers, agents)
    tree: dict[str, Any] = {"agent": {}}
    for entry in given:
        _place(tree, entry, {**SECTIONS, "agent": agents[name]})
    try:
        tree["agent"] = agents[name].model_validate({**tree["agent"], "name": name})
    except ValidationError as error:
        raise InputError(explain(error, ("agent",), given, name, agents)) from None
    try:
        return Config.model_validate(tree)
    except ValidationError as error:
        raise InputError(explain(error, (), given, name, agents)) from None


def _agent_name(layers: list[Entries], agents: AgentKinds) -> str:
    named = [entry for layer in layers for entry in layer if entry.key == _NAME]
    choices = ", ".join(agents)
    if not named:
        first = next(iter(agents))
        raise InputError(
            f"the config names no agent. Start it with `extends: {first}`, "
            f"or set agent.name to one of: {choices}."
        )
    for entry in named:
        if str(entry.value).lower() not in agents:
            hint = did_you_mean(str(entry.value), agents) or f" The agents are: {choices}."
            raise InputError(f"agent.name: {entry.value} is not an agent ({entry.where}).{hint}")
    return str(named[-1].value).lower()


def _merge(layers: list[Entries], agents: AgentKinds) -> list[Entry]:
    """The entries in the order in which they apply, less those that a later layer outdates."""
    merged: list[Entry] = []
    agent = AgentSettings
    for layer in layers:
        for entry in layer:
            if entry.key == _NAME and agents[str(entry.value).lower()] is not agent:
                # What was inherited for another agent does not carry over.
                if agent is not AgentSettings:
                    merged = [kept for kept in merged if kept.key[0] != "agent"]
                agent = agents[str(entry.value).lower()]
        for entry in layer:
            if entry.key[0] == "agent" and entry.key[-1] in agent.alternatives and entry.value:
                merged += [
                    Entry(("agent", other), None, entry.where, entry.folder)
                    for other in agent.alternatives
                ]
        merged += layer
    return merged


def _place(tree: dict[str, Any], entry: Entry, sections: dict[str, type[Section]]) -> None:
    *parents, name = entry.key
    if not parents and name in sections:
        example = next(iter(sections[name].model_fields))
        raise InputError(
            f"{name} is a group of settings, not one ({entry.where}). "
            f"Set one of them, such as {name}.{example}."
        )
    node = tree
    for depth, parent in enumerate(parents):
        if depth == 1 and parent not in node and parents[0] in sections:
            # `replay.beta.end=0.8` changes one part of the default.
            field = sections[parents[0]].model_fields.get(parent)
            if field and isinstance(field.default, Section) and hasattr(field.default, name):
                node[parent] = field.default.model_dump()
        if not isinstance(node.get(parent), dict):
            node[parent] = {}
        node = node[parent]
    node[name] = _with_absolute_files(entry)


def _with_absolute_files(entry: Entry) -> Any:
    """Files of code are found from any folder, by every process and by later commands."""

    def anchor(value: Any) -> Any:
        if isinstance(value, str):
            return usercode.anchored(value, entry.folder)
        if isinstance(value, list):
            return [anchor(item) for item in value]
        if isinstance(value, dict):
            return {anchor(name): arguments for name, arguments in value.items()}
        return value

    names_file = entry.key in (("init_from",), ("replay", "prefill"))
    if names_file and isinstance(entry.value, str) and not entries.is_url(entry.value):
        place = Path(entry.value).expanduser()
        return str((entry.folder / place if (entry.folder / place).exists() else place).absolute())
    names_code = entry.key in (("env", "id"), ("env", "wrappers"), ("network", "encoder"))
    return copy.deepcopy(anchor(entry.value) if names_code else entry.value)
