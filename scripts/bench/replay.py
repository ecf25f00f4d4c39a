"""Items per second from a replay of 2²⁰ items of 8 floats: sample 512, then set their priorities.

Both sides gather the observation, the next one, action, reward and end, and compute the weights.
"""

import sys
import time
from collections.abc import Callable

import numpy as np
from harness import compare, last_json, peer_python

SIZE, WIDTH, BATCH, SECONDS = 2**20, 8, 512, 2.0
rng = np.random.default_rng(0)


def ours() -> Callable[[np.ndarray], None]:
    from distrl.replay.chunk import Chunk, ChunkId, ReturnRule
    from distrl.replay.items import Items
    from distrl.replay.sampler import ShardedSampler
    from distrl.replay.shard import Shard, ShardSpec

    shard, sampler = (
        Shard(ShardSpec(0, SIZE, 0.6, Items(ReturnRule(0.99)))),
        ShardedSampler(BATCH, rng),
    )
    stepped, no = np.arange(1025) < 1024, np.zeros(1025, bool)
    for sequence in range(SIZE // 1024):
        frames = {"observation": rng.random((1025, WIDTH), np.float32)}
        columns = (np.zeros(1025, int), rng.random(1025), stepped, no, no, no, stepped, {})
        shard.insert(Chunk(ChunkId(0, 0, sequence), frames, *columns), rng.random(1024) + 0.01)

    def once(priorities: np.ndarray) -> None:
        batches = sampler.mix([shard.sample(BATCH)], np.ones(1), beta=0.4)
        shard.update(*batches.updates(priorities))

    return once


def theirs() -> Callable[[np.ndarray], None]:
    from cpprb import PrioritizedReplayBuffer

    shapes = {"obs": WIDTH, "next_obs": WIDTH, "act": 1, "rew": 1, "done": 1}
    buffer = PrioritizedReplayBuffer(
        SIZE, {name: {"shape": n} for name, n in shapes.items()}, alpha=0.6
    )
    columns = {name: rng.random((SIZE, n), np.float32) for name, n in shapes.items()}
    buffer.add(**columns, priorities=rng.random(SIZE) + 0.01)
    return lambda priorities: buffer.update_priorities(
        buffer.sample(BATCH, beta=0.4)["indexes"], priorities
    )


def items_per_second(once: Callable[[np.ndarray], None]) -> float:
    priorities = rng.random((100, BATCH)) + 0.01
    once(priorities[0])
    count, started = 0, time.perf_counter()
    while time.perf_counter() - started < SECONDS:
        for row in priorities:
            once(row)
        count += priorities.size
    return count / (time.perf_counter() - started)


if __name__ == "__main__":
    if sys.argv[1:]:
        print(items_per_second({"ours": ours, "theirs": theirs}[sys.argv[1]]()))
    else:
        contenders = {
            "distrl": lambda: last_json(sys.executable, __file__, "ours"),
            "cpprb": lambda: last_json(peer_python("sb3"), __file__, "theirs"),
        }
        compare(contenders, "cpprb", "items/s", rounds=3)
