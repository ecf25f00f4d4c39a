"""A child process that cannot outlive its parent, and takes its own children along."""

import contextlib
import os
import signal
import subprocess
from collections.abc import Sequence
from typing import Any

_GUARD = ("/bin/sh", "-c", "trap '' INT TERM HUP; read line; sleep 1; kill -s KILL 0")
"""It leads the child's process group, and kills that a second after the parent's end of its input
has closed. No thread in the child could: the child may be stopped, or stuck in C code."""


class Child:
    """`options` are those of `subprocess.Popen`. The terminal's Ctrl-C does not reach it."""

    def __init__(self, command: Sequence[str], **options: Any) -> None:
        quiet: dict[str, Any] = {"stdout": subprocess.DEVNULL, "stderr": subprocess.DEVNULL}
        self._guard = subprocess.Popen(_GUARD, stdin=subprocess.PIPE, process_group=0, **quiet)
        try:
            self.process = subprocess.Popen(command, process_group=self._guard.pid, **options)
        except BaseException:
            self._end_group()
            raise

    def has_exited(self, within_seconds: float = 0.0) -> bool:
        with contextlib.suppress(subprocess.TimeoutExpired):
            self.process.wait(within_seconds)
        return self.process.returncode is not None

    def ending(self) -> str:
        """What became of one that has closed its output, as a verb phrase."""
        if not self.has_exited(1):
            return "closed its output"
        if (status := self.process.returncode) >= 0:
            return f"exited with status {status}"
        return f"was killed by signal {-status} ({signal.strsignal(-status)})"

    def kill(self) -> None:
        self._end_group()
        self.process.kill()  # It may have left the group.
        self.process.wait()

    def _end_group(self) -> None:
        if self._guard.returncode is None:  # Until it is waited for, no other group has its number.
            with contextlib.suppress(ProcessLookupError, PermissionError):
                os.killpg(self._guard.pid, signal.SIGKILL)
            self._guard.communicate()
