"""From the cells of a source to numbers. A cell that does not fit its column is named."""

import re
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field
from typing import Any, Literal

import numpy as np
import pyarrow.compute as pc

from distrl.arrays import Array
from distrl.envs.spaces.schema import EMPTY
from distrl.errors import InputError
from distrl.storage.logs.sources import Cells, Source
from distrl.storage.logs.spellings import Spelling

Role = Literal["any", "number", "text", "label", "time", "flag"]
"""A column for `any` holds numbers if any of its cells looks like one, and otherwise text."""
SAMPLE_ROWS, BATCH_ROWS, MOST_VALUES = 2000, 2**16, 65_536
LIKE_A_NUMBER = r"^[^\pL\pN]{0,3}\pN|\s-?\d+[.,]\d+$"
_NUMERIC = re.compile(r"U?(TINY|SMALL|BIG|HUGE)?INT(EGER)?|FLOAT|DOUBLE|DECIMAL\(.*\)")
_IRREGULAR = (
    "",
    "has more cells than the header. Put quotes around a cell that holds the separator.",
    "seems to be a total. Remove it.",
    "has a quotation mark that is not closed, so it takes in the rows after it. Remove the mark.",
)


class Misfit(Exception):
    """The first rows were no guide to the rest."""


@dataclass
class Wanted:
    """A column of the logs. Its texts are numbered in the order in which each first comes."""

    name: str
    role: Role
    spellings: Sequence[Spelling]
    """Those that all of its cells have so far."""
    is_text: bool | None = None
    texts: dict[str, int] = field(default_factory=dict)


class Reader:
    """Reads some columns of one source."""

    def __init__(self, source: Source, columns: list[tuple[Wanted, Cells]]) -> None:
        self._source, self._columns = source, columns
        cleaned = [f"{_cleaned(*pair)} AS v{i}" for i, pair in enumerate(columns)]
        extra = "0" if source.header_lines is None else _irregular(source)
        self._rows = source.relation.project(", ".join([*cleaned, f"{extra} AS irregular"]))

    def examine(self, is_thorough: bool) -> None:
        """Narrows down how each column is written, by all rows or by the first."""
        rows, counts = self._rows if is_thorough else self._rows.limit(SAMPLE_ROWS), ["count(*)"]
        doubtful = [(i, pair[0]) for i, pair in enumerate(self._columns) if not _is_typed(*pair)]
        for i, one in doubtful:
            counts += [f"count(v{i})", f"count_if(regexp_matches(v{i}, '{LIKE_A_NUMBER}'))"]
            counts += [f"count({spelling.of(f'v{i}')})" for spelling in one.spellings]
        found = iter(rows.filter("irregular = 0").aggregate(", ".join(counts)).fetchall()[0][1:])
        for wanted, cells in self._columns:
            wanted.is_text = False if _is_typed(wanted, cells) else wanted.is_text
        for i, one in doubtful:
            filled, like_numbers = next(found), next(found)
            fits = {spelling: next(found) for spelling in one.spellings}
            is_text = one.role in ("text", "label") or (one.role == "any" and not like_numbers)
            if filled or one.role != "any":
                one.is_text = is_text and one.is_text is not False
            if one.is_text is False:
                one.spellings = [spelling for spelling, count in fits.items() if count == filled]
                if not one.spellings:
                    raise self._odd(i, max(fits, key=fits.__getitem__))

    def batches(self) -> Iterator[list[Array]]:
        """Each column as float64, with NaN for an empty cell. Empty rows are left out."""
        query, odd, done = [], ["false"], 0
        for i, (one, cells) in enumerate(self._columns):
            is_read = one.is_text or _is_typed(one, cells)
            query.append(f"{f'v{i}' if is_read else one.spellings[0].of(f'v{i}')} AS x{i}")
            odd += [] if is_read else [f"v{i} IS NOT NULL AND x{i} IS NULL"]
        query += [f"({' OR '.join(odd)}) AS odd", "irregular"]
        for batch in self._rows.project(", ".join(query)).to_arrow_reader(BATCH_ROWS):
            if (irregular := batch["irregular"].to_numpy()).any():
                row = int(irregular.nonzero()[0][0])
                raise InputError(f"{self._row(done + row)} {_IRREGULAR[irregular[row]]}")
            if pc.any(batch["odd"]).as_py():
                raise Misfit
            found = [self._numbers(one, batch[i], done) for i, (one, _) in enumerate(self._columns)]
            is_empty = np.logical_and.reduce(list(map(np.isnan, found)))
            yield [one[~is_empty] for one in found] if is_empty.any() else found
            done += len(batch)

    def _numbers(self, wanted: Wanted, column: Any, done: int) -> Array:
        if not wanted.is_text:
            values: Array = column.to_numpy(zero_copy_only=False)
            if (huge := np.abs(values) > 3e38).any():
                row = int(huge.argmax())
                raise InputError(
                    f"{self._row(done + row)} has {values[row]} in column `{wanted.name}`, which "
                    "is too large to learn from. Correct it, or empty it."
                )
            return values
        coded, known = column.dictionary_encode(), wanted.texts
        has_numbers = pc.any(pc.match_substring_regex(coded.dictionary, LIKE_A_NUMBER)).as_py()
        if wanted.role == "any" and has_numbers:
            raise Misfit
        codes = [known.setdefault(one, len(known)) for one in coded.dictionary.to_pylist()]
        if wanted.role != "label" and len(known) > MOST_VALUES:
            raise InputError(
                f"column `{wanted.name}` has over {MOST_VALUES:,} different texts. Leave it out."
            )
        numbers: Array = np.array([*codes, np.nan])[coded.indices.fill_null(len(codes)).to_numpy()]
        return numbers

    def _odd(self, place: int, likeliest: Spelling) -> InputError:
        cell, wanted = f"v{place}", self._columns[place][0]
        numbered = self._rows.project(f"row_number() OVER () - 1 AS place, {cell}")
        is_odd = f"{cell} IS NOT NULL AND {likeliest.of(cell)} IS NULL"
        row, text = numbered.filter(is_odd).order("place").limit(1).fetchall()[0]
        remedy = "Correct it." if wanted.role == "time" else "Correct it, or empty it."
        if wanted.role == "any":
            remedy += f" If the column's values are codes, add data.categories=[{wanted.name}]."
        return InputError(
            f"{self._row(row)} has {text!r:.80} in column `{wanted.name}`, where values such as "
            f"{likeliest.example} are expected. {remedy}"
        )

    def _row(self, index: int) -> str:
        lines = self._source.header_lines
        return f"row {index + 1}" + (f" ({index + 1 + lines} with the header)" if lines else "")


