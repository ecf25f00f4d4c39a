"""Writing files so that a reader, or a crash, never meets half of one."""

import os
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

from safetensors import SafetensorError

from distrl.errors import RunError


@contextmanager
def replacing(file: Path) -> Iterator[Path]:
    """Gives a path to write to, which replaces `file` if the block succeeds.

    Its name starts with a dot, so Parquet readers pass over it.
    """
    partial = file.with_name(f".{file.name}.{os.getpid()}.partial")
    try:
        partial.touch()
        usual_mode = partial.stat().st_mode
        yield partial
        partial.chmod(usual_mode)
        partial.replace(file)
    except (OSError, SafetensorError) as error:
        cause = getattr(error, "strerror", None) or error
        raise RunError(
            f"cannot write {file}: {cause}. Check the disk's space and rights."
        ) from None
    finally:
        partial.unlink(missing_ok=True)


def write_text(file: Path, text: str) -> None:
    with replacing(file) as partial:
        partial.write_text(text, encoding="utf-8")
