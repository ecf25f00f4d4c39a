"""One of the run's Ray processes, as the driver knows it, and what its failures mean."""

import time
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import ray

from distrl.errors import DistrlError, RunError


@dataclass(eq=False)
class Member:
    role: str
    index: int
    restart: int
    handle: Any
    entering: Any
    """The call that gives its pid and node; None once it has."""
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


def as_failure(cause: BaseException, member: Member) -> DistrlError:
    """For what a process raised, and would only raise again if it were replaced."""
    if isinstance(cause, DistrlError):
        return cause
    return RunError(f"{member.name} failed: {type(cause).__name__}: {cause}")
