import math

import numpy as np
from hypothesis import given
from hypothesis import strategies as st

from distrl.compiled import compiled
from distrl.replay.tree import SumTree


@given(st.integers(1, 700), st.data())
def test_agrees_with_a_cumulative_sum(capacity, data):
    tree, plain = SumTree(capacity), np.zeros(capacity)
    change = st.tuples(st.integers(0, capacity - 1), st.integers(0, 50))
    for changes in data.draw(st.lists(st.lists(change, min_size=1), min_size=1, max_size=5)):
        tree.set(*zip(*changes, strict=True))
        for slot, weight in changes:
            plain[slot] = weight
        assert tree.total == plain.sum()
        targets = np.arange(0, plain.sum(), 0.5)
        assert np.array_equal(tree.find(targets), plain.cumsum().searchsorted(targets, "right"))


def test_only_filled_slots_are_drawn_even_at_the_ends():
    tree = SumTree(1000)
    tree.set([17, 500, 640], [0.1, 0.2, 0.3])
    targets = [0, 0.1, tree.total, np.nextafter(tree.total, 1), 2 * tree.total]
    assert tree.find(targets).tolist() == [17, 500, 640, 640, 640]


def test_a_million_wild_priorities_leave_no_drift():
    rng, tree = np.random.default_rng(0), SumTree(1000)
    for _ in range(1000):
        tree.set(rng.integers(1000, size=1000), 10 ** rng.uniform(-8, 8, 1000))
    assert math.isclose(tree.total, math.fsum(tree.leaves), rel_tol=1e-14)
    tree.set(np.arange(1000), np.where(np.arange(1000) == 3, 1e-8, 0))
    assert tree.total == 1e-8
    assert set(tree.find(np.linspace(0, 1e-8, 100))) == {3}


def test_code_is_compiled_also_where_no_cache_can_be_written():
    homeless = {}
    exec(compile("def twice(x): return 2 * x", "/nowhere/twice.py", "exec"), homeless)
    twice = compiled(homeless["twice"])
    assert twice(21) == 42
    assert twice.signatures
