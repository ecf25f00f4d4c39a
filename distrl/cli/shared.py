"""Arguments and output that several commands have."""

import json
import os
import signal
import sys
from collections.abc import Iterator
from contextlib import contextmanager, redirect_stdout
from typing import Annotated, Any

import typer

ConfigArgument = Annotated[
    str,
    typer.Argument(
        metavar="CONFIG", help="A preset's name, a YAML file, or an agent as file.py:Class."
    ),
]
OverridesArgument = Annotated[
    list[str] | None, typer.Argument(metavar="[KEY=VALUE]...", help="Settings on top of it.")
]
RunArgument = Annotated[str, typer.Argument(metavar="RUN", help="A run's folder or URL.")]
TrustOption = Annotated[
    bool, typer.Option("--trust-code", help="Import the code that a policy file or URL names.")
]
JsonOption = Annotated[bool, typer.Option("--json", help="Print JSON, and nothing else.")]


def exit_as(summary: dict[str, Any]) -> None:
    """A run that a signal stopped exits as if the signal had killed it."""
    if summary["status"] == "interrupted":
        raise typer.Exit(128 + signal.Signals[summary["stop_reason"]])


def print_json(value: Any) -> None:
    print(json.dumps(value, indent=2))


def print_facts(facts: dict[str, str]) -> None:
    width = max(map(len, facts))
    for label, text in facts.items():
        print(f"{label:<{width}}  {text}")


@contextmanager
def others_to_stderr() -> Iterator[None]:
    """Sends what an env prints, from Python or from C, to standard error."""
    if sys.stdout is None:  # It is closed.
        yield
        return
    sys.stdout.flush()
    saved = os.dup(1)
    os.dup2(2, 1)
    try:
        with redirect_stdout(sys.stderr):
            yield
    finally:
        os.dup2(saved, 1)
        os.close(saved)
