"""The Ray that a run takes place on: a private one, the caller's own, or a cluster."""

import os
import socket
import sys
from pathlib import Path
from typing import Any, Protocol

from distrl import machine
from distrl.runtime.plan import Plan
from distrl.runtime.ray.launch import startup
from distrl.runtime.ray.launch.worker_setup import WorkerSetup


class Deployment(Protocol):
    setup: WorkerSetup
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

    def has_room(self, processes: list[dict[str, Any]]) -> bool:
        """Whether processes with these options would all fit, if nothing else ran."""

    def why_waiting(self, options: dict[str, Any], has_room: bool) -> str:
        """The likely cause and the remedy, for a process that has not started."""


class ThisMachine:
    """Nothing is reserved, so a live run can take more actors than it began with."""

    seconds_to_start = 120.0
    learner_goes_first = False

    def __init__(self, logs: Path | None) -> None:
        self.logs, self.node = logs, socket.gethostname()
        self.setup = WorkerSetup({name: os.environ.get(name) for name in ("HOME", "PYTHONPATH")})
        self.starts_at_once = 2 * machine.cores()

    def options(self, role: str, plan: Plan) -> dict[str, Any]:
        has_gpu = role == "learner" and plan.learner.device != "cpu"
        return {"num_cpus": 0, "num_gpus": plan.config.learner.gpu_fraction if has_gpu else 0}

    def has_room(self, processes: list[dict[str, Any]]) -> bool:
        return True

    def why_waiting(self, options: dict[str, Any], has_room: bool) -> str:
        return "Is the machine overloaded? Lower actors.count, or set runtime=inline."


class CallersRay(ThisMachine):
    """The roles share this node, and whatever Ray has reserved for the caller.

    If they reserved anything themselves, trials that fill a cluster would wait for ever.
    """

    def __init__(self, ray: Any, gpu: int | None) -> None:
        super().__init__(logs=None)
        self._node = ray.get_runtime_context().get_node_id()
        visible = {} if gpu is None else {"CUDA_VISIBLE_DEVICES": startup.visible_gpu(gpu)}
        folders = [str(Path(folder).absolute()) for folder in sys.path]
        self.setup = WorkerSetup(dict(visible), folder=Path.cwd(), import_path=folders)

    def options(self, role: str, plan: Plan) -> dict[str, Any]:
        from ray.util.scheduling_strategies import NodeAffinitySchedulingStrategy

        here = NodeAffinitySchedulingStrategy(self._node, soft=False)
        return {"num_cpus": 0, "scheduling_strategy": here}
