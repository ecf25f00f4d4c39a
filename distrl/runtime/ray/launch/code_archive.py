"""Taking the user's own code to nodes that cannot see the driver's disk."""

import contextlib
import hashlib
import io
import os
import tempfile
import zipfile
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from distrl.config import usercode
from distrl.errors import RunError
from distrl.runtime.ray.launch.own_files import DISTRL, Travelling
from distrl.version import __version__


@dataclass(frozen=True)
class Folder:
    """A package, or the folder of a lone module."""

    path: Path
    is_package: bool
    stamps: dict[str, tuple[int, int] | None]
    """Of all its files, those that stay too."""


@dataclass(frozen=True)
class CodeArchive:
    folders: list[Folder]
    current: Path
    too_large: dict[Path, int]
    """With their sizes. A node may have its own copy."""
    archive: Any
    """The handle of a ZIP file of the folders."""

    def unpack(self, get: Callable[[Any], bytes]) -> None:
        """In a role's process. Only a node that sees the very same files uses its own."""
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
        for file, size in self.too_large.items():
            if (link := usercode.located(file)) != file and (_stamp(file) or (None,))[0] == size:
                link.parent.mkdir(parents=True, exist_ok=True)
                with contextlib.suppress(FileExistsError):
                    link.symlink_to(file)
        if (current := usercode.located(self.current)).is_dir():
            os.chdir(current)


def pack(found: Travelling, put: Callable[[bytes], Any]) -> CodeArchive:
    data, folders = io.BytesIO(), []
    with zipfile.ZipFile(data, "w", strict_timestamps=False) as archive:
        for number, (path, is_package) in enumerate(sorted(found.folders.items())):
            archive.mkdir(f"{number}/{path.name}")
            for file in (one for one in found.files if one.is_relative_to(path)):
                archive.write(file, Path(str(number), path.name, file.relative_to(path)))
            inside = (one for one in found.files + found.staying if one.is_relative_to(path))
            folders.append(Folder(path, is_package, {str(one): _stamp(one) for one in inside}))
    too_large = {file: file.stat().st_size for file in found.too_large}
    return CodeArchive(folders, Path.cwd(), too_large, put(data.getvalue()))


def _extract(data: bytes, folder: Path) -> None:
    with zipfile.ZipFile(io.BytesIO(data)) as archive:
        for member in archive.infolist():
            # A simulator among the files must stay executable.
            Path(archive.extract(member, folder)).chmod(member.external_attr >> 16 & 0o755 | 0o600)


def edition() -> str:
    """Tells two installations of distrl apart, also if they bear one version."""
    digest = hashlib.sha256()
    for file in sorted(DISTRL.rglob("*.py")):
        digest.update(file.read_bytes())
    return f"{__version__} ({digest.hexdigest()[:8]})"


def _is_same(folder: Folder) -> bool:
    """As on the driver's node, or on a shared file system."""
    return all(_stamp(Path(name)) == stamp for name, stamp in folder.stamps.items())


def _stamp(file: Path) -> tuple[int, int] | None:
    with contextlib.suppress(OSError):
        return (status := file.stat()).st_size, status.st_mtime_ns
    return None
