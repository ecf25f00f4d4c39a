"""A run, as Python code sees it."""

import os
from pathlib import Path

import pyarrow as pa

from distrl.config.entries import is_url
from distrl.experiments.formatting import done
from distrl.experiments.notebook import as_html
from distrl.storage import directory
from distrl.storage.filenames import METRICS
from distrl.storage.remote import views


class Run:
    """A live or ended run. Its summary and metrics are read anew each time.

    Get one from `train`, `resume` or `load_run`.
    """

    path: Path
    """The run's directory. For a run at a URL, this is a local copy."""

    def __init__(self, path: Path, url: str | None = None) -> None:
        self.path, self._url = path, url

    @property
    def summary(self) -> directory.Summary:
        """The contents of `summary.json`."""
        return directory.read_summary(self._url or self.path)

    def metrics(self) -> pa.Table:
        """A `pyarrow.Table` with the columns `env_steps`, `seconds`, `name` and `value`."""
        from distrl.storage.metrics import read_metric

        return read_metric(views.local(self._url or self.path, METRICS))

    def __fspath__(self) -> str:
        return self._url or str(self.path)

    def __repr__(self) -> str:
        summary = self.summary
        return f"<Run {self.path}: {summary['status']}, {done(summary)}>"

    def _repr_html_(self) -> str:
        from distrl.storage.metrics import read_curve

        summary = self.summary
        return as_html(self.path, summary, read_curve(self.path, summary["score_metric"]))


def load_run(path: str | os.PathLike[str]) -> Run:
    """Opens a run directory, or a run at a URL."""
    if is_url(path):
        return Run(views.local(path, METRICS), str(path))
    directory.read_summary(path)
    return Run(Path(path).expanduser().absolute())
