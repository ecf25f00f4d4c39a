"""The errors that distrl raises. Each message says what, where and what to do."""

import contextlib
import difflib
import sys
from collections.abc import Iterable

from distrl.redaction import scrubbed


class DistrlError(Exception):
    """The base of distrl's errors. Its message names the cause and the remedy."""

    def __str__(self) -> str:
        return scrubbed(super().__str__())


class InputError(DistrlError, ValueError):
    """A setting, file or env that distrl cannot use."""


class RunError(DistrlError, RuntimeError):
    """A run that could not go on."""


class UserCodeError(RunError):
    """The user's own code raised. The message holds its traceback."""


class Unanswered(UserCodeError):
    """The user's program has gone silent."""


def warn(message: str) -> None:
    with contextlib.suppress(OSError):
        print(f"warning: {scrubbed(message)}", file=sys.stderr, flush=True)


def first_line(error: BaseException) -> str:
    """Of another library's error, to quote inside a sentence."""
    lines = scrubbed(str(error)).strip().splitlines() or [type(error).__name__]
    return f"{lines[0]:.200}".rstrip(".")


def raised_line(error: BaseException) -> str:
    """As `first_line`, but of a message that holds a traceback, the line with the exception."""
    raised = [line for line in str(error).splitlines() if "Error: " in line]
    return f"{raised[-1]:.200}".rstrip(".") if raised else first_line(error)


def did_you_mean(name: str, known: Iterable[str]) -> str:
    """A sentence with the nearest known names, led by a space; empty if none is near."""
    by_lowercase = {candidate.lower(): candidate for candidate in known}
    scores = {
        candidate: difflib.SequenceMatcher(None, name.lower(), candidate).ratio()
        for candidate in difflib.get_close_matches(name.lower(), by_lowercase, n=3)
    }
    best = max(scores.values(), default=0.0)
    nearest = [by_lowercase[near] for near, score in scores.items() if score > best - 0.05]
    return f" Did you mean {' or '.join(nearest)}?" if nearest else ""
