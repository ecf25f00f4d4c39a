"""A run at a URL may use only the code and the environment variables that the caller names."""

from pathlib import Path
from typing import Any

from distrl.config import references, usercode, yamltext
from distrl.config.settings import Config, EnvSettings, dotted
from distrl.envs.source import names_code
from distrl.errors import InputError
from distrl.redaction import leaves, mapped
from distrl.storage import files

_KEYS = (
    "env.id",
    "env.wrappers",
    "eval.env.id",
    "eval.env.wrappers",
    "network.encoder",
    "agent.name",
)


def vouch(file: Path, own: dict[str, Any]) -> None:
    """Makes a run's saved settings name the caller's code, or raises. It imports nothing.

    `own` are the caller's, by dotted key. They must name the same classes, wherever those lie here.
    """
    tree = yamltext.read_file(file).value
    if not isinstance(tree, dict) or not _is_as_written(tree):
        raise InputError(f"this run's {file.name} is not as distrl writes it. Restore it.")
    saved = dotted(tree)
    for key in _KEYS:
        if names := _code_in(key, saved.get(key)):
            mine = _code_in(key, own.get(key))
            if not all(any(usercode.same_class(one, other) for other in mine) for one in names):
                raise InputError(
                    f"this run would import {', '.join(names)}, which runs that code. Set {key} "
                    "yourself or, if you trust the run, pass --trust-code (in Python, "
                    "trust_code=True)."
                )
            *sections, name = key.split(".")
            section = tree
            for one in sections:
                section = section[one]
            section[name] = own[key]
    given = leaves(own)
    for place, text in references.variables_in(tree).items():
        if place not in given:
            raise InputError(
                f"this run would read {text} from your environment. Set {place} yourself or, if "
                "you trust the run, pass --trust-code (in Python, trust_code=True)."
            )
    tree = mapped(lambda path, old: given[path] if references.variables_in(old) else old, tree)
    if dotted(tree) != saved:
        files.write_text(file, yamltext.dump(tree))


def _is_as_written(tree: dict[Any, Any]) -> bool:
    """With `extends`, or with a dotted key, it could name code elsewhere."""
    sections = [one for one in tree.values() if isinstance(one, dict)]
    sections += [one["env"] for one in sections if isinstance(one.get("env"), dict)]
    is_plain = not any("." in str(key) for section in sections for key in section)
    return is_plain and tree.keys() <= Config.model_fields.keys()


def _code_in(key: str, value: Any) -> list[str]:
    if not key.endswith("wrappers"):
        return [] if value is None else names_code(EnvSettings(id=str(value)))
    listed = value if isinstance(value, list) else []
    names = [str(name) for one in listed for name in (one if isinstance(one, dict) else [one])]
    return names_code(EnvSettings(wrappers=list(names)))
