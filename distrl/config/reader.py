"""Merging entries into validated settings."""

import contextlib
import copy
import dataclasses
from collections.abc import Callable, Iterator, Mapping
from pathlib import Path
from typing import Any, TypeVar

from pydantic import ValidationError

from distrl.config import edits, entries, references, usercode, yamltext
from distrl.config.data import IN_PYTHON, MINARI
from distrl.config.entries import SECTIONS, Entries, Entry, Overrides, Source
from distrl.config.explain import explain
from distrl.config.players import PlayerSettings
from distrl.config.settings import AgentSettings, Config, EnvSettings, Origin
from distrl.config.values import Section
from distrl.errors import InputError, did_you_mean, first_line
from distrl.redaction import leaves, masked

S = TypeVar("S", bound=Section)
_NAME = ("agent", "name")
SCORING = ("metric", "mode", "missing", "cases", "baseline", "opponent", "at_most")
"""The settings of `eval` that a policy's file keeps, for `distrl eval`."""


def read_config(
    source: Source | None,
    overrides: Overrides,
    built_in: Mapping[str, Any],
    find: Callable[[str], Any],
    agent: str | None = None,
    saved: edits.Saved | None = None,
    is_needed: bool = True,
) -> Config:
    """The settings of a preset, a file or an agent, with `overrides` on top.

    `find` gives an agent's class by its name. `agent` replaces the name that they give. With a
    run's `saved` settings, only what has changed in `source` since that run read it applies.
    Settings that are not `is_needed` for training may lack their secrets and variables.
    """
    last = entries.override_layer(overrides)
    last += [Entry(_NAME, agent, "agent=", Path())] if agent else []
    layers = [] if source is None else _layers(source, built_in, find)
    own = edits.by_setting([entry for layer in layers for entry in layer])
    record = None if source is None else edits.record_of(own, _with_absolute_files)
    if saved is not None:
        layers = edits.resumed(saved, own, record)
    layers = [list(map(_with_variables, layer)) for layer in (*layers, last)]
    named = [entry for layer in layers for entry in layer if entry.key == _NAME]
    if not named:
        raise InputError(
            f"the config names no agent. Start it with `extends: {next(iter(built_in))}`, "
            f"or set agent.name to one of: {', '.join(built_in)}."
        )
    references.require_whole(named[-1].value, "agent.name")
    name = _agent_name(named[-1], built_in)

    def kind_of(entry: Entry) -> Any:
        own = _agent_name(entry, built_in)
        return find(name if usercode.same_class(own, name) else own)

    given = _merge(layers, kind_of)
    agents = {other: kind.Settings for other, kind in {**built_in, name: find(name)}.items()}
    tree: dict[str, Any] = {"agent": {}}
    for entry in given:
        _place(tree, entry, {**SECTIONS, "agent": agents[name]})
    if is_needed:  # A run that has a checkpoint does without its `init_from`.
        references.require_whole({key: one for key, one in tree.items() if key != "init_from"})
    config = _validated(tree, given, name, agents)
    masked(config.model_dump(mode="json"), config.env.not_secret)
    users = frozenset(".".join(edits.setting_of(one.key)) for one in given if not one.preset)
    config._origin = Origin(_variables(given, config), users, record)
    return config


def changed_env(
    settings: EnvSettings, overrides: Overrides, scoring: dict[str, Any] | None = None
) -> tuple[EnvSettings, set[str]]:
    """With `env.*` or `eval.env.*` on top. Also gives the names of the settings that were given,
    and `kwargs.NAME` for each argument.

    With `scoring`, the `eval` settings that are `SCORING` may be given too, and so may
    `players.teams`. They are written there.
    """
    tree, given = {"env": settings.model_dump(), "eval": scoring, "players": {}}, []
    for entry in entries.override_layer(overrides):
        key = entry.key[entry.key[:2] == ("eval", "env") :]
        if key == ("players", "teams") and scoring is not None:
            given.append(entry)
            _place(tree, entry, SECTIONS)
            continue
        if key[0] != "env" and (scoring is None or key[:2] not in [("eval", k) for k in SCORING]):
            raise InputError(
                f"{'.'.join(key)} cannot change in an evaluation. Give env.KEY=VALUE, such as "
                "env.kwargs.size=9."
            )
        given.append(_with_variables(dataclasses.replace(entry, key=key)))
        references.require_whole(given[-1].value, ".".join(key))
        _place(tree, given[-1], SECTIONS)
    for name in ("players", "eval", "env"):
        try:
            found: Any = SECTIONS[name].model_validate(tree[name] or {})
        except ValidationError as error:
            raise InputError(explain(error, (name,), given, "", {"": AgentSettings})) from None
    if scoring is not None and (teams := PlayerSettings(**tree["players"] or {}).teams) != "auto":
        scoring["teams"] = teams
    named = {f"kwargs.{name}" for entry in given for name in _arguments_in(entry)}
    return found, {entry.key[1] for entry in given} | named


