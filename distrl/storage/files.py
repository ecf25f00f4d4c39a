"""Writing files so that a reader, or a crash, never meets half of one, and reading them again."""

import contextlib
import errno
import hashlib
import os
import re
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any, TypeVar

from safetensors import SafetensorError

from distrl.errors import InputError, RunError

Result = TypeVar("Result")

MISSING = (FileNotFoundError, NotADirectoryError, IsADirectoryError)
"""Only these say that a file is not there. Any other error says nothing about the file."""
PAUSES = (0.05, 0.25, 1.0)
"""Seconds before each new try after an error that may pass."""
_LASTING = {errno.ENOENT, errno.ENOTDIR, errno.EISDIR, errno.EEXIST, errno.EACCES}
_LASTING |= {errno.ENOSPC, errno.EDQUOT, errno.EROFS}
_GUARDS: dict[Path, Callable[[], bool]] = {}


class FileError(RunError):
    """A file could not be read or written."""

    errno: int | None = None


class FolderLost(RunError):
    """The run's folder is no longer where the run began."""


def patiently(action: Callable[[], Result]) -> Result:
    """Tries again after an error that may pass, such as EIO, ESTALE or EMFILE."""
    for pause in PAUSES:
        try:
            return action()
        except (OSError, FileError) as error:
            if error.errno in _LASTING or "No space left" in str(error):
                raise
        time.sleep(pause)
    return action()


def read(path: Path, how: Callable[[Path], Result]) -> Result:
    """`how(path)`, patiently. It raises one of `MISSING`, or `FileError`."""
    try:
        return patiently(lambda: how(path))
    except MISSING:
        raise
    except OSError as error:
        raise FileError(
            f"cannot read {path}: {error.strerror or error}. Check the disk, and try again."
        ) from None


def arrow_buffer(file: Path) -> Any:
    """A file's contents, in Arrow's own memory.

    One of Arrow's threads may be the last to hold a buffer. To release Python's bytes it needs the
    GIL, and asking for that while Python exits aborts the process.
    """
    import pyarrow as pa

    sink = pa.BufferOutputStream()
    sink.write(file.read_bytes())
    return sink.getvalue()


def listed(folder: Path, pattern: str) -> list[Path]:
    """What has a name that fits the regular expression. `glob` would pass over errors."""
    try:
        return [folder / name for name in read(folder, os.listdir) if re.fullmatch(pattern, name)]
    except MISSING:
        return []


@contextmanager
def guarding(folder: Path, is_ours: Callable[[], bool]) -> Iterator[None]:
    """Within the block, `folder` is never made anew, and is written to only while it `is_ours`."""
    _GUARDS[folder] = is_ours
    try:
        yield
    finally:
        _GUARDS.pop(folder, None)


def require_own(path: Path) -> Path | None:
    """Returns the guarded folder that `path` lies in, if any, or raises `FolderLost`."""
    for folder in path.parents:
        if is_ours := _GUARDS.get(folder):
            if not is_ours():
                raise FolderLost(
                    f"{folder} was renamed, deleted or taken over in training, so the run has "
                    "stopped. If it was renamed, resume it there from its last checkpoint."
                )
            return folder
    return None


@contextmanager
def replacing(file: Path, mode: int = 0o666) -> Iterator[Path]:
    """Gives a path to write to, which replaces `file` if the block succeeds.

    Its name starts with a dot, so Parquet readers pass over it.
    """
    partial = file.with_name(f".{file.name}.{os.getpid()}.partial")
    try:
        if (root := require_own(file)) is None:
            file.parent.mkdir(parents=True, exist_ok=True)
        else:
            for folder in reversed(file.relative_to(root).parents[:-1]):
                (root / folder).mkdir(exist_ok=True)
        partial.unlink(missing_ok=True)
        partial.touch(mode)
        usual_mode = partial.stat().st_mode
        yield partial
        with contextlib.suppress(OSError):  # Some file systems have no modes.
            partial.chmod(usual_mode)
        _flush(partial)
        partial.replace(file)
        with contextlib.suppress(OSError):  # Some file systems cannot flush a folder.
            _flush(file.parent)
    except (OSError, SafetensorError) as error:
        cause = getattr(error, "strerror", None) or error
        failure = FileError(f"cannot write {file}: {cause}. Check the disk's space and rights.")
        failure.errno = getattr(error, "errno", None)
        raise failure from None
    finally:
        with contextlib.suppress(OSError):
            partial.unlink()


def write(file: Path, fill: Callable[[Path], Result], mode: int = 0o666) -> Result:
    """As `replacing`, patiently. `fill` writes to the path that it is given."""

    def attempt() -> Result:
        with replacing(file, mode) as partial:
            return fill(partial)

    return patiently(attempt)


def require_suffix(file: Path, suffixes: tuple[str, ...], kind: str) -> None:
    """Also keeps a slip of the hand from overwriting a file of another kind."""
    if file.suffix.lower() not in suffixes:
        raise InputError(
            f"{file} has the wrong suffix for {kind}. End it in {' or '.join(suffixes)}."
        )


def write_text(file: Path, text: str, mode: int = 0o666) -> None:
    write(file, lambda partial: partial.write_text(text, encoding="utf-8"), mode)


def remove_partial(folder: Path) -> None:
    """Removes what killed writers have left, anywhere under `folder`."""
    with contextlib.suppress(OSError):  # They do no harm.
        for file in folder.rglob(".*.partial"):
            file.unlink(missing_ok=True)


def cache_folder() -> Path:
    return Path(os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache") / "distrl"


def checksum(source: Path | bytes | memoryview) -> str:
    """SHA-256, in hexadecimal."""
    if not isinstance(source, Path):
        return hashlib.sha256(source).hexdigest()
    with source.open("rb") as file:
        return hashlib.file_digest(file, "sha256").hexdigest()


def _flush(path: Path) -> None:
    """A machine that loses power then has the old file or the new one, and not an empty one."""
    descriptor = os.open(path, os.O_RDONLY)
    try:
        os.fsync(descriptor)
    except OSError as error:
        if error.errno not in (errno.EINVAL, errno.ENOSYS, errno.ENOTSUP):
            raise
    finally:
        os.close(descriptor)
