"""A run, as Python code sees it."""

import os
from pathlib import Path

import pyarrow as pa

from distrl.experiments.notebook import as_html
from distrl.storage import directory


class Run:
    """A live or ended run. What it gives is read from its directory each time.

    Get one by `train`, `resume` or `load_run`.
    """

    def __init__(self, path: Path) -> None:
        self.path = path

    @property
    def summary(self) -> directory.Summary:
        """The contents of `summary.json`."""
        return directory.read_summary(self.path)

    def metrics(self) -> pa.Table:
        """Columns `env_steps`, `seconds`, `name` and `value`."""
        from distrl.storage.metrics import read_metric

        return read_metric(self.path)

    def __fspath__(self) -> str:
        return str(self.path)

    def __repr__(self) -> str:
        summary = self.summary
        return f"<Run {self.path}: {summary['status']}, {summary['env_steps']:,} steps>"

    def _repr_html_(self) -> str:
        from distrl.storage.metrics import read_curve

        summary = self.summary
        return as_html(self.path, summary, read_curve(self.path, summary["score_metric"]))


def load_run(path: str | os.PathLike[str]) -> Run:
    """Opens a run directory."""
    directory.read_summary(path)
    return Run(Path(path).expanduser().absolute())
