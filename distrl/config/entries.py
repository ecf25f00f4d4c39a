"""Turning configs, the configs that they extend, and overrides into one list of entries."""

import os
import re
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from distrl.config import presets, references, yamltext
from distrl.config.settings import Config
from distrl.config.values import Section
from distrl.config.yamltext import KeyPath
from distrl.errors import InputError, did_you_mean
from distrl.redaction import MARK

Source = str | os.PathLike[str]
Overrides = Mapping[str, Any] | Sequence[str]

SECTIONS: dict[str, type[Section]] = {
    name: field.annotation
    for name, field in Config.model_fields.items()
    if isinstance(field.annotation, type) and issubclass(field.annotation, Section)
}
_TEXT = {
    ("run_dir",),
    ("ray_address",),
    ("init_from",),
    ("env", "id"),
    ("replay", "prefill"),
    ("network", "encoder"),
    *(("data", name) for name in ("path", "reward", "episode", "time", "probability")),
    ("eval", "metric"),
    ("eval", "baseline"),
    ("eval", "env", "id"),
}
"""Settings whose value on a command line is never YAML: `run_dir=1e3` names a folder."""


@dataclass(frozen=True)
class Entry:
    """One value given for one key."""

    key: KeyPath
    value: Any
    where: str
    """For errors: "maze.yaml, line 7"."""
    folder: Path
    """What paths in the value are relative to."""
    preset: str | None = None
    """The one that gave it, if the user did not."""
    written: Any = None
    """The value before environment variables were filled in."""


Entries = list[Entry]


def is_url(place: object) -> bool:
    return isinstance(place, str) and bool(re.match(r"([a-z]\w+::)*[a-z][\w+.-]+://", place, re.I))


def find(source: Source, folder: Path = Path(), but: Path | None = None) -> Path:
    """The file of a config given by path or as a preset's name."""
    file = folder / Path(source).expanduser()
    known = presets.files()
    preset = known.get(str(source).lower())
    try:
        if file.exists() and not file.is_dir() and not (preset and file == but):
            return file
        if preset:
            return preset
        neighbours = [str(Path(source).with_name(near.name)) for near in file.parent.glob("*.y*ml")]
    except (OSError, ValueError):
        neighbours = []
    hint = did_you_mean(str(source), [*known, *neighbours]) + " `distrl presets` lists them."
    raise InputError(f"{source} is neither a config file nor a preset.{hint}")


def file_layers(file: Path, children: tuple[Path, ...] = ()) -> list[Entries]:
    """The entries of `file`, after those of the configs that it extends."""
    if file.resolve() in children or len(children) > yamltext.MAX_DEPTH:
        chain = " extends ".join(child.name for child in (*children, file))
        raise InputError(
            f"{chain}: these configs extend each other in a circle. Remove one `extends`."
        )
    document = yamltext.read_file(file)
    if not isinstance(document.value, dict):
        raise InputError(f"{file} should hold settings, one `key: value` a line.")
    preset = file.stem if file.parent == presets.FOLDER else None
    secrets = (
        references.read_secrets(file.parent)["settings"] if MARK in repr(document.value) else {}
    )
    layer = [
        Entry(
            key,
            references.with_secrets(value, secrets, ".".join(key)),
            f"{file}, line {document.lines.get(written, 1)}",
            file.parent,
            preset,
        )
        for key, written, value in _flatten(document.value)
    ]
    _refuse_repeats(layer)
    return _with_parents(layer, file, children)


def agent_layers(preset: Mapping[str, Any], name: str) -> list[Entries]:
    """For an agent that is given as the config."""
    layer = [
        Entry(key, value, f"the preset of {name}", Path(), Path(name).name)
        for key, _, value in _flatten(_plain(preset))
    ]
    return _with_parents(layer, Path(), ())


def names_agent(source: Source) -> bool:
    """Whether a config is `file.py:Class` or `package.module:Class`, or tries to be."""
    is_yaml = str(source).lower().endswith((".yaml", ".yml", ".json"))
    return not is_yaml and bool(re.fullmatch(r".+\.py(:[\w.]*)?|[\w.]+:[\w.]+", str(source)))


