"""MFEC's keys of distinct frames of Ms. Pac-Man under random play. They are kept in .peers/."""

import multiprocessing
import os
from concurrent.futures import ProcessPoolExecutor

import ale_py
import gymnasium as gym
import numpy as np
from harness import HERE

FILE = HERE.parent.parent / ".peers" / "keys.npy"
PLAYERS = 2


def play(seed: int, count: int) -> dict[int, np.ndarray]:
    """Keys by their frame's hash, in the order in which they were seen."""
    gym.register_envs(ale_py)
    envs = ale_py.AtariVectorEnv("ms_pacman", num_envs=8, num_threads=1, stack_num=1)
    envs.reset(seed=100 * seed)
    projection = np.random.default_rng(0).standard_normal((84 * 84, 64), np.float32) / 255 / 8
    rng, keys = np.random.default_rng(seed), {}
    while len(keys) < count:
        frames = envs.step(rng.integers(9, size=8))[0].reshape(8, -1)
        keys.update(zip((hash(one.tobytes()) for one in frames), frames @ projection, strict=True))
    return keys


def keys(count: int) -> np.ndarray:
    if not FILE.exists() or len(np.load(FILE, mmap_mode="r")) < count:
        # Its idle threads would spin, and take the cores from the games.
        os.environ["OPENBLAS_NUM_THREADS"] = "1"
        with ProcessPoolExecutor(PLAYERS, multiprocessing.get_context("spawn")) as pool:
            played = pool.map(play, range(PLAYERS), [int(1.02 * count / PLAYERS)] * PLAYERS)
            distinct = {name: key for one in played for name, key in one.items()}
        FILE.parent.mkdir(exist_ok=True)
        np.save(FILE, np.array(list(distinct.values())))
    return np.load(FILE)[:count]
