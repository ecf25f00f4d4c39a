"""Taking the user's own code to nodes that cannot see the driver's disk."""

import contextlib
import hashlib
import io
import os
import sys
import sysconfig
import tempfile
import zipfile
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from distrl.config import usercode
from distrl.errors import RunError
from distrl.storage import filenames, files
from distrl.version import __version__

MOST_DATA_BYTES = 2**26
"""Of files that are not Python. The smallest go first."""
MOST_FILES = 10_000
_OWN = Path(__file__).resolve().parents[2]


@dataclass(frozen=True)
class Folder:
    """A package, or the folder of a lone module."""

    path: Path
    is_package: bool
    checksums: dict[str, str]
    """Of its Python files."""


@dataclass(frozen=True)
class Bundle:
    folders: list[Folder]
    current: Path
    left_out: list[Path]
    archive: Any
    """The handle of a ZIP file of the folders."""

    def unpack(self, get: Callable[[Any], bytes]) -> None:
        """In a role's process. Where this node has the very same code, it uses that."""
        copies = Path(tempfile.gettempdir(), f"distrl-code-{os.getuid()}", self.archive.hex())
        if not all(map(_is_same, self.folders)) and not copies.exists():
            copies.parent.mkdir(0o700, exist_ok=True)
            if copies.parent.stat().st_uid != os.getuid():
                raise RunError(f"{copies.parent} belongs to another user. Set another TMPDIR.")
            with tempfile.TemporaryDirectory(dir=copies.parent) as partial:
                _extract(get(self.archive), Path(partial, "code"))
                with contextlib.suppress(OSError):  # Another process may have been quicker.
                    Path(partial, "code").rename(copies)
        for number, folder in enumerate(self.folders):
            place = folder.path if _is_same(folder) else copies / str(number) / folder.path.name
            usercode.relocate(folder.path, place, folder.is_package)
        if (current := usercode.located(self.current)).is_dir():
            os.chdir(current)


def pack(put: Callable[[bytes], Any]) -> Bundle:
    """The folders of all imported modules that are not installed."""
    data = io.BytesIO()
    archive = zipfile.ZipFile(data, "w", strict_timestamps=False)
    folders, left_out, room = [], [], MOST_DATA_BYTES
    for number, (path, is_package) in enumerate(sorted(_own_folders().items())):
        checksums = {}
        for file in sorted(_files_in(path), key=lambda file: file.stat().st_size):
            if file.suffix == ".py":
                checksums[str(file.relative_to(path))] = files.checksum(file)
            elif (size := file.stat().st_size) <= room:
                room -= size
            else:
                left_out.append(file)
                continue
            archive.write(file, Path(str(number), path.name, file.relative_to(path)))
        folders.append(Folder(path, is_package, checksums))
    archive.close()
    return Bundle(folders, Path.cwd(), left_out, put(data.getvalue()))


def _extract(data: bytes, folder: Path) -> None:
    with zipfile.ZipFile(io.BytesIO(data)) as archive:
        for member in archive.infolist():
            # A simulator among the files must stay executable.
            Path(archive.extract(member, folder)).chmod(member.external_attr >> 16 & 0o755 | 0o600)


def edition() -> str:
    """Tells two installations of distrl apart, also if they bear one version."""
    digest = hashlib.sha256()
    for file in sorted(_OWN.rglob("*.py")):
        digest.update(file.read_bytes())
    return f"{__version__} ({digest.hexdigest()[:8]})"


def _own_folders() -> dict[Path, bool]:
    standard, found = Path(sysconfig.get_path("stdlib")).resolve(), {}
    for name, module in list(sys.modules.items()):
        origin = getattr(module, "__dict__", {}).get("__file__")
        if name.startswith("__") or not isinstance(origin, str) or not Path(origin).is_file():
            continue
        file = Path(origin).resolve()
        is_installed = {"site-packages", "dist-packages"} & set(file.parts)
        if not (is_installed or file.is_relative_to(standard) or file.is_relative_to(_OWN)):
            depth = name.count(".") + (file.stem == "__init__")
            found[file.parents[max(0, depth - 1)]] = depth > 0
    return found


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


def _is_same(folder: Folder) -> bool:
    return all(
        os.access(file := folder.path / name, os.R_OK) and files.checksum(file) == checksum
        for name, checksum in folder.checksums.items()
    )
