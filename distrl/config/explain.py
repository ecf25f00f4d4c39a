"""Formatting a validation error so that it names the key, the line and the remedy."""

import json
import re
from collections.abc import Mapping

from pydantic import ValidationError
from pydantic_core import ErrorDetails

from distrl.config.entries import SECTIONS, Entry
from distrl.config.settings import AgentSettings, Config, EvalEnvSettings
from distrl.config.values import Conflict
from distrl.config.yamltext import KeyPath
from distrl.errors import did_you_mean
from distrl.redaction import masked

_EXPECTED = {
    "float_parsing": "be a number",
    "float_type": "be a number",
    "int_parsing": "be a whole number",
    "int_type": "be a whole number",
    "int_from_float": "be a whole number",
    "bool_parsing": "be true or false",
    "bool_type": "be true or false",
    "list_type": "be a list in brackets",
    "tuple_type": "be a list in brackets",
    "dict_type": "be a mapping: {name: value}",
    "string_type": "be text (put it in quotes)",
    "invalid-json-value": "hold only numbers, text, lists and mappings",
}


def explain(
    error: ValidationError,
    prefix: KeyPath,
    given: list[Entry],
    agent: str,
    agents: Mapping[str, type[AgentSettings]],
) -> str:
    """The first fault in `error`, whose locations lie under `prefix`."""
    # A misspelt key often causes the other faults, so it goes first.
    faults = sorted(error.errors(), key=lambda fault: fault["type"] != "extra_forbidden")
    first, path = faults[0], _path(faults[0], prefix)
    cause = first.get("ctx", {}).get("error")
    if isinstance(cause, Conflict):
        keys = [(*path, *key.split(".")) for key in cause.keys]
        what, _, remedy = str(cause).partition(". ")
        return f"{what}{_where(given, *keys)}. {remedy}"
    if not path:  # Pydantic gives no location for a name that is not valid Unicode.
        broken = next((one for one in given if not one.key[0].isprintable()), given[-1])
        return f"{broken.key[0]!a} is not a setting ({broken.where}). Remove it."
    key = path[: 3 if path[:2] == ("eval", "env") else 2 if path[0] in SECTIONS else 1]
    entry = _entry(given, path) or _entry(given, key)
    where = f" ({entry.where})" if entry else ""
    if first["type"] == "extra_forbidden" and len(path) == len(key):
        return _unknown(entry.key if entry else key, where, agent, agents)
    expected = [_expected(fault) for fault in faults if _path(fault, prefix)[: len(key)] == key]
    name, value = (entry.key, entry.value) if entry else (key, first["input"])
    safe = masked(value, path=".".join(name))[0]
    shown = json.dumps(safe, ensure_ascii=False, default=repr, skipkeys=True).strip('"')[:80]
    wanted = ", or ".join(dict.fromkeys(expected))
    return f"{'.'.join(name)} is {shown}{where}, but should {wanted}.{_hint(value, wanted)}"


def _path(fault: ErrorDetails, prefix: KeyPath) -> KeyPath:
    """The fault's location, without the labels that pydantic gives to a union's members."""
    return (*prefix, *(str(part) for part in fault["loc"] if not str(part).startswith("<")))


def _entry(given: list[Entry], path: KeyPath) -> Entry | None:
    """The latest entry that gave a value at, above or below `path`."""
    for entry in reversed(given):
        shared = min(len(entry.key), len(path))
        if entry.key[:shared] == path[:shared]:
            return entry
    return None


def _where(given: list[Entry], *keys: KeyPath) -> str:
    places = dict.fromkeys(entry.where for key in keys if (entry := _entry(given, key)))
    return f" ({'; '.join(places)})" if places else ""


def _expected(fault: ErrorDetails) -> str:
    last = fault["loc"][-1]
    if fault["type"] == "extra_forbidden":
        return f"not have `{last}`"
    if fault["type"] == "missing":
        return f"have `{last}`" if isinstance(last, str) else "have more items"
    if fault["type"] == "too_long":
        return f"have {fault['ctx']['max_length']} items"
    return _EXPECTED.get(fault["type"]) or fault["msg"].partition("should ")[2] or fault["msg"]


def _hint(value: object, wanted: str) -> str:
    if not isinstance(value, str) or not re.fullmatch(r"-?\d+(, ?\d+)+", value):
        return ""
    if "list" in wanted:
        return f" Write [{value}]."
    return f" Write {value.replace(',', '' if 'whole' in wanted else '.')}, without a comma."


def _unknown(
    key: KeyPath, where: str, agent: str, agents: Mapping[str, type[AgentSettings]]
) -> str:
    name = ".".join(key)
    if key[0] == "agent" and (
        owners := [other for other, kind in agents.items() if key[1] in kind.model_fields]
    ):
        return (
            f"{name} is a setting of {' and '.join(owners)}, not of {agent}{where}. "
            "Remove it, or change agent.name."
        )
    sections = {**SECTIONS, "agent": agents[agent]}
    known = [f"{group}.{field}" for group, kind in sections.items() for field in kind.model_fields]
    known += [*Config.model_fields, *(f"eval.env.{one}" for one in EvalEnvSettings.model_fields)]
    moved = [other for other in known if other.split(".")[-1] == key[-1].lower()]
    if moved := [other for other in moved if not other.startswith("eval.env") or key[0] == "eval"]:
        hint = f" Did you mean {' or '.join(moved)}?"
    else:
        hint = did_you_mean(name, [*known, "extends"]) or " `distrl check --json` lists them all."
    return f"{name} is not a setting{where}.{hint}"
