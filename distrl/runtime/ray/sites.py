"""The Ray that a run takes place on: a private one on this machine, or a cluster."""

import os
import socket
from pathlib import Path
from typing import Any, Protocol

from distrl import machine
from distrl.runtime.plan import Plan
from distrl.runtime.ray.arrival import Arrival


class Site(Protocol):
    arrival: Arrival
    node: str
    """The driver's."""
    seconds_to_start: float
    starts_at_once: int
    """The most actors that may be starting."""
    learner_goes_first: bool
    """Whether actors could take the room that the learner needs."""

    @property
    def logs(self) -> Path | None: ...

    def options(self, role: str, plan: Plan) -> dict[str, Any]:
        """For Ray: what a process reserves, and where it goes."""

    def why_waiting(self, options: dict[str, Any]) -> str:
        """The likely cause and the remedy, for a process that has not started."""


class ThisMachine:
    """Nothing is reserved, so a live run can take more actors than it began with."""

    seconds_to_start = 120.0
    learner_goes_first = False

    def __init__(self, logs: Path) -> None:
        self.logs, self.node = logs, socket.gethostname()
        self.arrival = Arrival({name: os.environ.get(name) for name in ("HOME", "PYTHONPATH")})
        self.starts_at_once = 2 * machine.cores()

    def options(self, role: str, plan: Plan) -> dict[str, Any]:
        return {"num_cpus": 0}

    def why_waiting(self, options: dict[str, Any]) -> str:
        return "Is the machine overloaded? Lower actors.count, or set runtime=inline."
