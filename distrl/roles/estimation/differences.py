"""Where a policy acts otherwise than the logs."""

from collections.abc import Iterator
from typing import Any

import numpy as np

from distrl.arrays import Array
from distrl.envs.spaces.codec import Codec
from distrl.envs.spaces.schema import NUMBERS
from distrl.roles.estimation.models import Steps

SHOWN_COLUMNS, RANGES, MOST_VALUES, MOST_COLUMNS, MOST_ROWS = 3, 4, 8, 200, 20_000
DIFFERENT = 0.2
"""Continuous actions differ from here on: a tenth of their range."""


def differences(steps: Steps, chosen: Array) -> list[dict[str, Any]]:
    """For the columns that best tell where the two differ."""
    rows, codec = steps.rows[:: 1 + len(steps.rows) // MOST_ROWS], steps.codec
    logged, own = steps.action[rows], chosen[rows]
    if codec.actions.kind == "discrete":
        commonest = np.argsort(-np.bincount(own))[:MOST_VALUES]
        differs = logged != own
        shift = (own[:, None] == commonest) * 1.0 - (logged[:, None] == commonest)
    else:
        differs, shift = (np.abs(logged - own) > DIFFERENT).any(1), own - logged
    columns = [(name, _ranges(cells, labels)) for name, cells, labels in _columns(steps, rows)]
    shift = shift - shift.mean(0)

    def spread(ranges: dict[str, Array]) -> float:
        return float(sum(one.sum() * (shift[one].mean(0) ** 2).sum() for one in ranges.values()))

    return [
        {"column": name, "range": label, "steps": float(within.mean())}
        | {"logged": _usual(logged[within], codec), "policy": _usual(own[within], codec)}
        | {"differing": float(differs[within].mean())}
        for name, ranges in sorted(columns, key=lambda one: -spread(one[1]))[:SHOWN_COLUMNS]
        for label, within in ranges.items()
    ]


def _columns(steps: Steps, rows: Array) -> Iterator[tuple[str, Array, tuple[Any, ...] | None]]:
    """Each one's name, its cells and, for a category, what each of those stands for."""
    seen, table = steps.arrays(rows), steps.codec.table
    for part in (one for one in steps.codec.parts if one.kind != "image"):
        cells = part.decode(seen[part.key][:, -1]).reshape(len(rows), -1).T[:MOST_COLUMNS]
        if table is None:
            yield from ((f"{part.key}.{place}", one, None) for place, one in enumerate(cells))
            continue
        columns = table.numbers if part.key == NUMBERS else table.categories
        for column, one in zip(columns, cells, strict=False):
            yield column.name, one, column.values and (*column.values, "empty")


def _ranges(cells: Array, labels: tuple[Any, ...] | None) -> dict[str, Array]:
    values, counts = np.unique(cells, return_counts=True)
    if labels is not None or len(values) <= MOST_VALUES:
        commonest = np.sort(values[np.argsort(-counts)[:MOST_VALUES]])
        return {str(labels[one]) if labels else f"{one:g}": cells == one for one in commonest}
    places = np.quantile(cells, np.arange(1, RANGES) / RANGES).searchsorted(cells)
    ranges = (places == place for place in np.unique(places))
    return {f"{cells[one].min():.5g} to {cells[one].max():.5g}": one for one in ranges}


def _usual(actions: Array, codec: Codec) -> str:
    """The commonest with its share, or the mean."""
    if codec.actions.kind == "discrete":
        counts = np.bincount(actions)
        return f"{codec.action_name(counts.argmax())} ({counts.max() / len(actions):.0%})"
    return codec.action_name(actions.mean(0))
