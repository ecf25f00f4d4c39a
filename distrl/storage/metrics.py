"""A run's metrics, as Parquet and as TensorBoard events."""

import contextlib
import time
from collections.abc import Callable
from pathlib import Path

import pyarrow as pa
import pyarrow.compute as pc
import pyarrow.parquet as pq
from tensorboard.compat.proto import event_pb2, summary_pb2
from tensorboard.summary.writer.record_writer import RecordWriter

from distrl.errors import InputError
from distrl.roles.messages import Metric
from distrl.storage import files
from distrl.storage.directory import Curve
from distrl.storage.filenames import METRICS, TENSORBOARD

SCHEMA = pa.schema(
    [
        ("env_steps", pa.int64()),
        ("seconds", pa.float64()),
        ("name", pa.string()),
        ("value", pa.float64()),
    ]
)
ROWS_PER_FILE, BYTES_PER_EVENT_FILE = 20_000, 2**18
"""A mirror can only send a file whole, so none grows for ever."""


class MetricsWriter:
    """A Parquet file cannot be appended to, so the newest is replaced until it is full.

    It goes on from the moment of a checkpoint: rows that came later are dropped, since the run is
    about to take those steps again.
    """

    def __init__(
        self,
        run_dir: Path,
        env_steps: int = 0,
        seconds: float = 0.0,
        warn: Callable[[str], None] = print,
    ) -> None:
        self._folder = run_dir / METRICS
        self._part, self._table = 0, SCHEMA.empty_table()
        for file in reversed(_parts(run_dir)):
            contents = files.read(file, files.arrow_buffer)
            try:
                table = _table(contents)
            except (OSError, pa.ArrowException):
                warn(f"{file} is damaged, so the curves lack its rows.")
                file.rename(file.with_name(f".{file.name}.damaged"))
                continue
            early = (
                pc.less_equal(table["seconds"], seconds),
                pc.less_equal(table["env_steps"], env_steps),
            )
            kept = table.filter(pc.and_(*early))
            if len(kept) or not int(file.stem):
                self._part, self._table = int(file.stem), kept
                break
            files.patiently(file.unlink)
        self._write()
        self._begin_events()
        # TensorBoard forgets the steps from this one on.
        start = event_pb2.SessionLog(status=event_pb2.SessionLog.START)
        self._event(step=env_steps + 1, session_log=start)

    def add(self, metrics: list[Metric]) -> None:
        """If it raises, the rows are kept for the next write."""
        if not metrics:
            return
        rows = pa.table(list(zip(*metrics, strict=True)), schema=SCHEMA)
        self._table = pa.concat_tables([self._table, rows]).combine_chunks()
        self._write()
        if len(self._table) >= ROWS_PER_FILE:
            self._part, self._table = self._part + 1, SCHEMA.empty_table()
        for metric in metrics:
            value = summary_pb2.Summary.Value(tag=metric.name, simple_value=metric.value)
            self._event(step=metric.env_steps, summary=summary_pb2.Summary(value=[value]))
        self._events.flush()
        if self._event_bytes >= BYTES_PER_EVENT_FILE:
            full = self._events
            self._begin_events()
            full.close()

    def close(self) -> None:
        with contextlib.suppress(OSError):
            self._events.close()

    def _write(self) -> None:
        file = self._folder / f"{self._part:06}.parquet"
        files.write(file, lambda partial: pq.write_table(self._table, partial))

    def _event(self, **fields: object) -> None:
        event = event_pb2.Event(wall_time=time.time(), **fields).SerializeToString()
        self._events.write(event)
        self._event_bytes += len(event)

    def _begin_events(self) -> None:
        file = self._folder.parent / TENSORBOARD / f"events.out.tfevents.{time.time():.6f}.distrl"
        files.patiently(lambda: file.parent.mkdir(exist_ok=True))
        self._events, self._event_bytes = RecordWriter(files.patiently(lambda: file.open("ab"))), 0
        self._event(file_version="brain.Event:2")


def read_metric(run_dir: Path, name: str | None = None) -> pa.Table:
    """The rows of one metric, or of all."""
    try:
        tables = (_table(files.read(one, files.arrow_buffer)) for one in _parts(run_dir))
        return pa.concat_tables(
            [one if name is None else one.filter(pc.equal(one["name"], name)) for one in tables]
        )
    except (OSError, pa.ArrowException):
        raise InputError(f"{run_dir / METRICS} is missing or damaged. Restore it.") from None


def read_curve(run_dir: Path, name: str) -> Curve:
    table = read_metric(run_dir, name)
    return list(zip(table["env_steps"].to_pylist(), table["value"].to_pylist(), strict=True))


def _table(contents: pa.Buffer) -> pa.Table:
    return pq.ParquetFile(pa.BufferReader(contents)).read(use_threads=False).cast(SCHEMA)


def _parts(run_dir: Path) -> list[Path]:
    """Other programs leave files here too, such as Thumbs.db."""
    return sorted(files.listed(run_dir / METRICS, r"[0-9]{6}\.parquet"))
