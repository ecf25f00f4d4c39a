"""Traces of episodes as a table, with a row for each step."""

from pathlib import Path

import pyarrow as pa
from pyarrow import csv, parquet

from distrl.envs.stepping.records import Episode
from distrl.storage import files


def require_suffix(file: Path) -> None:
    files.require_suffix(file, (".parquet", ".csv"), "a trace")


def write_traces(file: Path, played: dict[str, list[Episode]]) -> None:
    """`played` is by who played."""
    rows = [
        {"played_by": name, "episode": number, "step": step} | row
        for name, episodes in played.items()
        for number, episode in enumerate(episodes)
        for step, row in enumerate(episode.trace)
    ]
    columns = {}
    for name in dict.fromkeys(name for row in rows for name in row):
        values = [row.get(name) for row in rows]
        is_mixed = len({type(one) for one in values if one is not None}) > 1
        columns[name] = [one if one is None or not is_mixed else float(one) for one in values]  # type: ignore[arg-type]
    write = csv.write_csv if file.suffix.lower() == ".csv" else parquet.write_table
    files.write(file, lambda partial: write(pa.table(columns), str(partial)))
