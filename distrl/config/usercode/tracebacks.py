"""Reporting what the user's code raises, with only its own frames."""

import os
import traceback
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

from distrl.errors import DistrlError, InputError, UserCodeError

_PLUMBING = (
    f"{Path(__file__).parents[2]}{os.sep}",
    "<frozen importlib",
    *(
        f"{os.sep}{path}".replace("/", os.sep)
        for path in (
            "importlib/__init__.py",
            "contextlib.py",
            "site-packages/ray/",
            "gymnasium/core.py",
            "gymnasium/envs/registration.py",
            "gymnasium/wrappers/common.py",
            "gymnasium/utils/passive_env_checker.py",
            "torch/nn/modules/module.py",
        )
    ),
)


def own_frames(stack: traceback.StackSummary) -> traceback.StackSummary:
    """`stack` without distrl's frames, and those through which it calls the user's code."""
    return traceback.StackSummary.from_list(
        [frame for frame in stack if not any(part in frame.filename for part in _PLUMBING)]
    )


def user_error(error: Exception | SystemExit, doing: str) -> DistrlError:
    """`error` with only the user's frames. With none, the call itself was wrong: bad input."""
    if isinstance(error, DistrlError):
        return error
    report = traceback.TracebackException.from_exception(error)
    report.stack = own_frames(report.stack)
    if not report.stack and not isinstance(error, SyntaxError):
        return InputError(f"{doing} failed: {type(error).__name__}: {error}")
    deed = "tried to exit the program" if isinstance(error, SystemExit) else "raised an exception"
    return UserCodeError(f"{doing} {deed}.\n{''.join(report.format()).rstrip()}")


def end_if_forked(error: BaseException, pid: int) -> None:
    """A child that the user's code forked from process `pid` must never go on as distrl."""
    if os.getpid() != pid:
        code = error.code if isinstance(error, SystemExit) else 1
        if not isinstance(error, SystemExit):
            traceback.print_exception(error)
        os._exit(code if isinstance(code, int) else int(code is not None))


@contextmanager
def running(doing: str) -> Iterator[None]:
    """Reports whatever the block raises as the user's. `doing` is a phrase: "making the env"."""
    pid = os.getpid()
    try:
        yield
    except DistrlError:
        raise
    except (Exception, SystemExit) as error:
        end_if_forked(error, pid)
        raise user_error(error, doing) from None