def changed_section(settings: S, name: str, overrides: Overrides) -> S:
    """With `overrides` of that group alone on top."""
    tree, given = {name: settings.model_dump()}, entries.override_layer(overrides)
    for entry in given:
        if entry.key[0] != name:
            raise InputError(f"{'.'.join(entry.key)} cannot change here. Give {name}.KEY=VALUE.")
        _place(tree, entry, SECTIONS)
    try:
        return settings.model_validate(tree[name])
    except ValidationError as error:
        raise InputError(explain(error, (name,), given, "", {"": AgentSettings})) from None


def _arguments_in(entry: Entry) -> list[str]:
    if entry.key[:2] != ("env", "kwargs"):
        return []
    return list(entry.key[2:3] or (entry.value if isinstance(entry.value, dict) else ()))


def _layers(
    source: Source, built_in: Mapping[str, Any], find: Callable[[str], Any]
) -> list[Entries]:
    if not entries.names_agent(source):
        with _following(f"{source}, or its `extends`,"):
            return entries.file_layers(entries.find(source))
    first = Entry(_NAME, str(source), "the config", Path())
    *layers, own = entries.agent_layers(find(_agent_name(first, built_in)).preset, str(source))
    return [*layers, [first, *own]]


def _with_variables(entry: Entry) -> Entry:
    value = references.with_variables(entry.value)
    return dataclasses.replace(entry, value=value, written=entry.value)


def _variables(given: Entries, config: Config) -> dict[str, tuple[Any, str]]:
    texts: dict[str, str] = {}
    for entry in given:
        key = ".".join(entry.key)
        texts = {path: one for path, one in texts.items() if not f"{path}.".startswith(f"{key}.")}
        anchored = _with_absolute_files(dataclasses.replace(entry, value=entry.written))
        texts |= references.variables_in(anchored, key)
    values = leaves(config.plain())
    return {path: (values[path], text) for path, text in texts.items() if path in values}


def _validated(tree: dict[str, Any], given: Entries, name: str, agents: dict[str, Any]) -> Config:
    try:
        tree["agent"] = agents[name].model_validate({**tree["agent"], "name": name})
    except ValidationError as error:
        raise InputError(explain(error, ("agent",), given, name, agents)) from None
    try:
        return Config.model_validate(tree)
    except ValidationError as error:
        raise InputError(explain(error, (), given, name, agents)) from None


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
                    Entry(("agent", other), None, entry.where, entry.folder, entry.preset)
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
    with _following(f"{'.'.join(entry.key)} ({entry.where})"):
        return _anchored(entry)


def _anchored(entry: Entry) -> Any:
    def anchor(value: Any) -> Any:
        if isinstance(value, str) and references.is_whole(value):
            return usercode.anchored(value, entry.folder)
        if isinstance(value, list):
            return [anchor(item) for item in value]
        if isinstance(value, dict):
            return {anchor(name): arguments for name, arguments in value.items()}
        return value

    def file(value: Any) -> Any:
        if not isinstance(value, str) or not references.is_whole(value) or entries.is_url(value):
            return value
        place = Path(value).expanduser()
        return str((entry.folder / place if _finds(entry.folder / place) else place).absolute())

    def player(value: Any) -> Any:
        if isinstance(value, dict):
            return {player(name): share for name, share in value.items()}
        if entry.key[-1] != "baseline" and str(value).lower() in ("self", "random"):
            return value.lower()
        return anchor(value) if entries.names_agent(value) else file(value)

    if entry.key in (("eval", "baseline"), ("eval", "opponent"), ("players", "opponents")):
        return player(entry.value)
    if entry.key == ("eval", "cases") and (found := file(entry.value)) is not entry.value:
        return _cases_in(Path(found))
    if entry.key in (("init_from",), ("replay", "prefill"), ("data", "path")):
        is_file = not str(entry.value).startswith((MINARI, IN_PYTHON))
        return file(entry.value) if is_file else entry.value
    key = entry.key[entry.key[:2] == ("eval", "env") :]
    names_code = key in (("env", "id"), ("env", "wrappers"), ("network", "encoder"), _NAME)
    return copy.deepcopy(anchor(entry.value) if names_code else entry.value)


def _finds(pattern: Path) -> bool:
    return pattern.exists() or ("*" in pattern.name and any(pattern.parent.glob(pattern.name)))


def _cases_in(file: Path) -> list[Any]:
    """They take the place of the file's name, so that a run keeps the cases that it had."""
    cases = yamltext.read_file(file).value
    if not (isinstance(cases, list) and cases and all(isinstance(one, dict) for one in cases)):
        raise InputError(
            f"eval.cases: {file} should hold a list of options for reset, in YAML or JSON, such as "
            "[{day: 1}, {day: 2}]."
        )
    return cases
