"""Finding the Parquet files of a table, and the wanted columns in each."""

import contextlib
import difflib
import json
import re
from collections.abc import Iterator
from pathlib import Path

import pyarrow as pa
import pyarrow.parquet as pq

from distrl.envs.spaces.schema import folded
from distrl.errors import InputError, did_you_mean, first_line, warn
from distrl.storage.transitions.columns import FORMAT_VERSION

OPTIONAL = ("truncated", "life_lost")
PARQUET_SUFFIXES = (".parquet", ".parq", ".pq")

Columns = dict[str, pa.Array]


class Table:
    """One file, or those in a folder. Only the `wanted` columns are read."""

    def __init__(self, place: Path, wanted: list[str]) -> None:
        self._place, self._wanted = place, wanted
        self.files, self.rows = [place], 0
        with self.blaming(place):
            if place.is_dir():
                self.files = self._listed()
        doubts: set[str] = set()
        for file in self.files:
            with self.blaming(file), _opened(file) as opened:
                self.rows += opened.metadata.num_rows
                doubts |= set(self._doubts(opened.schema_arrow.names))
        for doubt in sorted(doubts):
            warn(f"{place}: {doubt}")

    def batches(self, file: Path, rows: int) -> Iterator[Columns]:
        """Columns go by their wanted names. An optional one may be absent."""
        with _opened(file) as opened:
            names = opened.schema_arrow.names
            wanted = [f"{folded(name)}." for name in self._wanted]
            read = [n for n in names if any(one.startswith(f"{folded(n)}.") for one in wanted)]
            left = opened.metadata.num_rows
            for batch in opened.iter_batches(rows, columns=list(dict.fromkeys(read))):
                left -= len(batch)
                table = pa.Table.from_batches([batch])
                # A column of structs, as pandas makes of dicts, is one column for each key.
                while any(pa.types.is_struct(field.type) for field in table.schema):
                    table = table.flatten()
                present = table.column_names + [name for name in names if name not in read]
                found = {name: self._spelling(name, present) for name in self._wanted}
                yield {name: table[own].combine_chunks() for name, own in found.items() if own}
            if left:
                raise InputError("it is damaged: its rows are not as many as it says.")

    @contextlib.contextmanager
    def blaming(self, file: Path) -> Iterator[None]:
        """Reports what goes wrong in the block as a fault of `file`."""
        where = "" if file == self._place else f"in {file.relative_to(self._place)}, "
        try:
            yield
        except InputError as error:
            raise InputError(f"{where}{error}") from None
        except FileNotFoundError:
            raise InputError(f"{where}there is no such file.") from None
        except PermissionError:
            raise InputError(
                f"{where}reading it is not permitted. Check its permissions."
            ) from None
        except (OSError, ValueError, pa.ArrowException) as error:
            raise InputError(
                f"{where}it is not a Parquet file, or is damaged ({first_line(error):.100})."
            ) from None

    def _listed(self) -> list[Path]:
        found = []
        for file in self._place.rglob("*"):
            parts = file.relative_to(self._place).parts
            # Writers keep their notes and their unfinished files under such names.
            is_hidden = any(part.startswith((".", "_")) for part in parts)
            if is_hidden or file.suffix.lower() not in PARQUET_SUFFIXES or file.is_dir():
                continue
            for name, equals, _ in (part.partition("=") for part in parts[:-1]):
                if equals and folded(name) in map(folded, self._wanted):
                    raise InputError(
                        f"it is partitioned by `{name}`, which loses the order of the steps. "
                        "Write it without that partition."
                    )
            found.append(file)
        if not found:
            raise InputError("this folder holds no .parquet file.")
        return in_order(found)

    def _spelling(self, name: str, names: list[str]) -> str | None:
        alike = [one for one in names if folded(one) == folded(name) and one not in self._wanted]
        found = [one for one in names if one == name] or alike
        if len(found) > 1:
            raise InputError(f"it has two columns named `{found[0]}` and `{found[1]}`. Keep one.")
        if not found and name not in OPTIONAL:
            others = [one for one in names if one not in self._wanted]
            hint = did_you_mean(name, others) or f" It has: {', '.join(names):.200}."
            raise InputError(f"it has no column `{name}`.{hint}")
        return found[0] if found else None

    def _doubts(self, names: list[str]) -> Iterator[str]:
        """A misspelt optional column would otherwise go unnoticed."""
        wanted = set(map(folded, self._wanted))
        unused = {folded(one): one for one in names if folded(one) not in wanted}
        for name in OPTIONAL:
            if (own := folded(name)) not in map(folded, names):
                near = difflib.get_close_matches(own, unused, cutoff=0.7)
                for one in (*near, *(one for one in unused if own in one)):
                    yield f"column `{unused[one]}` is ignored. If it means `{name}`, rename it."


def _opened(file: Path) -> pq.ParquetFile:
    opened = pq.ParquetFile(file, page_checksum_verification=True)
    match json.loads((opened.schema_arrow.metadata or {}).get(b"distrl", "{}")):
        case {"format_version": int(version)} if version > FORMAT_VERSION:
            raise InputError("it is from a newer distrl. Upgrade distrl.")
    return opened


def in_order(files: list[Path]) -> list[Path]:
    """By name, with part-2 before part-10."""
    return sorted(files, key=lambda one: (re.sub(r"\d+", _padded, str(one)), one))


def _padded(number: re.Match[str]) -> str:
    return number[0].zfill(20)
