"""Putting episodes together again from the pieces in which a file holds them."""

from collections import defaultdict, deque
from typing import NamedTuple

import numpy as np

from distrl.arrays import MASK, Array
from distrl.replay.chunk import STEP_COLUMNS, Chunk, stack_rows
from distrl.storage import files


class _Piece(NamedTuple):
    first_row: int
    last_row: int
    """The one that holds only the observation after its last step."""
    first_seen: str
    last_seen: str | None
    """Checksums of those two observations. None if its episode is over."""


def stitched(chunks: list[Chunk], stack: int) -> Chunk:
    """All their steps and columns, but no frames.

    A piece that stops short goes on with one that begins at the same observation, if there is one.
    """
    rows = np.concatenate(episode_rows(chunks, stack))
    steps = {name: np.concatenate([getattr(one, name) for one in chunks]) for name in STEP_COLUMNS}
    columns = {
        name: np.concatenate([chunk.columns[name] for chunk in chunks])[rows]
        for name in chunks[0].columns
    }
    return Chunk(chunks[0].id, {}, columns=columns, **{k: v[rows] for k, v in steps.items()})


def episode_rows(chunks: list[Chunk], stack: int) -> list[Array]:
    """Of the chunks laid end to end: each episode's steps, and its last observation."""
    starts = np.cumsum([0, *(len(chunk.owned) for chunk in chunks)])
    pieces = [
        piece
        for chunk, start in zip(chunks, starts.tolist(), strict=False)
        for piece in _pieces(chunk, start, stack)
    ]
    return list(map(_rows, _chains(pieces)))


def _pieces(chunk: Chunk, start: int, stack: int) -> list[_Piece]:
    frames = [values for key, values in chunk.plain_frames().items() if key != MASK]
    ages, is_over = chunk.ages(), chunk.terminated | chunk.truncated

    def seen(row: int) -> str:
        rows = stack_rows(np.array(row), np.array(ages[row]), stack)
        return files.checksum(b"".join(values[rows].tobytes() for values in frames))

    edges = np.diff(chunk.owned, prepend=False).nonzero()[0].reshape(-1, 2).tolist()
    return [
        _Piece(start + first, start + last, seen(first), None if is_over[last - 1] else seen(last))
        for first, last in edges
    ]


def _chains(pieces: list[_Piece]) -> list[list[_Piece]]:
    waiting: defaultdict[str | None, deque[_Piece]] = defaultdict(deque)
    for piece in pieces:
        waiting[piece.first_seen].append(piece)
    continued = {piece.last_seen for piece in pieces}
    chains = []
    # Beginnings go first, or a middle piece could take the rest of its episode from them.
    for seen in sorted(waiting, key=lambda seen: seen in continued):
        while waiting[seen]:
            chains.append(chain := [waiting[seen].popleft()])
            while following := waiting.get(chain[-1].last_seen):
                chain.append(following.popleft())
    return chains


def _rows(chain: list[_Piece]) -> Array:
    steps = [np.arange(piece.first_row, piece.last_row) for piece in chain]
    return np.concatenate([*steps, [chain[-1].last_row]])
