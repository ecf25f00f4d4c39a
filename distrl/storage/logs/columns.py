"""The wanted columns of all the sources, end to end, as arrays."""

import contextlib
import unicodedata
from collections.abc import Iterator
from typing import Any, NamedTuple

import duckdb
import numpy as np

from distrl.arrays import Array
from distrl.config.data import COLUMNS, DataSettings
from distrl.envs.spaces.schema import Value, folded
from distrl.errors import InputError, first_line
from distrl.storage.logs import sources, spellings
from distrl.storage.logs.cells import Misfit, Reader, Role, Wanted
from distrl.storage.logs.spellings import COMMA, GROUPED, ORDERS, PLAIN

Pairs = list[tuple[Wanted, sources.Cells]]


class Block(NamedTuple):
    """The columns of one setting."""

    columns: list[Wanted]
    values: Array
    """[rows, columns], with NaN for an empty cell. Those of the observation are float32."""


def read_columns(place: Any, settings: DataSettings) -> dict[str, Block]:
    """By setting. `place` is a path, or a table. A time has a column for each way to read it."""
    with _explained(""), contextlib.closing(sources.connect()) as connection:
        with contextlib.suppress(Misfit):
            return _read(connection, place, settings, is_thorough=False)
        return _read(connection, place, settings, is_thorough=True)


def _opened(
    connection: Any, place: Any, settings: DataSettings, is_thorough: bool
) -> list[sources.Source]:
    names, opened = [name for listed in _names(settings).values() for name in listed], []
    if not isinstance(place, str):
        return [sources.of_table(connection, place, names)]
    for file in (files := sources.files_at(place)):
        with _explained(name := file.name if len(files) > 1 else ""):
            opened.append(sources.of_file(connection, file, name, names, is_thorough))
    return opened


def categories_of(column: Wanted, codes: Array, is_declared: bool) -> tuple[Value, ...]:
    """Its values in order. It renumbers the `codes` to match."""
    texts = [unicodedata.normalize("NFC", text).strip("\0\t\r\n ") for text in column.texts]
    values: list[Any] = list(texts)
    if all(text.lower() in ("true", "false") for text in texts):
        values = [text.lower() == "true" for text in texts]
    for kind in (float, int):
        with contextlib.suppress(ValueError):
            if all(text in (str(kind(text)), f"{kind(text):g}") for text in texts):
                values = list(map(kind, texts))
    alike: dict[str, Value] = {}
    for value in () if is_declared else values:
        key = unicodedata.normalize("NFKC", str(value)).casefold().rstrip(".")
        if alike.setdefault(key, value) != value:
            raise InputError(
                f"column `{column.name}` holds both {alike[key]!r:.60} and {value!r:.60}. Spell "
                f"them alike or, if they differ, add data.categories=[{column.name}]."
            )
    ordered = {value: place for place, value in enumerate(sorted(set(values)))}
    filled = ~np.isnan(codes)
    codes[filled] = np.array([ordered[value] for value in values])[codes[filled].astype(np.int32)]
    return tuple(ordered)


def _names(settings: DataSettings) -> dict[str, list[str]]:
    named = {key: [name] for key in COLUMNS if isinstance(name := getattr(settings, key), str)}
    return {"observation": settings.observation, "action": settings.action} | named


