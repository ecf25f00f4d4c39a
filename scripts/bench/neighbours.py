"""The dictionary's search against exact faiss, on one thread.

    .venv/bin/python scripts/bench/neighbours.py             # MFEC at 10⁵ and 10⁶ keys
    .venv/bin/python scripts/bench/neighbours.py --run RUN   # a run's own dictionaries

Recall is the share of the true neighbours that are found. Queries come 8 at a time, as an actor's
do. MFEC's are the keys that it is about to insert, so inserts and indexing go on throughout.
"""

import argparse
import statistics
import time

import faiss
import frames
import numpy as np
import torch

import distrl
from distrl.agents.mfec import Mfec, highest_return
from distrl.networks.devices import CPU, as_tensors
from distrl.networks.dictionary.dictionary import Dictionary
from distrl.networks.dictionary.writer import DictionaryWriter, Visits
from distrl.roles.weights import LocalStore, Weights, WeightsReceiver

BATCH, WRITE, ROUND = 8, 512, 6144
HEADING = "| keys | recall | µs a query | range | exact faiss, µs | ratio |\n" + "|---" * 6 + "|"


def timed(search, queries: np.ndarray) -> tuple[np.ndarray, float]:
    started = time.perf_counter()
    found = [search(queries[first : first + BATCH]) for first in range(0, len(queries), BATCH)]
    return np.vstack(found), 1e6 * (time.perf_counter() - started) / len(queries)


def compare(dictionary: Dictionary, queries: np.ndarray, count: int) -> tuple[float, float, float]:
    """Recall and both times. Faiss gets the better of its two exact methods, on fewer queries."""
    found, ours = timed(lambda some: dictionary.nearest(some, count), queries)
    keys, times = dictionary.keys.rows(), []
    for threshold in (1, 2**30):
        faiss.cvar.distance_compute_blas_threshold, usual = (
            threshold,
            faiss.cvar.distance_compute_blas_threshold,
        )
        true, micros = timed(lambda some: faiss.knn(some, keys, count)[1], queries[::32])
        faiss.cvar.distance_compute_blas_threshold = usual
        times.append(micros)
    recall = np.mean([np.isin(a, b).mean() for a, b in zip(true, found[::32], strict=True)])
    return float(recall), ours, min(times)


def row(size: int, rounds: list[tuple[float, ...]]) -> str:
    recall, ours, exact = zip(*rounds, strict=True)
    fast, slow = statistics.median(ours), statistics.median(exact)
    return (
        f"| {size:,} | {np.mean(recall):.3f} | {fast:.0f} | {min(ours):.0f}–{max(ours):.0f} "
        f"| {slow:,.0f} | {slow / fast:.1f} |"
    )


def mfec(sizes: list[int]) -> None:
    keys, store, weights = frames.keys(max(sizes) + 3 * ROUND + 2 * WRITE), LocalStore(), Weights()
    settings = Mfec.Settings(name="mfec")
    written, copy = (Dictionary(64, settings.probes) for _ in range(2))
    writer, follower = (
        DictionaryWriter(written, len(keys), settings.exact_entries),
        WeightsReceiver(copy.receive, store),
    )

    def write() -> None:
        numbers = np.arange(len(written), len(written) + WRITE)
        writer.write(Visits(keys[numbers], numbers, numbers * 1.0), highest_return, False)

    for size in sizes:
        while len(written) < size:
            write()
        rounds = []
        for _ in range(3):
            parts = []
            for _ in range(ROUND // WRITE):
                weights = weights.updated(0, written.publish(), store)
                follower.follow(weights)
                parts.append(compare(copy, keys[len(written) :][:WRITE], 11))
                write()
            rounds.append(tuple(np.mean(parts, axis=0)))
        print(row(size, rounds), flush=True)


def of_run(run: str) -> None:
    """Its largest dictionary, asked about the steps that its policy takes."""
    policy = distrl.load_policy(run, last=True)
    env, model, queries = policy.make_env(), policy._model.module, []
    observation, _ = env.reset(seed=0)
    for _ in range(2048):
        queries.append(model.look_up(as_tensors(policy._encode(observation, None), CPU))[0][0])
        observation, _, terminated, truncated, _ = env.step(policy.act(observation))
        if terminated or truncated:
            observation, _ = env.reset()
    largest, count = max(model.dictionaries, key=len), model.settings.neighbors
    print(row(len(largest), [compare(largest, np.array(queries), count) for _ in range(3)]))


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--run")
    parser.add_argument("--sizes", type=int, nargs="+", default=[10**5, 10**6])
    arguments = parser.parse_args()
    torch.set_num_threads(1)
    faiss.omp_set_num_threads(1)
    print(HEADING)
    of_run(arguments.run) if arguments.run else mfec(arguments.sizes)
