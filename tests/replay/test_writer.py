"""The chunk writer and the windows, against transitions worked out step by step."""

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from distrl.envs.stepping.records import Outcome
from distrl.replay.chunk import ReturnRule, stack_rows
from distrl.replay.writer import ChunkLayout, ChunkWriter


def rows_of(env, episodes):
    """(observation, stepped, reward, terminated, truncated) for each row; observations are ids."""
    rows = []
    for length, terminates in episodes:
        for step in range(length + 1):
            last = step == length - 1
            name = 1000 * env + len(rows)
            reward = float(name % 7 - 2) * (step < length)
            rows.append((name, step < length, reward, last and terminates, last and not terminates))
    return rows


def plain_transitions(rows, n, stack, gamma):
    found, start = {}, 0
    for first, row in enumerate(rows):
        if not row[1]:
            start = first + 1
            continue
        total, discount, end = 0.0, 1.0, first
        while end - first < n and rows[end][1]:
            total += discount * rows[end][2]
            discount *= 0.0 if rows[end][3] else gamma
            end += 1
        frames = [
            [rows[max(start, at - back)][0] for back in range(stack)][::-1] for at in (first, end)
        ]
        found[row[0]] = (*frames, total, discount)
    return found


def written(streams, layout, flushes, gamma):
    writer, chunks = ChunkWriter(layout, len(streams), actor=0), []
    idle = (-1, False, 0.0, False, False)
    for time in range(max(map(len, streams))):
        now = [rows[time] if time < len(rows) else idle for rows in streams]
        name, stepped, *rest = map(np.array, zip(*now, strict=True))
        writer.append({"x": name[:, None]}, name, {}, Outcome(stepped, *rest, stepped & False, []))
        if time in flushes:
            chunks.append(writer.flush())
    found = {}
    for chunk in filter(None, [*chunks, writer.flush()]):
        row, length, reward, discount = ReturnRule(gamma, layout.n_step or 99).windows(chunk)
        frames = chunk.plain_frames()["x"][:, 0]
        stacks = [
            frames[stack_rows(at, chunk.ages()[at], layout.stack)].tolist()
            for at in (row, row + length)
        ]
        for name, *transition in zip(chunk.action[row], *stacks, reward, discount, strict=True):
            assert name not in found, "a step was written twice"
            found[name] = tuple(transition)
    return found


@given(
    envs=st.lists(
        st.lists(st.tuples(st.integers(1, 12), st.booleans()), min_size=1, max_size=6),
        min_size=1,
        max_size=4,
    ),
    n=st.none() | st.integers(1, 6),
    stack=st.integers(1, 4),
    flushes=st.sets(st.integers(0, 70), max_size=40),
    packed=st.booleans(),
)
def test_every_step_gives_exactly_its_own_transition(envs, n, stack, flushes, packed):
    streams = [rows_of(env, episodes) for env, episodes in enumerate(envs)]
    expected = {}
    for rows in streams:
        expected |= plain_transitions(rows, n or 99, stack, 0.5)
    layout = ChunkLayout(n, stack, frozenset({"x"} if packed else ()))
    assert written(streams, layout, flushes, 0.5) == expected


@pytest.mark.parametrize("terminates", [True, False])
def test_windows_longer_than_chunks_and_episodes(terminates):
    rows = [
        (name, on, float(on), *ends)
        for name, on, _, *ends in rows_of(0, [(length, terminates) for length in (1, 2, 7)])
    ]
    found = written([rows], ChunkLayout(5), range(3, 20, 4), gamma=0.5)
    lengths = [1, 2, 1, 5, 5, 5, 4, 3, 2, 1]
    reaches_end = [True, True, True, False, False, True, True, True, True, True]
    assert [found[name][2:] for name in sorted(found)] == [
        (2 - 2 * 0.5**m, 0.0 if terminates and ends else 0.5**m)
        for m, ends in zip(lengths, reaches_end, strict=True)
    ]


def test_an_endless_episode_takes_bounded_memory():
    writer, on, off = (
        ChunkWriter(ChunkLayout(3, 4), 1, actor=0),
        np.ones(1, bool),
        np.zeros(1, bool),
    )
    for time in range(2000):
        writer.append(
            {"x": np.zeros((1, 1))}, np.zeros(1), {}, Outcome(on, np.zeros(1), off, off, off, [])
        )
        if time % 10 == 9:
            assert len(writer.flush().owned) <= 16
    assert max(map(len, writer._tables.values())) <= 32
