"""Writing files so that a reader, or a crash, never meets half of one."""

import contextlib
import hashlib
import os
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

from safetensors import SafetensorError

from distrl.errors import InputError, RunError


@contextmanager
def replacing(file: Path) -> Iterator[Path]:
    """Gives a path to write to, which replaces `file` if the block succeeds.

    Its name starts with a dot, so Parquet readers pass over it.
    """
    partial = file.with_name(f".{file.name}.{os.getpid()}.partial")
    try:
        file.parent.mkdir(parents=True, exist_ok=True)
        partial.touch()
        usual_mode = partial.stat().st_mode
        yield partial
        partial.chmod(usual_mode)
        _flush(partial)
        partial.replace(file)
        with contextlib.suppress(OSError):  # Some file systems cannot flush a folder.
            _flush(file.parent)
    except (OSError, SafetensorError) as error:
        cause = getattr(error, "strerror", None) or error
        raise RunError(
            f"cannot write {file}: {cause}. Check the disk's space and rights."
        ) from None
    finally:
        with contextlib.suppress(OSError):
            partial.unlink()


def require_suffix(file: Path, suffixes: tuple[str, ...], kind: str) -> None:
    """Also keeps a slip of the hand from overwriting a file of another kind."""
    if file.suffix.lower() not in suffixes:
        raise InputError(f"{file} is no name for {kind}. End it in {' or '.join(suffixes)}.")


def write_text(file: Path, text: str) -> None:
    with replacing(file) as partial:
        partial.write_text(text, encoding="utf-8")


def remove_partial(folder: Path) -> None:
    """Removes what killed writers have left, anywhere under `folder`."""
    for file in folder.rglob(".*.partial"):
        file.unlink(missing_ok=True)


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
    finally:
        os.close(descriptor)
