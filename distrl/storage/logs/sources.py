"""Opening files and tables with DuckDB. No name or cell of the user's ever enters a query."""

import contextlib
import csv
import glob
import io
import re
from collections.abc import Sequence
from pathlib import Path
from typing import Any, NamedTuple

import duckdb

from distrl.config.entries import is_url
from distrl.envs.spaces.schema import folded
from distrl.errors import InputError, did_you_mean
from distrl.storage.transitions.tables import PARQUET_SUFFIXES, in_order

SUFFIXES, SEPARATORS = (*PARQUET_SUFFIXES, ".csv", ".tsv"), ",;\t|"
HEAD_BYTES, HEAD_LINES, MOST_COLUMNS = 2**20, 50, 4096
"""The header must lie within the first two."""


class Cells(NamedTuple):
    """One column of a source."""

    name: str
    sql: str
    type: str


class Source(NamedTuple):
    name: str
    """For errors. It is empty if there is only one."""
    relation: Any
    """Its columns are called c0, c1 and so on."""
    names: list[str]
    header_lines: int | None = None
    """Of a CSV file, which has one more column than its header, for what spills over."""
    separator: str = ","

    def find(self, name: str, setting: str) -> list[Cells]:
        """A column of lists gives one for each element."""
        places = [i for i, one in enumerate(self.names) if one == name]
        places = places or [i for i, one in enumerate(self.names) if folded(one) == folded(name)]
        if len(places) > 1:
            raise InputError(f"it has {len(places)} columns named `{name}`. Keep one.")
        if not places:
            hint = did_you_mean(name, self.names) or f" It has: {self.names!r:.300}."
            raise InputError(f"{setting} names `{name}`, and it has no such column.{hint}")
        sql, kind = f"c{places[0]}", str(self.relation.types[places[0]])
        if not kind.endswith("]"):
            return [Cells(name, sql, kind)]
        least, most = self.relation.aggregate(f"min(len({sql})), max(len({sql}))").fetchall()[0]
        if least != most or not 0 < (most or 0) <= MOST_COLUMNS:
            raise InputError(f"column `{name}` needs lists of one length, up to {MOST_COLUMNS:,}.")
        inner = kind.rpartition("[")[0]
        return [Cells(f"{name}.{i}", f"{sql}[{i + 1}]", inner) for i in range(most)]


def connect() -> Any:
    """It fetches no extension and writes no file."""
    connection = duckdb.connect(
        config={"autoinstall_known_extensions": False, "temp_directory": ""}
    )
    connection.execute("SET TimeZone = 'UTC'; SET enable_progress_bar = false")
    return connection


def files_at(place: str) -> list[Path]:
    if is_url(place):
        raise InputError("logs are read from this machine. Download them first.")
    if (path := Path(place)).is_file():
        return [path]
    if not path.is_dir():
        found = [Path(one) for one in glob.glob(place, recursive=True)]  # noqa: PTH207
        if not (files := list(filter(Path.is_file, found))):
            near = did_you_mean(path.name, [one.name for one in path.parent.glob("*.*")])
            raise InputError(f"there is no such file.{near}")
        return in_order(files)
    # Writers keep their notes and their unfinished files under such names.
    listed = (one for one in path.rglob("*") if one.suffix.lower() in SUFFIXES and one.is_file())
    files = [one for one in listed if not re.search(r"(^|/)[._~]", str(one.relative_to(path)))]
    if not files:
        raise InputError("it holds no CSV or Parquet file.")
    return in_order(files)


def of_table(connection: Any, table: Any, wanted: Sequence[str]) -> Source:
    if hasattr(table, "iloc"):
        named = [name for name in table.index.names if name is not None and name not in table]
        table, keys = table.reset_index(named) if named else table, set(map(folded, wanted))
        used = [folded(str(name)) in keys for name in table.columns]
        # DuckDB refuses a table for the type of any one column.
        relation = connection.from_df(table.loc[:, used] if sum(used) >= len(keys) else table)
    elif hasattr(table, "__arrow_c_stream__"):
        relation = connection.from_arrow(table)
    else:
        raise InputError(f"it is a {type(table).__name__}. Give a pandas or an Arrow table.")
    return _numbered("", relation)


def of_file(
    connection: Any, file: Path, name: str, wanted: Sequence[str], is_thorough: bool
) -> Source:
    """Only a thorough scan takes line breaks within cells, but it holds all the text in memory."""
    with file.open("rb") as opened:
        head = opened.read(HEAD_BYTES)
    literal = glob.escape(str(file))
    if head.startswith(b"PAR1"):
        return _numbered(name, connection.read_parquet(literal))
    if head.startswith((b"PK\3\4", b"\xd0\xcf", b"\x1f\x8b", b"\xff\xfe", b"\xfe\xff")):
        raise InputError("it is a workbook, an archive or UTF-16 text. Save it as CSV in UTF-8.")
    lines, separator, names = _header(head, wanted)
    relation = connection.read_csv(
        literal,
        auto_detect=False,
        header=False,
        skiprows=lines,
        sep=separator,
        quotechar='"',
        escapechar='"',
        columns={f"c{place}": "VARCHAR" for place in range(len(names) + 1)},
        null_padding=True,
        strict_mode=False,
        parallel=not is_thorough,
        buffer_size=4 * HEAD_BYTES,
        hive_partitioning=False,
    )
    return Source(name, relation, names, lines, separator)


def _numbered(name: str, relation: Any) -> Source:
    columns = ", ".join(f"#{place + 1} AS c{place}" for place in range(len(relation.columns)))
    return Source(name, relation.project(columns), relation.columns)


def _header(head: bytes, wanted: Sequence[str]) -> tuple[int, str, list[str]]:
    """The first row that has the most of the wanted names: its number, separator and names."""
    text, keys = head.decode("utf-8-sig", "replace"), set(map(folded, wanted))
    if not text.strip():
        raise InputError("it is empty. Export it again.")
    found = [(1, ",", list[str]())]
    for separator in SEPARATORS:
        rows = csv.reader(io.StringIO(text, newline=""), delimiter=separator, skipinitialspace=True)
        with contextlib.suppress(csv.Error):  # With the wrong separator, a quote may never end.
            for number, cells in zip(range(1, HEAD_LINES + 1), rows, strict=False):
                found.append((number, separator, [one.strip() for one in cells]))
    best = max(found, key=lambda one: (len(keys & set(map(folded, one[2]))), -one[0], len(one[2])))
    if "\N{REPLACEMENT CHARACTER}" in "".join(best[2]) and keys - set(map(folded, best[2])):
        raise InputError("it is not in UTF-8. Save it as CSV in UTF-8.")
    return best