def _with_parents(layer: Entries, file: Path, children: tuple[Path, ...]) -> list[Entries]:
    parent = next((entry for entry in layer if entry.key == ("extends",)), None)
    if parent is None:
        return [layer]
    layer.remove(parent)
    try:
        parent_file = find(str(parent.value), file.parent, but=file)
    except InputError as error:
        raise InputError(f"extends ({parent.where}): {error}") from None
    return [*file_layers(parent_file, (*children, file.resolve())), layer]


def joined(first: dict[str, Any], overrides: Overrides) -> Overrides:
    """`first`, with `overrides` on top."""
    if not first:
        return overrides
    return first | {".".join(entry.key): entry.value for entry in override_layer(overrides)}


def override_layer(overrides: Overrides) -> Entries:
    """Entries from KEY=VALUE words, of which the last wins, or from a dict of dotted keys."""
    if isinstance(overrides, Mapping):
        where, given = "overrides", [_plain(overrides)]
    else:
        words = [overrides] if isinstance(overrides, str) else overrides
        where, given = "command line", [_read_word(word) for word in words]
    return [Entry(key, value, where, Path()) for one in given for key, _, value in _flatten(one)]


def _read_word(word: str) -> dict[str, Any]:
    name, equals, text = (part.strip() for part in word.partition("="))
    if not equals or not name:
        raise InputError(f"{word} is not KEY=VALUE. Write it without spaces: stop.steps=50000.")
    if not text:
        raise InputError(f"{name} has no value. To turn it off, write {name}=null.")
    if tuple(name.split(".")) in _TEXT and text != "null":
        return {name: text}
    if text[0] not in "[{'\"" and any(sign in text for sign in "#:&*!|>%@`?"):
        return {name: text}
    return {name: yamltext.parse(text, f"the value of {name}").value}


def _plain(value: Any, name: str = "") -> Any:
    """Python values as YAML would give them: no paths, tuples or NumPy types."""
    if isinstance(value, Mapping):
        return {key: _plain(item, f"{name}.{key}".lstrip(".")) for key, item in value.items()}
    if isinstance(value, list | tuple):
        return [_plain(item, name) for item in value]
    if isinstance(value, os.PathLike):
        return os.fspath(value)
    plain = value.tolist() if hasattr(value, "tolist") else value
    is_argument = name.startswith(
        ("env.kwargs.", "env.wrappers", "eval.env.kwargs.", "eval.env.wrappers")
    )
    if is_argument and not isinstance(plain, str | int | float | None):
        raise InputError(
            f"{name} is of type {type(value).__name__}, and settings hold only numbers, text, "
            "lists and mappings. To pass it as it is, make the env and its wrappers yourself: "
            "distrl.train(…, env=lambda: MyEnv(data))."
        )
    return plain


def _flatten(
    given: Mapping[Any, Any], above: KeyPath = ()
) -> Iterator[tuple[KeyPath, KeyPath, Any]]:
    """(key, key as written, value). Sections are opened; a setting's own mapping stays whole."""
    for name, value in given.items():
        written = (*above, str(name))
        key = tuple(".".join(written).split("."))
        is_section = key == ("eval", "env") or (len(key) == 1 and key[0] in SECTIONS)
        if is_section and isinstance(value, dict) and (value or len(key) == 1):
            yield from _flatten(value, written)
        elif is_section and value is None:
            yield from [(key, written, {})] * (len(key) > 1)
        else:
            yield key, written, value


def _refuse_repeats(layer: Entries) -> None:
    """YAML sees no repeat when a key is written once dotted and once nested."""
    seen: dict[KeyPath, Entry] = {}
    for entry in layer:
        if (first := seen.setdefault(entry.key, entry)) is not entry:
            raise InputError(
                f"{'.'.join(entry.key)} is given twice ({first.where}; {entry.where}). Keep one."
            )
