"""What has changed in a config since a run last read it."""

import dataclasses
import json
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any, NamedTuple

from distrl.config import references
from distrl.config.entries import Entries, Entry, file_layers
from distrl.config.filenames import SOURCE
from distrl.config.yamltext import KeyPath
from distrl.errors import InputError
from distrl.redaction import MARK

_MAPPINGS = ("kwargs", "encoder_kwargs", "stable_resources", "stable_labels")
"""Settings whose keys change one by one."""

Settings = dict[str, Entries]
"""By a setting's dotted key, or that of one item of a mapping: the entries that make it up."""


class Saved(NamedTuple):
    file: Path
    """A run's `config.yaml`."""
    distrusted: Sequence[str] = ()
    """The dotted paths of settings that must not be taken from it."""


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


def resumed(saved: Saved, own: Settings, record: dict[str, Any] | None) -> list[Entries]:
    """A run's settings, and then those of its `own` config that have been edited."""
    kept = by_setting([entry for layer in file_layers(saved.file) for entry in layer])
    before, parts = read_source(saved.file.parent).get("settings"), list[Entry]()
    if before is None or record is None:  # Without both records, no edit can be told.
        before, record = {}, {}
    changed = {"ray_address", "replay.keep_on_change"}  # These are never saved.
    for name in before | record:
        old, new = before.get(name), record.get(name)
        if (some := _edited_parts(old, new, kept.get(name), own.get(name))) is not None:
            parts += some
        elif json.dumps(old, sort_keys=True) != json.dumps(new, sort_keys=True, default=repr):
            changed.add(name)
    for name, some in kept.items():
        is_distrusted = any(f"{path}.".startswith(f"{name}.") for path in saved.distrusted)
        if is_distrusted or (name in own and MARK in repr(some[-1].value)):
            changed.add(name)
    return [
        [entry for name, some in kept.items() if name not in changed for entry in some],
        [entry for name, some in own.items() if name in changed for entry in some] + parts,
    ]


def _edited_parts(old: Any, new: Any, kept: Entries | None, own: Entries | None) -> Entries | None:
    """The parts of a schedule that differ, if both records and the run have the same parts."""
    match old, new, kept, own:
        case [["", dict(then)]], [["", dict(now)]], [Entry(value=dict(held))], [entry] if (
            then.keys() == now.keys() == held.keys()
        ):
            return [one for one in _opened(entry) if then[(k := one.key[len(entry.key)])] != now[k]]
    return None


def _opened(entry: Entry) -> Entries:
    if not (isinstance(entry.value, dict) and entry.value):
        return [entry]
    inner = (
        dataclasses.replace(entry, key=(*entry.key, str(name)), value=value)
        for name, value in entry.value.items()
    )
    return [leaf for one in inner for leaf in _opened(one)]
