"""Joining a Ray cluster, and where on it each role goes."""

import logging
import re
import warnings
from collections import Counter
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

from distrl import machine
from distrl.errors import DistrlError, InputError
from distrl.handlers import handlers_restored
from distrl.runtime import signals
from distrl.runtime.plan import Hardware, Plan
from distrl.runtime.ray.launch import code_archive, handshake, internals, startup
from distrl.runtime.ray.launch.own_files import travelling
from distrl.runtime.ray.launch.worker_setup import WorkerSetup


class Cluster:
    logs = None
    starts_at_once = 2**31
    """The autoscaler sees only the actors that have been asked for."""
    learner_goes_first = True

    def __init__(self, ray: Any, plan: Plan) -> None:
        found = travelling(plan.config.cluster.files)
        packed, self.staying = code_archive.pack(found, ray.put), found.staying
        self._ray, self.seconds_to_start = ray, plan.config.cluster.wait_seconds
        self.setup = WorkerSetup(edition=code_archive.edition(), code=packed)
        self.node: str = ray.util.get_node_ip_address()
        self.notes = [f"joined the cluster at {ray.get_runtime_context().gcs_address}"]
        self.notes += [f"the other nodes get the Python files of {one}" for one in found.folders]
        self.notes += [f"they also get {file}" for file in found.files if file.suffix != ".py"]
        self.warnings = [
            f"{file} is too large to send to the other nodes unasked. Name it in cluster.files, or "
            "put it on each."
            for file in found.too_large[:3]
        ]

    def explained(self, error: DistrlError) -> DistrlError:
        """If it names a file that the driver has and that has not travelled, it says so."""
        lines = [line for line in str(error).splitlines() if not line.startswith(" ")]
        words = {Path(word).name for line in lines for word in re.split(r"""['"\s:,]""", line)}
        for file in (one for one in self.staying if one.name in words):
            return type(error)(
                f"{error}\nThe driver has {file}, which did not travel to the other nodes. Name it "
                "in cluster.files."
            )
        return error

    def hardware(self) -> Hardware:
        total = self._ray.cluster_resources()
        return Hardware(int(total.get("CPU", 0)), int(total.get("GPU", 0)), is_cluster=True)

    def options(self, role: str, plan: Plan) -> dict[str, Any]:
        """Shards and the evaluator reserve no CPU, so that a cluster of two can train."""
        from ray.util.scheduling_strategies import NodeAffinitySchedulingStrategy

        settings, here = plan.config.cluster, self._ray.get_runtime_context().get_node_id()
        options: dict[str, Any] = {"num_cpus": 0, "scheduling_strategy": "SPREAD"}
        # For each process, so that it adds to a job's own runtime env and does not conflict.
        options["runtime_env"] = {"env_vars": startup.FOR_WORKERS}
        if role == "actor":
            options["num_cpus"] = settings.actor_cpus
        elif role == "coordinator":
            options["scheduling_strategy"] = NodeAffinitySchedulingStrategy(here, soft=False)
        elif role == "learner":
            memory = plan.dictionary_bytes + plan.cache_memory
            options |= {"num_cpus": plan.learner.threads, "memory": memory}
            options["num_gpus"] = _learner_gpus(plan)
        elif role == "replay":
            options["memory"] = plan.replay_memory // plan.coordinator.shards
        if role in ("actor", "evaluator") and plan.actor.device != "cpu":
            options["num_gpus"] = settings.actor_gpus
        if role in ("learner", "replay") and (settings.stable_resources or settings.stable_labels):
            options["resources"] = dict(settings.stable_resources)
            options["label_selector"] = dict(settings.stable_labels)
        elif role in ("learner", "replay") and here in self._nodes_for(options):
            # The run ends with the driver's node anyway, so none is more stable. An affinity hides
            # the demand from the autoscaler, so there is none to a node that is too small.
            options["scheduling_strategy"] = internals.preferring(here)
        return options

    def has_room(self, processes: list[dict[str, Any]]) -> bool:
        total, wanted = self._ray.cluster_resources(), Counter[str]()
        for options in processes:
            wanted.update(_demand(options))
        fits_in_all = all(amount <= total.get(name, 0) for name, amount in wanted.items())
        kinds = {repr(options): options for options in processes}.values()
        return fits_in_all and all(map(self._nodes_for, kinds))

    def _nodes_for(self, options: dict[str, Any]) -> list[str]:
        """Those that could hold the process if they were idle."""
        return [
            node["NodeID"]
            for node in self._ray.nodes()
            if node["Alive"]
            and options.get("label_selector", {}).items() <= node["Labels"].items()
            and all(x <= node["Resources"].get(name, 0) for name, x in _demand(options).items())
        ]

    def why_waiting(self, options: dict[str, Any], has_room: bool) -> str:
        if has_room:
            return (
                "The cluster is large enough for it, so it is slow to start, or other jobs hold "
                "the room. Look at `ray status`, or raise cluster.wait_seconds."
            )
        wanted = _demand(options) or {"CPU": 0}
        labels = "".join(
            f", {key}={value}" for key, value in options.get("label_selector", {}).items()
        )
        total, free = self._ray.cluster_resources(), self._ray.available_resources()
        shares_gpu = 0 < wanted.get("GPU", 0) < 1 and total.get("GPU")
        sharing = " To share the learner's GPU, lower learner.gpu_fraction." if shares_gpu else ""
        return (
            f"It needs one node with {_amounts(wanted, wanted)}{labels}. The cluster's nodes have "
            f"{_amounts(total, wanted)} in all, and {_amounts(free, wanted)} free. "
            f"Add a node, ask for less, or raise cluster.wait_seconds.{sharing}"
        )


@contextmanager
def joined(address: str, plan: Plan) -> Iterator[Cluster]:
    """The cluster goes on when the block ends. Our processes do not, as they belong to our job."""
    address, ray = handshake.confirmed(address), startup.import_ray()
    with startup.exclusive_use(ray, is_private=False):
        try:
            _connect(ray, address)
            yield Cluster(ray, plan)
        finally:
            with signals.blocked():
                ray.shutdown()


def _connect(ray: Any, address: str) -> None:
    try:
        with handlers_restored(), warnings.catch_warnings(action="ignore"):
            ray.init(
                address=address,
                log_to_driver=False,
                logging_level=logging.CRITICAL,
            )
    except Exception as error:
        raise InputError(
            f"cannot join the cluster at {address}: {str(error).rstrip('.')}. distrl has to run on "
            "one of its nodes, or through `ray job submit`."
        ) from None
    internals.silence(ray)


def _learner_gpus(plan: Plan) -> float:
    """Where there is one GPU and the actors need it too, it leaves them their shares."""
    config, sharing = plan.config, plan.actor.device != "cpu" and plan.hardware.gpus <= 1
    left = 1 - sharing * (plan.coordinator.actors + 1) * config.cluster.actor_gpus
    share = min(config.learner.gpu_fraction, max(round(left, 4), config.cluster.actor_gpus))
    return 0 if plan.learner.device == "cpu" else share


def _demand(options: dict[str, Any]) -> dict[str, float]:
    wanted = {"CPU": options["num_cpus"], "GPU": options.get("num_gpus", 0)}
    wanted |= {"memory": options.get("memory", 0), **options.get("resources", {})}
    return {name: amount for name, amount in wanted.items() if amount}


def _amounts(held: dict[str, float], names: dict[str, float]) -> str:
    return ", ".join(
        f"{machine.describe_bytes(held.get(name, 0))} of memory"
        if name == "memory"
        else f"{held.get(name, 0):g} {name}"
        for name in names
    )
