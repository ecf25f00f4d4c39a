"""One of the run's Ray processes, as the driver knows it, and what its failures mean."""

import re
import time
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import ray

from distrl.errors import DistrlError, InputError, RunError


@dataclass(eq=False)
class Worker:
    role: str
    index: int
    restart: int
    handle: Any
    entering: Any
    """The call that gives its pid and node; None once it has."""
    is_remote: bool
    """Whether it runs on a cluster, where nodes may differ."""
    call: Any = None
    """Its loop, until that has ended; for a shard, the latest ping."""
    pid: int = 0
    node: str = ""
    is_ready: bool = False
    """A worker has been heard from, or a shard is restored."""
    silence: float = 0.0
    """Seconds since it was heard from, counted only while the driver itself ran."""
    born: float = field(default_factory=time.monotonic)

    @property
    def name(self) -> str:
        numbered = {"actor": f"actor {self.index}", "replay": f"replay shard {self.index}"}
        return numbered.get(self.role, f"the {self.role}")

    @property
    def key(self) -> tuple[str, int, int]:
        return self.role, self.index, self.restart

    @property
    def waited(self) -> float:
        return time.monotonic() - self.born

    def failure(self, error: BaseException) -> DistrlError | None:
        """What it raised, and would only raise again if it were replaced. None if it died."""
        cause, node = first_cause(error), f"node {self.node}" if self.node else "a node"
        if self.is_remote and (missing := re.search(r"No module named '([\w.]+)'", str(cause))):
            return InputError(
                f"{self.name} needs the module {missing[1]}, which {node} lacks. "
                "Install the same packages on every node."
            )
        if isinstance(cause, ray.exceptions.RayError):
            return None
        if not isinstance(cause, DistrlError):
            cause = RunError(f"{self.name} failed: {type(cause).__name__}: {cause}")
        return type(cause)(f"on {node}, {cause}") if self.is_remote and self.node else cause

    def death(self, error: BaseException) -> str:
        if isinstance(error, ray.exceptions.GetTimeoutError):
            return f"{self.name} (process {self.pid}) has stopped answering."
        if isinstance(error, ray.exceptions.OutOfMemoryError):
            return f"{self.name} ran out of memory. Lower replay.capacity or actors.count."
        return (
            f"{self.name} (process {self.pid}) died: it was killed, crashed, or lost its node. "
            "What is known is in train.log."
        )

    def last_output(self, logs: Path | None) -> str:
        found = logs.glob(f"worker-*-{self.pid}.err") if logs and self.pid else ()
        return "".join(file.read_text(errors="replace")[-8000:] for file in found)


def first_cause(error: BaseException) -> BaseException:
    while isinstance(error, ray.exceptions.RayTaskError):
        error = error.cause
    return error
