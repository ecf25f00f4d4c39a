"""The ways in which people write numbers and dates. Each is SQL that gives a number, or null."""

from typing import NamedTuple


class Spelling(NamedTuple):
    example: str
    sql: str
    """With `@` for the cell."""

    def of(self, cell: str) -> str:
        return self.sql.replace("@", cell)


def _number(example: str, thousands: str, point: str) -> Spelling:
    whole = rf"(\d+|[1-9]\d{{0,2}}({thousands}\d{{3}})+)"
    fits = rf"regexp_full_match(@, '[-+−]?{whole}({point}\d+)?([eE][-+]?\d+)?')"
    plain = f"translate(regexp_replace(@, '{thousands}', '', 'g'), ',−', '.-')"
    return Spelling(example, f"CASE WHEN {fits} THEN try_cast({plain} AS DOUBLE) END")


def _date(example: str, *days: str) -> Spelling:
    times = ["", " %H:%M", " %H:%M:%S", " %H:%M:%S.%f", " %H:%M:%S,%f"]
    times += [f" %I:%M{seconds}{space}%p" for seconds in ("", ":%S") for space in (" ", "")]
    formats = ", ".join(f"'{day}{time}'" for day in days for time in times)
    spaced = r"regexp_replace(@, '(\d)(T|, )(\d+:)', '\1 \3')"
    return Spelling(example, f"epoch(try_strptime({spaced}, [{formats}]))")


PLAIN = Spelling("1234.5", "CASE WHEN NOT contains(@, '_') THEN try_cast(@ AS DOUBLE) END")
COMMA, GROUPED = _number("1.234,5", r"\.", ","), _number("1,234.5", ",", r"\.")
NUMBERS = (PLAIN, COMMA, GROUPED, _number("1 234,5", r"[ \x{a0}\x{202f}\x{2019}'']", "[.,]"))
FLAGS = (
    Spelling("true or false", "try_cast(@ AS BOOLEAN)::DOUBLE"),
    Spelling("1 or 0", "CASE WHEN try_cast(@ AS DOUBLE) IN (0, 1) THEN try_cast(@ AS DOUBLE) END"),
)
ISO = Spelling(
    "2024-01-31 12:00",
    r"CASE WHEN regexp_matches(@, '^\d{4}[-/]') THEN epoch(try_cast(@ AS TIMESTAMPTZ)) END",
)
COMPACT = Spelling(
    "20240131",
    r"CASE WHEN regexp_full_match(@, '(19|20)\d{6}(T?\d{4}(\d\d)?)?') THEN "
    "epoch(try_strptime(rpad(replace(@, 'T', ''), 14, '0'), '%Y%m%d%H%M%S')) END",
)
CLOCK = Spelling("12:00:00", r"CASE WHEN contains(@, ':') THEN epoch(try_cast(@ AS INTERVAL)) END")
ORDERS = {
    key: _date(example, *(mark.join([*order, year]) for year in ("%y", "%Y") for mark in "/.-"))
    for key, example, order in (
        ("day_first", "31/01/2024", ("%d", "%m")),
        ("month_first", "01/31/2024", ("%m", "%d")),
    )
} | {"year_first": _date("24-01-31", "%y-%m-%d")}
"""By `data.dates`. One date may fit several."""
_NAMED = ("%d %b %Y", "%d-%b-%y", "%d-%b-%Y", "%d/%b/%Y", "%d %B %Y", "%b %d %Y", "%b %d, %Y")
NAMED = _date("31 Jan 2024", *_NAMED, "%B %d, %Y")
LONG_YEAR = _date("2024.01.31 1:00 PM", "%Y-%m-%d", "%Y/%m/%d", "%Y.%m.%d")
TIMES = (ISO, COMPACT, PLAIN, *ORDERS.values(), NAMED, LONG_YEAR, CLOCK, COMMA)
