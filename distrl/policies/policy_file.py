"""A policy's file: writing it, finding it and reading it. None of this imports what it names."""

import contextlib
import json
import os
import re
from pathlib import Path
from typing import Any, NamedTuple

import safetensors
import safetensors.numpy

from distrl.agent.builder import Builder
from distrl.arrays import Array
from distrl.config import entries
from distrl.config.reader import SCORING
from distrl.config.settings import Config
from distrl.errors import InputError
from distrl.redaction import masked
from distrl.storage import files
from distrl.storage.filenames import BEST, LAST
from distrl.storage.migrations import policy_arrays
from distrl.storage.remote import views
from distrl.version import __version__

FORMAT_VERSION = 3

Place = str | os.PathLike[str]
"""A run directory, a policy file or a URL."""


class Stored(NamedTuple):
    name: str
    """For errors."""
    header: dict[str, Any]
    arrays: dict[str, Array]
    is_in_run: bool


def header_of(config: Config, agent: Builder, samples: bool, cutoff_steps: int) -> dict[str, Any]:
    saved = config.saved()
    header = {
        "format_version": FORMAT_VERSION,
        "agent": saved["agent"],
        "network": saved["network"],
        "env": saved["env"] | {"cutoff_steps": cutoff_steps},
        "codec": agent.spec.codec.to_json(),
        "actions": "sampled" if samples else "greedy",
        "score": None,
        "eval": {name: saved["eval"][name] for name in SCORING},
        "distrl_version": __version__,
    }
    header |= {"is_offline": True} if config.is_offline else {}
    return header | ({"eval_env": saved["eval"]["env"]} if config.eval.env else {})


def save_policy(file: Path, header: dict[str, Any], arrays: dict[str, Array]) -> None:
    with files.replacing(file) as partial:
        safetensors.numpy.save_file(arrays, partial, {"distrl": json.dumps(header)})


def copy_without_secrets(file: Path, copy: Path, exempt: list[str]) -> None:
    """Formats 1 and 2 hold them."""
    _, header, arrays, *_ = _read(file, str(file), arrays=True)
    settings = {
        key: header[key] for key in ("agent", "network", "env", "eval_env") if key in header
    }
    save_policy(
        copy, header | masked(settings, exempt)[0] | {"format_version": FORMAT_VERSION}, arrays
    )


def read_policy(place: Place, last: bool = False, arrays: bool = True) -> Stored:
    """Of a run, the best policy; its last, with `last` or if it has no best."""
    is_url, path = entries.is_url(place := os.fspath(place)), Path(place).expanduser()
    if is_url and not re.search(r"^https?:|\.safetensors$|[#?]", place, re.IGNORECASE):
        with contextlib.suppress(views.NoRun):
            folder = views.local(place, BEST, LAST)
            return read_policy(folder, last, arrays)._replace(is_in_run=False)
    if not is_url and not path.exists():
        raise InputError(f"{path} does not exist. Give a run directory or a .safetensors file.")
    if not is_url and path.is_dir():
        for file in (path / LAST,) if last else (path / BEST, path / LAST):
            if file.exists():
                return _read(file, str(file), arrays)._replace(is_in_run=True)
        raise InputError(f"{path} holds no policy. Give the directory of a run that has trained.")
    if last:
        raise InputError(
            "only a run has a last policy, and this is a file. Give the run directory."
        )
    if not is_url:
        return _read(path, str(path), arrays)
    from distrl.storage import downloads

    name = downloads.shown(str(place))
    return _read(downloads.fetch(str(place), lambda new: _read(new, name, False)), name, arrays)


def _read(file: Path, name: str, arrays: bool) -> Stored:
    try:
        with safetensors.safe_open(file, "numpy") as opened:
            header = json.loads(opened.metadata()["distrl"])
            version = int(header["format_version"])
            tensors = {key: opened.get_tensor(key) for key in (opened.keys() if arrays else ())}
    except (safetensors.SafetensorError, OSError, KeyError, TypeError, ValueError):
        raise InputError(f"{name} {_what_it_is(file)}") from None
    if version > FORMAT_VERSION:
        raise InputError(f"{name} has format {version}, from a newer distrl. Upgrade distrl.")
    if isinstance(agent := header.get("agent"), dict):
        tensors = policy_arrays(version, agent.get("name"), tensors)
    return Stored(name, header, tensors, is_in_run=False)


def _what_it_is(file: Path) -> str:
    try:
        with file.open("rb") as opened:
            start = opened.read(512).lower()
    except OSError as error:
        return f"cannot be read: {error.strerror}."
    if b"<html" in start or b"<!doctype html" in start:
        return "is a web page, not a policy. Give the link that downloads the file itself."
    if start.startswith(b"version https://git-lfs"):
        return "is a Git LFS pointer, not a policy. Fetch the file that it stands for."
    return f"is not a distrl policy, or is damaged. Give a run's {BEST} or {LAST}."
