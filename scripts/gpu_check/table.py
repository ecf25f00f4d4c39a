"""The table. Each line is found in a process of its own, so that it can fail or hang alone."""

import contextlib
import multiprocessing
import os
import signal
import sys
import tempfile
import time
import traceback
from collections.abc import Callable
from multiprocessing.connection import Connection
from pathlib import Path
from typing import NamedTuple

from distrl.errors import DistrlError, raised_line


class Failed(Exception):
    pass


class Rate(NamedTuple):
    value: float
    unit: str

    def __str__(self) -> str:
        return f"{self.value:,.{0 if self.value > 10 else 1}f} {self.unit}"


Find = Callable[[], str | Rate]


class Table:
    """This process never opens the GPU, so it can fork."""

    def __init__(self, folder: Path, seconds: float) -> None:
        self._folder, self._started, self.failures = folder, time.monotonic(), 0
        self.deadline = self._started + seconds
        print("| what | result | at second |\n|---|---|---|")

    def row(
        self, what: str, find: Find, seconds: float = 90, beside: str | Rate | None = None
    ) -> str | Rate | None:
        """None if it failed. A rate is also given as a ratio to the one `beside` it."""
        result, details = self._found(find, min(seconds, self.deadline - time.monotonic()))
        if has_failed := isinstance(result, Failed):
            self.failures += 1
        text = f"FAILED: {result}" if has_failed else str(result)
        if isinstance(result, Rate) and isinstance(beside, Rate):
            text += f", {result.value / beside.value:.2f} times that"
        print(f"| {what} | {text} | {time.monotonic() - self._started:.0f} |")
        if isinstance(result, Failed):
            print(details[-3000:], end="", file=sys.stderr)
            return None
        return result

    def _found(self, find: Find, seconds: float) -> tuple[str | Rate | Failed, str]:
        if seconds <= 0:
            return Failed("no time was left for it"), ""
        folder, context = (
            Path(tempfile.mkdtemp(dir=self._folder)),
            multiprocessing.get_context("fork"),
        )
        answers, answer = context.Pipe(duplex=False)
        (child := context.Process(target=_answer, args=(find, folder, answer))).start()
        answer.close()
        try:
            is_in_time = answers.poll(seconds)
            result = answers.recv() if is_in_time else Failed(f"it took over {seconds:.0f} s")
        except EOFError:
            result = Failed("its process crashed")
        finally:
            with contextlib.suppress(ProcessLookupError):
                os.killpg(child.pid, signal.SIGKILL)
            child.kill()
            child.join()
        return result, (folder / "output").read_text(errors="replace")


def _answer(find: Find, folder: Path, answer: Connection) -> None:
    os.setsid()
    os.chdir(folder)
    with (folder / "output").open("w") as output:
        for stream in (1, 2):
            os.dup2(output.fileno(), stream)
    try:
        answer.send(find())
    except (Failed, DistrlError) as error:
        answer.send(Failed(str(error).splitlines()[0]))
    except Exception:
        traceback.print_exc()
        answer.send(Failed(raised_line(Exception(traceback.format_exc()))))