def _read(
    connection: Any, place: Any, settings: DataSettings, is_thorough: bool
) -> dict[str, Block]:
    opened = _opened(connection, place, settings, is_thorough)
    blocks, found = dict[str, list[Wanted]](), list[Pairs]()
    for source in (*opened, *opened[:-1] * is_thorough):  # A later one may show a column's kind.
        with _explained(source.name):
            found.append(_paired(source, settings, blocks))
            Reader(source, found[-1]).examine(is_thorough)
    if (doubtful := _with_one_decimal_mark([one for one, _ in found[0]])) is not None:
        if not is_thorough:
            raise Misfit
        raise InputError(
            f"column `{doubtful}` has numbers such as 1,234, whose comma could mark thousands or "
            "decimals. Save it without thousands separators, and with a decimal point."
        )
    for time in blocks.get("time", [])[:1]:
        is_doubtful = time.spellings[0] in ORDERS.values()
        for rival in (x for x in time.spellings[1:] if is_doubtful and x in ORDERS.values()):
            blocks["time"].append(other := Wanted(time.name, "time", [rival], is_text=False))
            for pairs in found:
                index = next(i for i, (one, _) in enumerate(pairs) if one is time)
                pairs.insert(index + len(blocks["time"]) - 1, (other, pairs[index][1]))
    arrays = {
        key: np.empty((0, len(columns)), np.float32 if key == "observation" else np.float64)
        for key, columns in blocks.items()
    }
    for source, pairs in zip(opened, found, strict=False):
        with _explained(source.name):
            for batch in Reader(source, pairs).batches():
                _append(list(arrays.values()), batch)
    if not len(arrays["reward"]):
        raise InputError("it has no rows.")
    return {key: Block(columns, arrays[key]) for key, columns in blocks.items()}


def _append(arrays: list[Array], batch: list[Array]) -> None:
    """Resizing moves pages, where joining the batches would need twice the memory."""
    columns = iter(batch)
    for array in arrays:
        rows, width = array.shape
        array.resize((rows + len(batch[0]), width), refcheck=False)
        array[rows:] = np.array([next(columns) for _ in range(width)], array.dtype).T


def _paired(
    source: sources.Source, settings: DataSettings, blocks: dict[str, list[Wanted]]
) -> Pairs:
    """The first source fills `blocks`."""
    codes, pairs = set(map(folded, settings.categories)), Pairs()
    roles: dict[str, Role] = {"observation": "any", "action": "any", "episode": "label"}
    roles |= {"time": "time", "terminated": "flag"}
    unwanted = [one for key, one in ORDERS.items() if settings.dates not in (key, "auto")]
    ways = {
        "time": [one for one in spellings.TIMES if one not in unwanted],
        "flag": spellings.FLAGS,
    }
    ways |= {"any": spellings.NUMBERS, "number": spellings.NUMBERS}
    for key, names in _names(settings).items():
        cells, new = [], []
        for name in names:
            role: Role = roles.get(key, "number")
            role = "text" if role == "any" and folded(name) in codes else role
            cells += (own := source.find(name, f"data.{key}"))
            new += [Wanted(one.name, role, ways.get(role, ())) for one in own]
        is_single = key not in ("observation", "action")
        if len(blocks.setdefault(key, new)) != len(new) or (is_single and len(new) > 1):
            raise InputError(f"data.{key} names a column of lists, whose length does not fit.")
        pairs += zip(blocks[key], cells, strict=True)
    return pairs


def _with_one_decimal_mark(columns: list[Wanted]) -> str | None:
    """Reads 1,234 and 1.234 as the other columns show. Gives a column that stays in doubt."""
    numbers = [one for one in columns if one.role in ("any", "number") and not one.is_text]
    fits = [set(one.spellings) for one in numbers]
    has_commas = any(not {PLAIN, GROUPED} & one and COMMA in one for one in fits)
    has_points = any({PLAIN, GROUPED} & one and COMMA not in one for one in fits)
    for one, own in zip(numbers, fits, strict=True):
        if COMMA in own and has_commas and not has_points:
            one.spellings = [COMMA]
        elif {COMMA, GROUPED} <= own and PLAIN not in own:
            if has_commas or not has_points:
                return one.name
            one.spellings = [GROUPED]
    return None


@contextlib.contextmanager
def _explained(name: str) -> Iterator[None]:
    where = f"in {name}, " if name else ""
    try:
        yield
    except InputError as error:
        raise InputError(f"{where}{error}") from None
    except (duckdb.Error, OSError, ValueError) as error:
        if "parallel scanner" in str(error):
            raise Misfit from None
        if "invalid unicode" in str(error).lower():
            raise InputError(f"{where}it is not in UTF-8. Save it as CSV in UTF-8.") from None
        raise InputError(f"{where}it cannot be read as a table ({first_line(error)}).") from None
