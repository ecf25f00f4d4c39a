"""From logged rows to steps: their order, where episodes end, and where they are only cut."""

from typing import NamedTuple

import numpy as np

from distrl.arrays import Array
from distrl.config.data import DataSettings
from distrl.errors import InputError
from distrl.replay.logs import Layout
from distrl.storage.logs.columns import Block

STRETCH_ROWS, MOST_STRETCHES = 50, 400
"""A table with no episodes is held out in stretches: of at least so many rows, and so many."""
REGULAR, SLACK = 0.8, 1.5
"""If this share of the pauses are about alike, a gap is a pause of so many times theirs."""
IRREGULAR_SLACK = 10
"""Otherwise it is one of so many times their 95th percentile."""


class Reading(NamedTuple):
    """How the rows were read, with counts."""

    rows: int
    episodes: int | None
    terminations: int
    gaps: int = 0
    max_gap: float | None = None
    incomplete: int = 0
    """Rows that lack an action, a reward or, for an env, an observation."""


def laid_out(
    blocks: dict[str, Block], is_seen: Array, settings: DataSettings
) -> tuple[Layout, Reading]:
    """`is_seen` says which rows have an observation that can be used. It takes the blocks of the
    episode and the time away."""
    has_labels = "episode" in blocks
    order, is_last, pauses = _ordered(blocks)
    if "terminated" in blocks:
        ends = blocks["terminated"].values[order, 0] == 1
    else:
        ends = is_last & (has_labels and bool(settings.terminated))
    is_last, has_episodes = is_last | ends, has_labels or ends.any()
    max_gap = None if pauses is None else _max_gap(pauses[~is_last], settings)
    is_gap = ~is_last & (max_gap is not None and pauses is not None and pauses > max_gap)
    del pauses
    is_whole = is_seen & ~np.isnan(blocks["reward"].values[:, 0])
    is_whole = (is_whole & ~np.isnan(blocks["action"].values).any(1))[order]
    step = is_whole & (ends | (~is_last & ~is_gap & np.roll(is_seen[order], -1)))
    if not step.any():
        raise InputError(
            "no row has an action, a reward and a row that follows it. Check data.episode, "
            "data.time and data.max_gap."
        )
    counts = int(is_last.sum()) if has_episodes else None, int((step & ends).sum())
    reading = Reading(len(order), *counts, int(is_gap.sum()), max_gap, int((~is_whole).sum()))
    is_first = np.roll(is_last, 1)
    if not has_episodes:
        is_first[:: max(STRETCH_ROWS, -(-len(order) // MOST_STRETCHES))] = True
    start = step & is_first if has_episodes else step
    return _layout(order, step, step & ends, is_first, start), reading


def _layout(order: Array, step: Array, terminal: Array, is_first: Array, start: Array) -> Layout:
    """A step that no row of its own episode follows gets one more, for its next observation."""
    needs_more = terminal | (step & np.roll(is_first, -1))
    is_shown = step | np.roll(step & ~needs_more, 1)
    rows = np.arange(len(step), dtype=order.dtype).repeat(is_shown.astype(np.int8) + needs_more)
    is_own = np.append(True, rows[1:] != rows[:-1])
    episode = is_first.cumsum(dtype=np.int32)[rows] - 1
    source = order[rows + ~(is_own | terminal[rows])]
    return Layout(source, episode, *(one[rows] & is_own for one in (step, terminal, start)))


def _ordered(blocks: dict[str, Block]) -> tuple[Array, Array, Array | None]:
    """The rows in order; which are the last of their episodes; and the pause after each."""
    names, label = list[str](), np.zeros(len(blocks["reward"].values), np.int32)
    if "episode" in blocks:
        names = list(blocks["episode"].columns[0].texts)
        label = _filled(blocks.pop("episode"), "an episode")[:, 0].astype(np.int32)
    if "time" not in blocks:
        order = label.argsort(kind="stable").astype(np.int32)
        return order, np.diff(label[order], append=-1) != 0, None
    name, times = blocks["time"].columns[0].name, _filled(blocks.pop("time"), "a time").T
    orders = [_by_time(one, label, names or [""]) for one in times]
    order = orders[0]
    if not all(np.array_equal(order, one) for one in orders[1:]):
        raise InputError(
            f"the dates in column `{name}` can be read in several ways, and the order of the rows "
            "depends on it. Set data.dates to day_first, month_first or year_first."
        )
    is_last = np.diff(label[order], append=np.int32(-1)) != 0
    pauses = min(times, key=np.ptp)[order]
    pauses[:-1] = np.diff(pauses)
    if (same := (pauses == 0) & ~is_last).any():
        first, second = sorted(order[same.argmax() :][:2] + 1)
        raise InputError(
            f"rows {first} and {second} have the same time in column `{name}`, so their order is "
            "unknown. Remove a repeated row, set data.episode, or give exact times in UTC."
        )
    return order, is_last, pauses


def _by_time(time: Array, label: Array, names: list[str]) -> Array:
    """Episodes go by their first times and then by their names, whatever the order of the rows."""
    np.minimum.at(first := np.full(len(names), np.inf), label, time)
    ranks = np.lexsort([np.array(names), first]).argsort().astype(np.int32)
    return np.lexsort([time, ranks[label]]).astype(np.int32)


def _max_gap(pauses: Array, settings: DataSettings) -> float | None:
    if settings.max_gap != "auto":
        return settings.max_gap
    some = pauses[:: 1 + len(pauses) // 1_000_003]
    if not len(some):
        return None
    usual, long = np.quantile(some, [0.5, 0.95], method="lower").tolist()
    is_regular = np.mean(np.abs(some / usual - 1) < 0.25) >= REGULAR
    return float(SLACK * usual if is_regular else IRREGULAR_SLACK * long)


def _filled(block: Block, what: str) -> Array:
    if (empty := np.isnan(block.values[:, 0])).any():
        raise InputError(
            f"row {empty.argmax() + 1} is empty in column `{block.columns[0].name}`. Give each row "
            f"{what}, or remove that row."
        )
    return block.values
