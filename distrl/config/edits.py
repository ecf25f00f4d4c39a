"""What has changed in a config since a run last read it."""

import dataclasses
import json
from collections.abc import Callable
from pathlib import Path
from typing import Any

from distrl.config import references
from distrl.config.entries import Entries, Entry
from distrl.config.filenames import SOURCE
from distrl.config.yamltext import KeyPath
from distrl.errors import InputError

_MAPPINGS = ("kwargs", "encoder_kwargs", "stable_resources", "stable_labels")
"""Settings whose keys change one by one."""

Settings = dict[str, Entries]
"""By a setting's dotted key, or that of one item of a mapping: the entries that make it up."""


def by_setting(entries: Entries) -> Settings:
    found: dict[KeyPath, Entries] = {}
    for entry in entries:
        key = setting_of(entry.key)
        if key[-1] not in _MAPPINGS:
            found[key] = [*found.get(key, []), entry] if key != entry.key else [entry]
            continue
        depth = len(entry.key)
        found = {k: v for k, v in found.items() if entry.key[: len(k)] != k[:depth]}
        found |= {one.key: [one] for one in _opened(entry) if one.key != key or one.value != {}}
    return {".".join(key): some for key, some in found.items()}


def setting_of(key: KeyPath) -> KeyPath:
    return key[: 3 if key[:2] == ("eval", "env") else 2]


def record_of(settings: Settings, value: Callable[[Entry], Any]) -> dict[str, Any]:
    """A preset stands for its values, so that one which a release has retuned is no edit."""
    return {
        name: [
            {"preset": one.preset} if one.preset else [".".join(one.key)[len(name) :], value(one)]
            for one in some
        ]
        for name, some in settings.items()
    }


def read_source(run_dir: Path) -> dict[str, Any]:
    """Empty for a run of a release that kept none."""
    try:
        found = dict(json.loads((run_dir / SOURCE).read_bytes()))
    except (FileNotFoundError, ValueError, TypeError):
        return {}
    except OSError as error:
        raise InputError(f"cannot read {run_dir / SOURCE}: {error.strerror}.") from None
    secrets = references.read_secrets(run_dir)["source"]
    return found | {"settings": references.with_secrets(found.get("settings"), secrets)}


def edited(before: dict[str, Any], after: dict[str, Any]) -> list[str]:
    def text(record: dict[str, Any], name: str) -> str:
        return json.dumps(record.get(name), sort_keys=True, default=repr)

    return [name for name in before | after if text(before, name) != text(after, name)]


def _opened(entry: Entry) -> Entries:
    if not (isinstance(entry.value, dict) and entry.value):
        return [entry]
    inner = (
        dataclasses.replace(entry, key=(*entry.key, str(name)), value=value)
        for name, value in entry.value.items()
    )
    return [leaf for one in inner for leaf in _opened(one)]
