"""A run at a URL may use only the code and the environment variables that the caller names."""

from pathlib import Path
from typing import Any

from distrl.config import references, usercode, yamltext
from distrl.config.settings import Config, EnvSettings, dotted
from distrl.envs.source import names_code
from distrl.errors import InputError
from distrl.redaction import leaves

_KEYS = (
    "env.id",
    "env.wrappers",
    "eval.env.id",
    "eval.env.wrappers",
    "eval.baseline",
    "eval.opponent",
    "players.opponents",
    "network.encoder",
    "agent.name",
)


def vouch(file: Path, own: dict[str, Any]) -> list[str]:
    """The settings of a run that have to be the caller's, by dotted path. It imports nothing.

    `own` are the caller's. They must name the same classes, wherever those lie here.
    """
    tree = yamltext.read_file(file).value
    if not isinstance(tree, dict) or not _is_as_written(tree):
        raise InputError(f"this run's {file.name} is not as distrl writes it. Restore it.")
    saved, given, variables = dotted(tree), leaves(own), references.variables_in(tree)
    code = {key: names for key in _KEYS if (names := _code_in(key, saved.get(key)))}
    for key, names in code.items():
        mine = _code_in(key, own.get(key))
        if not all(
            any(one == other or usercode.same_class(one, other) for other in mine) for one in names
        ):
            raise _untrusted(f"import {', '.join(names)}, which runs that code", key)
    for key in ("env.kwargs", "eval.env.kwargs"):
        if isinstance(saved.get(key), dict) and (command := saved[key].get("command")) is not None:
            if not any(f"{place}.".startswith(f"{key}.command.") for place in given):
                raise _untrusted(f"start the command {command!s:.200}", f"{key}.command")
            code[f"{key}.command"] = []
    for place, text in variables.items():
        if place not in given:
            raise _untrusted(f"read {text} from your environment", place)
    return [*code, *variables]


def _untrusted(deed: str, key: str) -> InputError:
    return InputError(
        f"this run would {deed}. Set {key} yourself or, if you trust the run, pass --trust-code "
        "(in Python, trust_code=True)."
    )


def _is_as_written(tree: dict[Any, Any]) -> bool:
    """With `extends`, or with a dotted key, it could name code elsewhere."""
    sections = [one for one in tree.values() if isinstance(one, dict)]
    sections += [one["env"] for one in sections if isinstance(one.get("env"), dict)]
    is_plain = not any("." in str(key) for section in sections for key in section)
    return is_plain and tree.keys() <= Config.model_fields.keys()


def _code_in(key: str, value: Any) -> list[str]:
    if key == "eval.baseline":  # A run's folder brings its code along.
        return [] if value is None else [str(value)]
    if "opponent" in key:
        names = value if isinstance(value, dict) else [value]
        return [str(name) for name in names if name not in (None, "self", "random")]
    if not key.endswith("wrappers"):
        return [] if value is None else names_code(EnvSettings(id=str(value)))
    listed = value if isinstance(value, list) else []
    names = [str(name) for one in listed for name in (one if isinstance(one, dict) else [one])]
    return names_code(EnvSettings(wrappers=list(names)))
