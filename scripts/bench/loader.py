"""What a batch costs the host, on its way from the shards to the learner's device.

    .venv/bin/python scripts/bench/loader.py

The work is that of the apex-atari preset on Ms. Pac-Man, at 8 samples per insert, with real Ray
processes as shards. Figures are CPU time of whole processes, all threads counted, and
the wait is the time that passes meanwhile. The device is
the CPU, and its own work (the gather from the cache, and the update) is left out.
"""

import dataclasses
import itertools
import pickle
import statistics
import time
from pathlib import Path

import numpy as np
import torch
from limits import SETTINGS, ShardProcess, played, ray, start

from distrl.replay.chunk import Chunk, ChunkId
from distrl.replay.flow.control import TrainJob
from distrl.roles.learner.loader import Loader
from distrl.roles.learner.placement import Placement
from distrl.runtime.plan import make_plan
from distrl.runtime.ray.launch import startup

SAMPLES_PER_INSERT, ROUNDS, SECONDS = 8, 5, 2.0


def cpu_seconds(pids: list[int]) -> float:
    """From each process's CPU clock, which is finer than its count of ticks."""
    return sum(time.clock_gettime((~pid << 3) | 2) for pid in pids)


def measure(chunks: list[Chunk], count: int, cache: bool) -> None:
    settings = {"replay.shards": count, "learner.device": "cpu", "learner.device_cache": cache}
    plan = make_plan("apex-atari", SETTINGS | settings)
    shards, pids = zip(*(start(ShardProcess) for _ in range(count)), strict=True)
    ray.get([shard.start.remote(plan.shard(i, Path())) for i, shard in enumerate(shards)])
    supply, replies = enumerate(itertools.cycle(chunks)), []

    def insert(transitions: float) -> float:
        """Returns what is still owed, since chunks are whole."""
        while transitions > 0:
            sequence, chunk = next(supply)
            anew = dataclasses.replace(chunk, id=ChunkId(0, 0, sequence))
            ray.get(
                shards[sequence % count].call.remote("insert", anew, np.ones(chunk.transitions))
            )
            transitions -= chunk.transitions
        return transitions

    def draw(requests: dict) -> list:
        answers = ray.get([shards[i].call.remote("sample", *one) for i, one in requests.items()])
        replies.extend(answers)
        return answers

    placement = Placement(plan.learner)
    loader, batches = Loader(placement, draw, np.random.default_rng(0)), placement.batches_per_call
    errors = np.random.default_rng(0).random((batches, plan.config.learner.batch_size), np.float32)

    def fetch() -> None:
        replies.clear()
        loader.give_back(loader.fetch(TrainJob(0, batches, [1.0] * count)).drawn, errors)

    for _ in range(3):  # Until every ring has been written all round.
        owed = insert(plan.config.replay.capacity / 2)
        fetch()
    rounds = []
    for _ in range(ROUNDS):
        spent, calls, end = np.zeros(3), 0, time.monotonic() + SECONDS
        while time.monotonic() < end:
            owed = insert(owed + errors.size / SAMPLES_PER_INSERT)
            before = time.process_time(), cpu_seconds(pids), time.monotonic()
            fetch()
            spent += np.subtract((time.process_time(), cpu_seconds(pids), time.monotonic()), before)
            calls += 1
        rounds.append(1000 * spent / (calls * batches))
    times = (
        f"{statistics.median(one):.2f} ({min(one):.2f}–{max(one):.2f})"
        for one in zip(*rounds, strict=True)
    )
    sent = len(pickle.dumps(replies)) / batches / 1000
    way = "cached" if cache else "streamed"
    print(f"| {way} | {count} | {batches} | {' | '.join(times)} | {sent:,.0f} |", flush=True)
    for shard in shards:
        ray.kill(shard)


def main() -> None:
    torch.set_num_threads(1)
    chunks = played(make_plan("apex-atari", SETTINGS))
    print(
        "| batches are | shards | batches a call | loader, ms | shards, ms | wait, ms | sent, kB |"
    )
    print("|---|---|---|---|---|---|---|")
    with startup.private_ray(2, None, 2**30):
        for cache, count in itertools.product((True, False), (1, 6)):
            measure(chunks, count, cache)


if __name__ == "__main__":
    main()
