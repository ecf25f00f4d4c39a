"""The columns of a table of logs, as a policy takes and gives them."""

import re
import unicodedata
from dataclasses import dataclass
from typing import Any

import numpy as np

from distrl.errors import InputError

NUMBERS, CATEGORIES = "observation", "categories"
"""The keys of the observation that a row becomes."""
EMPTY = ("", "NaN", "nan", "NA", "<NA>", "NULL", "null")
"""What programs write in a cell that has no value."""
Value = bool | int | float | str


def folded(name: str) -> str:
    """`Next Observation` and `nextObservation` are both `next_observation`."""
    return re.sub(r"[\s_\N{BOM}-]", "", unicodedata.normalize("NFC", name)).casefold()


@dataclass(frozen=True)
class Column:
    name: str
    values: tuple[Value, ...] | None = None
    """Those of a category, in order. None for numbers."""
    has_gaps: bool = False
    """Whether any cell was empty. Numbers then have a flag, and a category one more value."""
    fill: float = 0.0
    """The number that stands in an empty cell."""

    def index(self, cell: Any) -> int:
        values = self.values or ()
        cell = unicodedata.normalize("NFC", cell.strip()) if isinstance(cell, str) else cell
        known = [i for i, one in enumerate(values) if cell == one or str(cell) == str(one)]
        if not known:
            listed = ", ".join(map(str, values))
            raise InputError(f"{self.name} is {cell!r:.60}, and the logs held only {listed:.300}.")
        return known[0]


@dataclass(frozen=True)
class Schema:
    observation: tuple[Column, ...]
    action: tuple[Column, ...]

    @property
    def numbers(self) -> list[Column]:
        return [one for one in self.observation if one.values is None]

    @property
    def categories(self) -> list[Column]:
        return [one for one in self.observation if one.values is not None]

    def shared(self, row: Any) -> dict[str, Any]:
        """The numbers, and then a flag for each column that has gaps; and the categories."""
        if not hasattr(row, "keys"):
            names = ", ".join(one.name for one in self.observation)
            raise InputError(f"this policy takes a dict with the columns {names:.300}.")
        given = dict(row)
        cells = {folded(str(name)): cell for name, cell in given.items()} | given
        numbers = [(one, _cell(one, cells)) for one in self.numbers]
        try:
            values = [one.fill if cell is None else float(cell) for one, cell in numbers]
        except (TypeError, ValueError) as error:
            raise InputError(f"a column of numbers holds something else ({error}).") from None
        flags = [cell is None for one, cell in numbers if one.has_gaps]
        codes = [
            len(one.values or ()) if (cell := _cell(one, cells)) is None else one.index(cell)
            for one in self.categories
        ]
        return {NUMBERS: np.array([*values, *flags]), CATEGORIES: np.array(codes)}

    def own(self, action: Any) -> Any:
        """A value or, for several columns, a dict."""
        pairs = zip(self.action, np.ravel(action).tolist(), strict=True)
        cells = {one.name: one.values[cell] if one.values else cell for one, cell in pairs}
        return cells if len(cells) > 1 else next(iter(cells.values()))


def _cell(column: Column, cells: dict[str, Any]) -> Any:
    """None if it is empty. `Speed.2` may be given as an element of `Speed`."""
    key = column.name if column.name in cells else folded(column.name)
    name, _, place = key.rpartition(".")
    if key in cells:
        cell = cells[key]
    elif name in cells and place.isdecimal() and int(place) < np.size(cells[name]):
        cell = np.ravel(cells[name])[int(place)]
    else:
        raise InputError(f"the observation has no column {column.name}. Give all of them.")
    if cell is not None and (
        (text := str(cell).strip()) not in EMPTY or text in (column.values or ())
    ):
        return cell
    if not column.has_gaps:
        raise InputError(f"{column.name} is empty, which it never was in the logs. Give a value.")
    return None
