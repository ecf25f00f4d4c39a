"""What a role's process does first, before it loads any of the user's code."""

import contextlib
import gc
import os
import socket
import sys
import threading
import time
from collections.abc import Callable
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from distrl.errors import InputError
from distrl.runtime.ray.launch.code_archive import CodeArchive, edition

MOST_OUTPUT_BYTES = 2**24


@dataclass(frozen=True)
class WorkerSetup:
    environment: dict[str, str | None] = field(default_factory=dict)
    """Variables to put back. As a `runtime_env` they would waste the processes started ahead."""
    edition: str | None = None
    code: CodeArchive | None = None
    """Both are for a cluster."""
    arguments: list[str] = field(default_factory=lambda: list(sys.argv))
    """The driver's command line, which an env may read."""
    folder: Path | None = None
    import_path: list[str] = field(default_factory=list)
    """The driver's, for a Ray that was started with others."""

    def apply(self, address: str, get: Callable[[Any], bytes]) -> tuple[int, str]:
        """Returns the process's pid and node."""
        # Collecting garbage at the usual rate takes a sixth of the time of importing torch.
        gc.set_threshold(50_000)
        if self.edition is not None and self.edition != edition():
            raise InputError(
                f"node {address} has distrl {edition()}, and the driver has {self.edition}. "
                "Install the same on every node."
            )
        for name, value in self.environment.items():
            if value is None:
                os.environ.pop(name, None)
            else:
                os.environ[name] = value
        sys.argv[:] = self.arguments
        threading.Thread(target=_bound_output, daemon=True).start()
        if self.code is not None:
            self.code.unpack(get)
        if self.folder is not None:
            os.chdir(self.folder)
            sys.path[:] = dict.fromkeys([*self.import_path, *sys.path])
        return os.getpid(), socket.gethostname() if self.code is None else address


def _bound_output() -> None:
    """Ray keeps all that a process prints in two files, of which only the ends are ever read."""
    while True:
        time.sleep(1)
        for descriptor in (1, 2):
            empty_if_long(descriptor)


def empty_if_long(descriptor: int) -> None:
    with contextlib.suppress(OSError):
        if os.fstat(descriptor).st_size > MOST_OUTPUT_BYTES:
            os.ftruncate(descriptor, 0)
            os.lseek(descriptor, 0, os.SEEK_SET)
