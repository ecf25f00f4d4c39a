"""`train.log`, and the warnings that the user is also shown."""

import contextlib
import logging
import platform
import time
from importlib import metadata
from pathlib import Path

from distrl.errors import warn
from distrl.redaction import scrubbed
from distrl.storage import files
from distrl.version import __version__

SECONDS_BETWEEN_REPEATS = 60.0


class Log(logging.Logger):
    """A logger of its own, so that runs in one process stay out of each other's logs."""

    def __init__(self, file: Path) -> None:
        super().__init__("distrl")
        self._warned: dict[str, float] = {}
        self._handler = files.patiently(lambda: _Handler(file, encoding="utf-8"))
        self._handler.setFormatter(_Formatter("%(asctime)s %(levelname)s %(message)s"))
        self.addHandler(self._handler)
        found = (metadata.distributions(name=one) for one in ("torch", "ray", "gymnasium", "numpy"))
        others = [f"{one.name} {one.version}" for some in found for one in list(some)[:1]]
        versions = ", ".join([f"distrl {__version__}", *others])
        self.info("%s; Python %s on %s", versions, platform.python_version(), platform.platform())

    def alert(self, message: str, details: str = "") -> None:
        """A warning on standard error, and in the log with its details. A repeat is dropped."""
        now = time.monotonic()
        recent = list(self._warned.items())
        self._warned = {text: at for text, at in recent if now - at < SECONDS_BETWEEN_REPEATS}
        if message not in self._warned:
            self._warned[message] = now
            self.warning("%s", f"{message}\n{details}".rstrip())
            warn(message)

    def close(self) -> None:
        with contextlib.suppress(OSError):
            self._handler.close()


class _Formatter(logging.Formatter):
    def format(self, record: logging.LogRecord) -> str:
        return scrubbed(super().format(record))


class _Handler(logging.FileHandler):
    def handleError(self, record: logging.LogRecord) -> None:
        """A full disk is reported once, by those who write more than a log."""
