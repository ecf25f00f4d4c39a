"""Every role in a process of its own. The driver starts them, watches them and records."""

import dataclasses
import functools
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

from distrl.errors import DistrlError, InputError
from distrl.runtime.contract import Runner, TakeStart
from distrl.runtime.driver import starts
from distrl.runtime.driver.recorder import Recorder
from distrl.runtime.plan import Plan, fitted
from distrl.runtime.ray.launch import startup
from distrl.runtime.ray.launch.cluster import Cluster, joined
from distrl.runtime.ray.launch.deployments import CallersRay, Deployment, ThisMachine
from distrl.runtime.ray.supervise.budget import RestartBudget
from distrl.storage.checkpoints.manager import Checkpoint

ray = startup.import_ray()
from distrl.runtime.ray.supervise.supervisor import Supervisor  # noqa: E402


@contextmanager
def prepared(plan: Plan) -> Iterator[tuple[Plan, Runner]]:
    """Joins the cluster, if there is one. Gives the plan as it fits there, and what runs it."""
    _check_sendable(plan)
    address = plan.config.cluster_address
    if startup.is_running():
        # Ray gives its workers a RAY_ADDRESS, so that alone does not ask for the whole cluster.
        has_others = sum(node["Alive"] for node in ray.nodes()) > 1 and not startup.is_in_task()
        if has_others or plan.config.ray_address not in (None, "local"):
            yield _on_cluster(Cluster(ray, plan), plan)
        else:
            here = dataclasses.replace(plan.hardware, is_cluster=False)
            plan = fitted(plan, here) if plan.hardware.is_cluster else plan
            yield plan, functools.partial(_run, CallersRay(ray, _gpu_number(plan)))
    elif address is None:
        yield plan, _run_here
    else:
        with joined(address, plan) as cluster:
            yield _on_cluster(cluster, plan)


def _on_cluster(cluster: Cluster, plan: Plan) -> tuple[Plan, Runner]:
    return fitted(plan, cluster.hardware()), functools.partial(_run_on_cluster, cluster)


def _gpu_number(plan: Plan) -> int | None:
    return None if plan.gpu is None else int(plan.gpu.partition(":")[2] or 0)


def _run_here(plan: Plan, recorder: Recorder, take_start: TakeStart) -> None:
    # Weights are held by each role and in flight, and samples while two train jobs overlap.
    in_flight = 20 * plan.footprint.nbytes + 4 * (plan.call_bytes + plan.dictionary_bytes)
    store_bytes = startup.LEAST_STORE_BYTES + in_flight
    with startup.private_ray(plan.processes, _gpu_number(plan), store_bytes) as logs:
        _run(ThisMachine(logs), plan, recorder, take_start)


def _run_on_cluster(
    cluster: Cluster, plan: Plan, recorder: Recorder, take_start: TakeStart
) -> None:
    for note in cluster.notes:
        recorder.log.info("%s", note)
    for warning in cluster.warnings:
        recorder.log.alert(warning)
    try:
        _run(cluster, plan, recorder, take_start)
    except DistrlError as error:
        raise cluster.explained(error) from None


def _run(deployment: Deployment, plan: Plan, recorder: Recorder, take_start: TakeStart) -> None:
    plan, budget = _on_first_gpu(plan), RestartBudget(plan.config)
    supervisor = Supervisor(plan, recorder, budget, deployment, take_start())
    while (rollback := supervisor.run()) is not None:
        if recorder.stop_request:
            recorder.warn_unsaved(rollback.cause)
            return
        budget.spend(rollback.name, rollback.cause)
        recorder.count_restart(rollback.cause, "The run goes back to its last checkpoint.")
        plan = supervisor.plan
        supervisor = Supervisor(plan, recorder, budget, deployment, _rewound(plan, recorder))


def _on_first_gpu(plan: Plan) -> Plan:
    """Ray shows each process its GPU alone, as the first."""
    specs: dict[str, Any] = {
        role: dataclasses.replace(spec, device=spec.device.partition(":")[0])
        for role in ("learner", "actor", "evaluator")
        if (spec := getattr(plan, role))
    }
    return dataclasses.replace(plan, **specs)


def _rewound(plan: Plan, recorder: Recorder) -> Checkpoint:
    start = starts.latest_checkpoint(plan, recorder.path, recorder.log.alert)
    recorder.rewind(start)
    return start


def _check_sendable(plan: Plan) -> None:
    try:
        ray.cloudpickle.dumps((plan.actor, plan.evaluator))
    except Exception as error:
        raise InputError(
            f"the env's class or factory cannot be sent to the actors: {error}. Create that object "
            "inside it, move it to a file (env.id=file.py:Class), or set runtime=inline."
        ) from None
