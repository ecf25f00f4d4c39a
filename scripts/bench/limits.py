"""What one shard, the broadcast, the coordinator and the driver can each take. See also loader.py.

    .venv/bin/python scripts/bench/limits.py

The work is that of the apex-atari preset on Ms. Pac-Man, whose frames compress least, in real Ray
processes. Each rate is for one CPU second of the part's own process, all threads counted, so it
holds where each part has a core to itself.
"""

import dataclasses
import itertools
import pickle
import statistics
import tempfile
import time
from collections.abc import Callable
from pathlib import Path

import numpy as np
import psutil
import torch

from distrl.config.values import Position
from distrl.replay.chunk import Chunk, ChunkId
from distrl.replay.flow.control import RolloutReport
from distrl.replay.samples import ShardStatus
from distrl.roles.messages import RolloutJob, TrainReport
from distrl.roles.weights import LocalStore, Weights, WeightsReceiver
from distrl.runtime.plan import Plan, make_plan
from distrl.runtime.ray.launch import startup
from distrl.runtime.ray.launch.worker_setup import WorkerSetup
from distrl.storage.checkpoints.archive import Archive, SavedShard
from distrl.watchdog import Watchdog

ray = startup.import_ray()
from distrl.runtime.ray.workers.links import ObjectStore  # noqa: E402
from distrl.runtime.ray.workers.services import CoordinatorProcess, ShardProcess, StatusRequest  # noqa: E402

SETTINGS = {"env.id": "MsPacmanNoFrameskip-v4", "actors.count": 1, "actors.envs_each": 1}
SETTINGS |= {"replay.capacity": 200_000, "eval.every_steps": None}
SECONDS = 1.5


class Reader:
    """Follows the weights as an actor does."""

    def follow(self, weights: Weights) -> None:
        WeightsReceiver(
            lambda changes: [one.copy() for one in changes["weights"].values()], ObjectStore()
        ).follow(weights)


def report(what: str, work: Callable[[], float], pid: int | None = None) -> None:
    """`work` returns how much it did."""
    process, rates = psutil.Process(pid), []
    work()
    for _ in range(3):
        done, before, end = 0.0, sum(process.cpu_times()[:2]), time.monotonic() + SECONDS
        while time.monotonic() < end:
            done += work()
        rates.append(done / (sum(process.cpu_times()[:2]) - before))
    spread = f"{min(rates):,.0f}–{max(rates):,.0f}"
    print(f"| {what} | {statistics.median(rates):,.0f} | {spread} |", flush=True)


def start(kind: type, *arguments: object) -> tuple:
    handle = ray.remote(kind).options(num_cpus=0).remote(*arguments)
    return handle, ray.get(handle.enter.remote(WorkerSetup(), 0))[0]


def played(plan: Plan) -> list[Chunk]:
    chunks: list[Chunk] = []
    actor = plan.actor.open(0, LocalStore(), lambda chunk, _: chunks.append(chunk), Watchdog())
    for _ in range(40):
        rollout = RolloutJob(
            plan.coordinator.flow.spec.rollout_steps, Weights(), Position(0, 0, 0, 1)
        )
        actor.play(rollout, lambda: False)
    return chunks


def replay(plan: Plan, folder: Path) -> dict[str, float]:
    chunks, sequence = played(plan), itertools.count()
    shard, pid = start(ShardProcess)
    ray.get(shard.start.remote(plan.shard(0, folder)))

    def call(_: int, method: str, *arguments: object):
        return ray.get(shard.call.remote(method, *arguments))

    def insert() -> int:
        for chunk in chunks:
            anew = dataclasses.replace(chunk, id=ChunkId(0, 0, next(sequence)))
            call(0, "insert", anew, np.ones(chunk.transitions))
        return sum(chunk.transitions for chunk in chunks)

    def save() -> int:
        archive = Archive(folder, plan.actor.layout.packed, call)
        archive.shards = [SavedShard()]
        archive.pull(0)
        return call(0, "status").size

    report("a shard: transitions inserted", insert, pid)
    while call(0, "status").size < plan.config.replay.capacity:
        insert()
    report("a shard: transitions handed over for saving", save, pid)
    report("the driver: transitions saved", save)
    status = call(0, "status")
    return {
        "a transition in a shard": status.nbytes / status.size,
        "a transition on its way there": len(pickle.dumps(chunks))
        / sum(chunk.transitions for chunk in chunks),
    }


def broadcast(plan: Plan) -> None:
    model, weights = plan.agent.model(), Weights()
    for count in (1, 8):
        readers = [ray.remote(Reader).options(num_cpus=0).remote() for _ in range(count)]

        def publish(readers: list = readers) -> int:
            nonlocal weights
            weights = weights.updated(0, model.publish(), ObjectStore())
            ray.get([reader.follow.remote(weights) for reader in readers])
            return 1

        report(f"the learner: versions published to {count} readers", publish)


def coordinate(plan: Plan, actors: int) -> None:
    """Every actor asks at once, and is answered at once, as when both sides run free."""
    spec = dataclasses.replace(plan.coordinator, actors=actors)
    coordinator, pid = start(CoordinatorProcess, spec, None)
    weights = Weights().updated(0, plan.agent.model().publish(), ObjectStore())
    ray.get(coordinator.start.remote(TrainReport(0, weights)))
    status = ShardStatus(0, 1, 1, 1.0, 1, 0)

    def rollouts() -> int:
        reports = (RolloutReport(one, 128, [], 0, 1.0, [status]) for one in range(actors))
        ray.get([coordinator.next_job.remote(("actor", one.actor, 0), one) for one in reports])
        ray.get(coordinator.status.remote(StatusRequest(actors)))
        return actors

    report(f"the coordinator: rollouts, among {actors:,} actors", rollouts, pid)


def main() -> None:
    torch.set_num_threads(1)
    plan = make_plan("apex-atari", SETTINGS)
    print("| part | a CPU second | range |\n|---|---|---|")
    with startup.private_ray(2, None, 2**30), tempfile.TemporaryDirectory() as folder:
        sizes = replay(plan, Path(folder)) | {"the weights": plan.footprint.nbytes}
        broadcast(plan)
        for actors in (360, 3600):
            coordinate(plan, actors)
    print(*(f"{what}: {size:,.0f} bytes" for what, size in sizes.items()), sep="\n")


if __name__ == "__main__":
    main()
