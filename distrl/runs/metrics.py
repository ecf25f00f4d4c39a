"""A run's metrics, as Parquet and as TensorBoard events."""

import time
from pathlib import Path

import pyarrow as pa
import pyarrow.parquet as pq
from tensorboard.compat.proto import event_pb2, summary_pb2
from tensorboard.summary.writer.record_writer import RecordWriter

from distrl import files
from distrl.roles.messages import Metric
from distrl.runs.directory import METRICS

SCHEMA = pa.schema(
    [
        ("env_steps", pa.int64()),
        ("seconds", pa.float64()),
        ("name", pa.string()),
        ("value", pa.float64()),
    ]
)
ROWS_PER_FILE = 20_000


class MetricsWriter:
    """A Parquet file cannot be appended to, so the newest is replaced until it is full."""

    def __init__(self, run_dir: Path) -> None:
        self._folder = run_dir / METRICS
        self._folder.mkdir(exist_ok=True)
        self._part, self._table = 0, SCHEMA.empty_table()
        self._write()
        events = run_dir / "tensorboard" / f"events.out.tfevents.{int(time.time())}.distrl"
        events.parent.mkdir(exist_ok=True)
        self._events = RecordWriter(events.open("ab"))
        self._event(file_version="brain.Event:2")

    def add(self, metrics: list[Metric]) -> None:
        if not metrics:
            return
        if len(self._table) >= ROWS_PER_FILE:
            self._part, self._table = self._part + 1, SCHEMA.empty_table()
        rows = pa.table(list(zip(*metrics, strict=True)), schema=SCHEMA)
        self._table = pa.concat_tables([self._table, rows]).combine_chunks()
        self._write()
        for metric in metrics:
            value = summary_pb2.Summary.Value(tag=metric.name, simple_value=metric.value)
            self._event(step=metric.env_steps, summary=summary_pb2.Summary(value=[value]))
        self._events.flush()

    def close(self) -> None:
        self._events.close()

    def _write(self) -> None:
        with files.replacing(self._folder / f"{self._part:06}.parquet") as partial:
            pq.write_table(self._table, partial)

    def _event(self, **fields: object) -> None:
        self._events.write(event_pb2.Event(wall_time=time.time(), **fields).SerializeToString())
