"""A `State` on disk: its arrays as safetensors, and the rest as JSON. Both are checksummed."""

import json
from pathlib import Path
from typing import Any

import numpy as np
import safetensors.numpy

from distrl.arrays import Array, State
from distrl.errors import InputError
from distrl.storage import files

FORMAT_VERSION = 3
MANIFEST, ARRAYS = "checkpoint.json", "arrays.safetensors"
_ARRAY = "$array"


class Damaged(Exception):
    """A file is missing, or is not what was written."""


def write_state(folder: Path, state: State) -> None:
    """The manifest is written last, so a folder that has one is complete."""
    arrays: dict[str, Array] = {}

    def set_aside(value: Array | np.generic) -> Any:
        if isinstance(value, np.generic):
            return value.item()
        arrays[name := str(len(arrays))] = np.asarray(value, order="C")
        return {_ARRAY: name}

    def save(partial: Path) -> str:
        safetensors.numpy.save_file(arrays, partial)
        return files.checksum(partial)

    contents = {"state": json.loads(json.dumps(state, default=set_aside))}
    contents["arrays_checksum"] = files.write(folder / ARRAYS, save)
    manifest = {"format_version": FORMAT_VERSION, "checksum": _checksum(contents), **contents}
    files.write_text(folder / MANIFEST, json.dumps(manifest))


def read_manifest(folder: Path) -> dict[str, Any]:
    """`state`, with stand-ins for its arrays, `arrays_checksum` and `format_version`."""
    try:
        manifest: dict[str, Any] = json.loads(files.read(folder / MANIFEST, Path.read_bytes))
        version, checksum = int(manifest.pop("format_version")), manifest.pop("checksum", None)
    except files.MISSING:
        raise Damaged("it was never finished") from None
    except (ValueError, KeyError, TypeError, AttributeError):
        raise Damaged(f"{MANIFEST} cannot be read") from None
    if version > FORMAT_VERSION:
        raise InputError(f"{folder} has format {version}, from a newer distrl. Upgrade distrl.")
    if checksum != _checksum(manifest):
        raise Damaged(f"{MANIFEST} fails its checksum")
    return manifest | {"format_version": version}


def read_state(folder: Path) -> State:
    manifest, file = read_manifest(folder), folder / ARRAYS
    try:
        checksum = files.read(file, files.checksum)
    except files.MISSING:
        checksum = None
    if checksum != manifest["arrays_checksum"]:
        raise Damaged(f"{ARRAYS} fails its checksum")
    arrays = files.read(file, _load)
    state: State = json.loads(
        json.dumps(manifest["state"]),
        object_hook=lambda value: arrays[value[_ARRAY]] if _ARRAY in value else value,
    )
    return state | {"format_version": manifest["format_version"]}


def _load(file: Path) -> dict[str, Array]:
    """The file is whole. safetensors takes any that it cannot open for missing."""
    try:
        return safetensors.numpy.load_file(file)
    except (FileNotFoundError, safetensors.SafetensorError) as error:
        raise OSError(str(error)) from None


def _checksum(contents: dict[str, Any]) -> str:
    return files.checksum(json.dumps(contents, sort_keys=True).encode())
