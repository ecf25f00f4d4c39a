"""Which of the user's files travel to the other nodes of a cluster."""

import glob
import os
import sys
import sysconfig
from collections.abc import Iterator
from pathlib import Path
from typing import NamedTuple

from distrl import machine
from distrl.config import usercode
from distrl.config.filenames import SECRETS
from distrl.errors import InputError
from distrl.storage import filenames

MOST_DATA_BYTES, MOST_NAMED_BYTES = 2**26, 2**30
"""Of the files that the env opened, of which the smallest go first; and of `cluster.files`."""
MOST_FILES = 10_000
DISTRL = Path(__file__).resolve().parents[3]


class Travelling(NamedTuple):
    folders: dict[Path, bool]
    """Each is a package, or else the folder of a lone module or the current one."""
    files: list[Path]
    too_large: list[Path]
    staying: list[Path]
    """The others in those folders."""


def travelling(patterns: list[str]) -> Travelling:
    """Python source, what the env has opened or run in those folders, and what `patterns` name."""
    folders, imported = _own_modules()
    named = {file for pattern in patterns for file in _matching(pattern, folders)}
    if (size := sum(file.stat().st_size for file in named)) > MOST_NAMED_BYTES:
        raise InputError(
            f"cluster.files names {machine.describe_bytes(size)}, and the limit is "
            f"{machine.describe_bytes(MOST_NAMED_BYTES)}. Put the large files on each node."
        )
    if not all(_is_in(file, folders) for file in named):
        folders.setdefault(Path.cwd(), False)
    if outside := [file for file in named if not _is_in(file, folders)]:
        raise InputError(
            f"cluster.files names {outside[0]}, which lies neither beside your code nor in the "
            "current folder. Move it there, or put it on each node."
        )
    listed = {file for folder in folders for file in _files_in(folder)}
    chosen = {file for file in listed if file.suffix == ".py"} | imported | named
    used = (one for one in usercode.OPENED - chosen if _is_in(one, folders) and _is_data(one))
    room, too_large = MOST_DATA_BYTES, []
    for size, file in sorted((file.stat().st_size, file) for file in used):
        too_large += [file] * ((room := room - size) < 0)
        chosen |= set() if room < 0 else {file}
    return Travelling(folders, sorted(chosen), too_large, sorted(listed - chosen))


def _own_modules() -> tuple[dict[Path, bool], set[Path]]:
    """The folders and the files of those that are imported, and not installed."""
    standard, folders, files = Path(sysconfig.get_path("stdlib")).resolve(), {}, set()
    for name, module in list(sys.modules.items()):
        origin = getattr(module, "__dict__", {}).get("__file__")
        if name.startswith("__") or not isinstance(origin, str) or not Path(origin).is_file():
            continue
        file = Path(origin).resolve()
        if not (
            _is_installed(file) or file.is_relative_to(standard) or file.is_relative_to(DISTRL)
        ):
            depth = name.count(".") + (file.stem == "__init__")
            folders[file.parents[max(0, depth - 1)]] = depth > 0
            files.add(file)
    return folders, files


def _matching(pattern: str, folders: dict[Path, bool]) -> list[Path]:
    """In the current folder and in those of the code. A folder stands for its files."""
    found = [
        Path(os.path.normpath(root / name))
        for root in (Path.cwd(), *folders)
        for name in glob.glob(os.path.expanduser(pattern), root_dir=root, recursive=True)  # noqa: PTH111, PTH207
    ]
    files = [file for one in found for file in (_files_in(one) if one.is_dir() else [one])]
    if not (files := list(filter(_is_data, files))):
        raise InputError(f"cluster.files has {pattern}, which matches no file. Correct it.")
    return files


def _is_in(file: Path, folders: dict[Path, bool]) -> bool:
    return any(folder in folders for folder in file.parents)


def _is_installed(file: Path) -> bool:
    return bool({"site-packages", "dist-packages"} & set(file.parts))


def _is_data(file: Path) -> bool:
    """A run's secrets never travel."""
    is_secrets = file.name == SECRETS and (file.parent / filenames.CONFIG).exists()
    is_python = _is_installed(file) or "__pycache__" in file.parts or file.is_relative_to(DISTRL)
    return os.access(file, os.R_OK) and file.is_file() and not (is_python or is_secrets)


def _files_in(folder: Path) -> Iterator[Path]:
    """Less hidden files, runs and virtual environments. The search of a huge folder is cut."""
    pending, count = [folder], 0
    while pending and count < MOST_FILES:
        for entry in sorted(pending.pop(0).iterdir()):
            if (
                entry.name.startswith(".")
                or entry.name == "__pycache__"
                or not os.access(entry, os.R_OK)
            ):
                continue
            if entry.is_file():
                count += 1
                yield entry
            elif entry.is_dir() and not entry.is_symlink():
                marks = (filenames.LOG, "pyvenv.cfg", "conda-meta")
                pending += [] if any((entry / mark).exists() for mark in marks) else [entry]
