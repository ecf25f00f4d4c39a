"""Every random stream of a run, derived from its one seed."""

import random
import sys
from collections.abc import Iterator
from contextlib import contextmanager
from enum import IntEnum

import numpy as np


class Role(IntEnum):
    """Who draws from a stream. The numbers enter the seed, so they never change."""

    ACTOR = 0
    SHARD = 1
    LEARNER = 2
    EVALUATOR = 3
    PLAYER = 4
    """The trials of an env before a run, and in `distrl check`."""
    EPISODE = 5
    """One episode of an evaluation."""


def stream(seed: int, role: Role, index: int = 0, restart: int = 0) -> np.random.Generator:
    """A generator that shares nothing with that of any other seed, role, index or restart."""
    return np.random.default_rng(np.random.SeedSequence(seed, spawn_key=(role, index, restart)))


def draw_seed(rng: np.random.Generator) -> int:
    """A seed for a library that takes an integer. ALE takes no more than 31 bits."""
    return int(rng.integers(2**31 - 1))


def seed_globals(rng: np.random.Generator, with_torch: bool = True) -> None:
    """Seeds the streams of `random`, `np.random` and torch, from which many envs draw."""
    random.seed(draw_seed(rng))
    np.random.seed(draw_seed(rng))
    seed = draw_seed(rng)
    if with_torch and (torch := sys.modules.get("torch")):
        torch.default_generator.manual_seed(seed)


@contextmanager
def global_streams(rng: np.random.Generator | None = None) -> Iterator[None]:
    """Puts the global streams back after the block, in which they start from `rng`, if given."""
    torch = sys.modules.get("torch")
    pythons, numpys = random.getstate(), np.random.get_state(legacy=False)
    torchs = torch.get_rng_state() if torch else None
    try:
        if rng is not None:
            seed_globals(rng)
        yield
    finally:
        random.setstate(pythons)
        np.random.set_state(numpys)
        if torch:
            torch.set_rng_state(torchs)
