"""The memory that MFEC's dictionary takes on one node, and the bytes sent, with some readers.

    .venv/bin/python scripts/bench/sharing.py --keys 1000000 --readers 8

This process writes and publishes as the learner does. Each reader is a Ray process that follows and
searches as an actor does. Memory is the growth of the sum of their proportional set sizes, in which
a shared page counts once.
"""

import argparse

import frames
import numpy as np
import psutil

from distrl.agents.mfec import Mfec, MfecPolicy, highest_return
from distrl.networks.dictionary.dictionary import Dictionary
from distrl.networks.dictionary.writer import DictionaryWriter, Visits
from distrl.roles.weights import Weights, WeightsReceiver
from distrl.runtime.ray.launch import startup

ray = startup.import_ray()
from distrl.runtime.ray.workers.links import ObjectStore  # noqa: E402

WRITE, WRITES = 512, 36
SETTINGS = Mfec.Settings(name="mfec")


class Reader:
    def __init__(self) -> None:
        self._dictionary = Dictionary(64, SETTINGS.probes)
        self._receiver = WeightsReceiver(self._dictionary.receive, ObjectStore())

    def search(self, weights: Weights, queries: np.ndarray) -> None:
        self._receiver.follow(weights)
        slots = self._dictionary.nearest(queries, SETTINGS.neighbors)
        MfecPolicy.estimate(None, self._dictionary, queries, np.zeros(len(queries), int), slots)

    def memory(self) -> int:
        return psutil.Process().memory_full_info().pss


def memory(readers: list) -> int:
    return psutil.Process().memory_full_info().pss + sum(
        ray.get([reader.memory.remote() for reader in readers])
    )


def measure(keys: np.ndarray, size: int, count: int) -> str:
    readers = [ray.remote(Reader).options(num_cpus=0).remote() for _ in range(count)]
    before, weights, sent = memory(readers), Weights(), []
    written = Dictionary(64, SETTINGS.probes)
    writer = DictionaryWriter(written, len(keys), SETTINGS.exact_entries)
    while len(sent) <= WRITES:
        numbers = np.arange(len(written), len(written) + WRITE)
        writer.write(Visits(keys[numbers], numbers, numbers * 1.0), highest_return, False)
        if len(written) >= size - WRITE:
            changes = written.publish()
            sent.append(sum(array.nbytes for array in changes.values() if array is not None))
            weights = weights.updated(0, changes, ObjectStore())
            ray.get([reader.search.remote(weights, keys[numbers[:64]]) for reader in readers])
    grown, first, later = np.array([memory(readers) - before, sent[0], np.mean(sent[1:])]) / 2**20
    return f"| {size:,} | {count} | {grown:,.0f} | {first:,.0f} | {later:.2f} |"


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--keys", type=int, default=10**6)
    parser.add_argument("--readers", type=int, default=8)
    arguments = parser.parse_args()
    frame_keys = frames.keys(arguments.keys + (WRITES + 2) * WRITE)
    print("| keys | readers | memory, MiB | first sent, MiB | then, for 512 new keys |")
    with startup.private_ray(arguments.readers, None, 2**31):
        print(measure(frame_keys, arguments.keys, arguments.readers))
