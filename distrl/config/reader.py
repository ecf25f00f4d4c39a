"""Merging entries into validated settings."""

import contextlib
import copy
import dataclasses
from collections.abc import Callable, Iterator, Mapping
from pathlib import Path
from typing import Any

from pydantic import ValidationError

from distrl.config import entries, usercode
from distrl.config.entries import SECTIONS, Entries, Entry, Overrides, Source
from distrl.config.explain import explain
from distrl.config.settings import AgentSettings, Config, EnvSettings
from distrl.config.values import Section
from distrl.errors import InputError, did_you_mean, first_line

_NAME = ("agent", "name")


def read_config(
    source: Source,
    overrides: Overrides,
    built_in: Mapping[str, Any],
    find: Callable[[str], Any],
    agent: str | None = None,
) -> Config:
    """The settings of a preset, a file or an agent, with `overrides` on top.

    `find` gives an agent's class by its name. `agent` replaces the name that they give.
    """
    last = entries.override_layer(overrides)
    last += [Entry(_NAME, agent, "agent=", Path())] if agent else []
    if entries.names_agent(source):
        first = Entry(_NAME, str(source), "the config", Path())
        name = _agent_name(first, built_in)
        *layers, own = entries.agent_layers(find(name).preset, str(source))
        layers.append([first, *own])
    else:
        with _following(f"{source}, or its `extends`,"):
            layers = entries.file_layers(entries.find(source))
    named = [entry for layer in (*layers, last) for entry in layer if entry.key == _NAME]
    if not named:
        raise InputError(
            f"the config names no agent. Start it with `extends: {next(iter(built_in))}`, "
            f"or set agent.name to one of: {', '.join(built_in)}."
        )
    name = _agent_name(named[-1], built_in)

    def kind_of(entry: Entry) -> Any:
        own = _agent_name(entry, built_in)
        return find(name if usercode.same_class(own, name) else own)

    given = _merge([*layers, last], kind_of)
    agents = {other: kind.Settings for other, kind in {**built_in, name: find(name)}.items()}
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


def changed_env(settings: EnvSettings, overrides: Overrides) -> tuple[EnvSettings, set[str]]:
    """With `env.*` or `eval.env.*` on top. Also gives the names of the settings that were given."""
    tree, given = {"env": settings.model_dump()}, []
    for entry in entries.override_layer(overrides):
        key = entry.key[entry.key[:2] == ("eval", "env") :]
        if key[0] != "env":
            raise InputError(
                f"{'.'.join(key)} cannot change in an evaluation. Give env.KEY=VALUE, such as "
                "env.kwargs.size=9."
            )
        given.append(dataclasses.replace(entry, key=key))
        _place(tree, given[-1], SECTIONS)
    try:
        return EnvSettings.model_validate(tree["env"]), {entry.key[1] for entry in given}
    except ValidationError as error:
        raise InputError(explain(error, ("env",), given, "", {"": AgentSettings})) from None


def _agent_name(entry: Entry, built_in: Mapping[str, Any]) -> str:
    name = str(entry.value)
    if name.lower() in built_in:
        return name.lower()
    if name.endswith(".py"):
        raise InputError(f"{name} is a file ({entry.where}). Name the agent too: {name}:Class.")
    if ":" not in name:
        choices = f" The agents are: {', '.join(built_in)}; or your own, as file.py:Class."
        hint = did_you_mean(name, built_in) or choices
        raise InputError(f"agent.name: {name} is not an agent ({entry.where}).{hint}")
    with _following(f"agent.name ({entry.where})"):
        return usercode.anchored(name, entry.folder)


@contextlib.contextmanager
def _following(what: str) -> Iterator[None]:
    """A path may be too long, hold a null, or begin with the `~` of no user."""
    try:
        yield
    except InputError:
        raise
    except (OSError, RuntimeError, ValueError) as error:
        raise InputError(
            f"{what} names a path that cannot be followed ({first_line(error)}). Correct it."
        ) from None


def _merge(layers: list[Entries], kind_of: Callable[[Entry], Any]) -> list[Entry]:
    """The entries in the order in which they apply, less those that a later layer outdates."""
    merged: list[Entry] = []
    kind: Any = object
    for layer in layers:
        for entry in layer:
            if entry.key == _NAME:
                # What was inherited for another agent carries over only to a subclass of that one.
                if not issubclass(new := kind_of(entry), kind):
                    merged = [kept for kept in merged if kept.key[0] != "agent"]
                kind = new
        agent = getattr(kind, "Settings", AgentSettings)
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
    with _following(f"{'.'.join(entry.key)} ({entry.where})"):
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
    key = entry.key[entry.key[:2] == ("eval", "env") :]
    names_code = key in (("env", "id"), ("env", "wrappers"), ("network", "encoder"))
    return copy.deepcopy(anchor(entry.value) if names_code else entry.value)
