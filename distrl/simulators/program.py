"""An env from a program in any language."""

import contextlib
import json
import math
import os
import re
import selectors
import subprocess
import sys
import time
from collections.abc import Callable, Sequence
from typing import Any, TypeVar

from distrl.errors import DistrlError, InputError, Unanswered, UserCodeError
from distrl.machine import describe_bytes
from distrl.processes import Child
from distrl.simulators import protocol
from distrl.simulators.simulator import Moment, Simulator
from distrl.watchdog import STEP_TIMEOUT

T = TypeVar("T")
MOST_BYTES = 2**22
"""Of a line, and of all that it writes between two answers."""
QUOTED_BYTES, QUOTED_LINES, QUOTED_LETTERS = 4000, 8, 200
LEAVING_SECONDS = 3.0
SHARE_OF_TIMEOUT = 0.8
"""So that this speaks first, since it alone can quote the program."""
_OBJECT = re.compile(rb"^(?:\xef\xbb\xbf)?(\{.*)\n", re.MULTILINE)


class Program(Simulator):
    """An env that starts `command`, and talks to it in lines of JSON.

    Args:
        command: The program and its arguments. No shell reads them.
        silence_seconds: The longest that it may write nothing at all while an answer is due.
    """

    def __init__(self, command: Sequence[Any] | str, silence_seconds: float = 20.0) -> None:
        words = _words(command)
        if type(silence_seconds) not in (int, float) or not silence_seconds > 0:
            raise InputError(f"silence_seconds is {silence_seconds!r:.40}. Give a number above 0.")
        self._name, self._silence = f"the program {words[0]}", silence_seconds
        self._unread, self._tail, self._sent = b"", b"", b""
        pipes = dict.fromkeys(("stdin", "stdout", "stderr"), subprocess.PIPE)
        try:
            self._child = Child(words, bufsize=0, **pipes)
        except (OSError, ValueError) as error:
            raise InputError(
                f"{self._name} cannot be started: {getattr(error, 'strerror', error)}. Give its "
                "path and each argument in a list, such as [./simulator, --fast]."
            ) from None
        self._input, self._output, self._errors = (getattr(self._child.process, x) for x in pipes)
        self._selector = selectors.PollSelector()
        os.set_blocking(self._input.fileno(), False)
        for pipe in (self._output, self._errors):
            self._selector.register(pipe, selectors.EVENT_READ)
        self._timeout = math.inf
        self.observation_space, self.action_space = self._ask(None, protocol.read_spaces)
        self._timeout = SHARE_OF_TIMEOUT * (STEP_TIMEOUT.get() or math.inf)

    def close(self) -> None:
        if self._input.closed:
            return
        self._input.close()
        deadline = time.monotonic() + min(LEAVING_SECONDS, self._timeout)
        while not self._child.has_exited(0.002) and time.monotonic() < deadline:
            self._read(0)  # It may have last words.
        self._child.kill()
        for one in (self._selector, self._output, self._errors):
            one.close()

    def _begin(self, seed: int, options: dict[str, Any] | None) -> Moment:
        return self._ask({"reset": seed} | ({"options": options} if options else {}), self._moment)

    def _go_on(self, action: Any) -> Moment:
        return self._ask({"action": action}, self._moment)

    def _moment(self, line: bytes) -> Moment:
        return protocol.read_moment(line, self.observation_space, self.action_space)

    def _ask(self, message: dict[str, Any] | None, parse: Callable[[bytes], T]) -> T:
        try:
            if message is not None:
                self._read(0)
                if line := self._next_line():
                    raise self._bad(line, "Nothing had been asked. Answer each request once.")
                self._sent = protocol.request(message)
            line = self._exchange(self._sent)
            try:
                return parse(line)
            except protocol.Breach as breach:
                raise self._bad(line, str(breach)) from None
        except BaseException:
            self._child.kill()
            self.close()
            raise

    def _exchange(self, unsent: bytes) -> bytes:
        heard, written = (started := time.monotonic()), 0
        while True:
            with contextlib.suppress(BrokenPipeError):  # Its exit says more.
                unsent = unsent and unsent[self._input.write(unsent) or 0 :]
            count, now = self._read(0.001 if unsent else 0.1), time.monotonic()
            heard, written = now if count else heard, written + count
            if line := self._next_line():
                return line
            if written > MOST_BYTES:
                raise self._failure(
                    InputError,
                    f"wrote more than {describe_bytes(MOST_BYTES)}, which is the limit, without "
                    "ending an answer. End each answer with a line break, and log less",
                )
            if not count and (
                self._output not in self._selector.get_map() or self._child.has_exited()
            ):
                ending = self._child.ending()
                if not self._read(0):
                    raise self._failure(UserCodeError, f"{ending} before it had answered")
            if now - heard > self._silence or now - started > self._timeout:
                is_silent = now - heard > self._silence
                setting = "env.kwargs.silence_seconds" if is_silent else "env.step_timeout_seconds"
                raise self._failure(
                    Unanswered,
                    f"has not answered within {now - started:.0f} s. Each answer starts with {{, "
                    f"ends its line and is flushed. If it is only slow, raise {setting}",
                )

    def _read(self, seconds: float) -> int:
        """Gives the number of bytes that have come."""
        count = 0
        for key, _ in self._selector.select(seconds):
            if not (data := os.read(key.fd, 2**16)):
                self._selector.unregister(key.fileobj)
            elif key.fileobj is self._output:
                self._unread += data
            else:
                _log(data)
            count, self._tail = count + len(data), (self._tail + data)[-QUOTED_BYTES:]
        return count

    def _next_line(self) -> bytes:
        """The next whole one that starts with a brace, or nothing. The others are its log."""
        end = self._unread.rfind(b"\n") + 1
        found = _OBJECT.search(self._unread, 0, end)
        start, end = found.span() if found else (end, end)
        _log(self._unread[:start])
        self._unread = self._unread[end:]
        return found[1] if found else b""

    def _bad(self, line: bytes, why: str) -> DistrlError:
        return self._failure(InputError, f"wrote the line {_quoted(line)}\n{why.rstrip('.')}")

    def _failure(self, kind: type[DistrlError], deed: str) -> DistrlError:
        sent = f"It was last sent {_quoted(self._sent)}" if self._sent else "Its spaces were due."
        lines = [f"\n  {_quoted(one)}" for one in self._tail.splitlines()[-QUOTED_LINES:]]
        output = f"Its last output:{''.join(lines)}" if lines else "It has written nothing."
        return kind(f"{self._name} {deed}.\n{sent}\n{output}")


def _words(command: Any) -> list[str]:
    words = [command] if isinstance(command, str | os.PathLike) else command
    kinds = str, os.PathLike, int, float
    if not (isinstance(words, list | tuple) and words and all(isinstance(x, kinds) for x in words)):
        raise InputError(
            f"the command is {command!r:.80}. Give a list of the program and its arguments, such "
            "as env.kwargs.command=[./simulator, --fast]."
        )
    return [json.dumps(one) if isinstance(one, int | float) else os.fspath(one) for one in words]


def _log(data: bytes) -> None:
    if data and sys.stderr:
        sys.stderr.write(data.decode(errors="replace"))


def _quoted(line: bytes) -> str:
    """Short, and with nothing that a terminal would obey."""
    text = line[: 4 * QUOTED_LETTERS].decode(errors="replace").strip()
    shown = "".join(one if one.isprintable() else ascii(one)[1:-1] for one in text)
    return shown[:QUOTED_LETTERS] + "…" * (len(shown) > QUOTED_LETTERS)