def _irregular(source: Source) -> str:
    """SQL for its place in `_IRREGULAR`."""
    spills = f"trim(c{len(source.names)}) <> ''"
    is_total = "c0 >= 'G' AND regexp_full_match(trim(c0), '(?i)(grand )?(total|sum)s?:?')"
    mark, count = f"[{source.separator}]", len(source.names)
    cells = f"concat({', '.join(f'c{place}' for place in range(count))})"
    holds_rows = rf"regexp_matches({cells}, '\n([^\n]*{mark}){{{min(max(1, count - 1), 30)}}}')"
    return f"CASE WHEN {holds_rows} THEN 3 WHEN {spills} THEN 1 WHEN {is_total} THEN 2 ELSE 0 END"


def _is_typed(wanted: Wanted, cells: Cells) -> bool:
    """Whether the source has it as numbers already."""
    if wanted.role == "time":  # A whole number may be a date, such as 20240131.
        return cells.type.startswith(("TIMESTAMP", "DATE", "INTERVAL", "FLOAT", "DOUBLE"))
    return wanted.role in ("any", "number") and bool(_NUMERIC.fullmatch(cells.type))


def _cleaned(wanted: Wanted, cells: Cells) -> str:
    """SQL for its number or its text, or null."""
    if _is_typed(wanted, cells):
        return f"{cells.sql}::DOUBLE" if _NUMERIC.fullmatch(cells.type) else f"epoch({cells.sql})"
    text = f"{cells.sql}::{'INT::' * (cells.type == 'BOOLEAN' and wanted.role == 'number')}VARCHAR"
    text = f"trim({text})"
    if wanted.role in ("text", "label"):
        text = rf"regexp_replace({text}, '^(-?\d+)\.0+$', '\1')"
        return f"nullif(nullif({text}, ''), 'nan')"
    return f"CASE WHEN {text} NOT IN {EMPTY} THEN {text} END"
