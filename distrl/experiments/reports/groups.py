"""Finding runs, and grouping them by the settings in which they differ."""

import json
import os
from collections.abc import Iterable, Iterator
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

from distrl.config import yamltext
from distrl.config.entries import is_url
from distrl.config.settings import dotted
from distrl.errors import InputError
from distrl.redaction import masked, scrubbed
from distrl.storage import directory, filenames
from distrl.storage.directory import Summary
from distrl.storage.remote import views

Settings = dict[str, Any]
"""By dotted key."""
_NO_MATTER: tuple[str, ...] = (
    "seed",
    "max_restarts",
    "checkpoint.",
    "cluster.",
    "learner.gpu_fraction",
    "trackers",
)
_NO_MATTER += ("eval.baseline",)
"""Runs that differ only in these are seeds of one group."""


@dataclass(frozen=True)
class Result:
    path: Path
    settings: Settings
    summary: Summary
    url: str | None = None
    """If the path is only a local copy."""

    @property
    def place(self) -> str:
        return self.url or str(self.path)


@dataclass(frozen=True)
class Group:
    label: str
    settings: Settings
    """Those in which it differs from another group."""
    runs: list[Result]

    @property
    def env(self) -> str:
        """The one that it is scored on."""
        settings = self.runs[0].settings
        name = settings.get("eval.env.id") or settings.get("env.id")
        logs = Path(settings.get("data.path") or "").name
        return _short("env.id", name or logs or "an env given in Python")

    @property
    def sign(self) -> int:
        return -1 if self.runs[0].summary.get("score_mode") == "min" else 1

    @property
    def contest(self) -> tuple[str, str, int, str]:
        """Only groups that agree in this can be ranked."""
        summary = self.runs[0].summary
        limits = json.dumps([summary.get("at_most", {}), summary.get("opponent")], sort_keys=True)
        return self.env, self.runs[0].summary["score_metric"], self.sign, limits


def find_runs(places: Iterable[str | os.PathLike[str]]) -> list[Result]:
    """Each place is a run, or a folder with runs somewhere in it. A run counts once."""
    found: dict[Path, Path] = {}
    urls: dict[Path, str] = {}
    for place in (os.fspath(one) for one in places):
        copies = views.runs_under(place) if is_url(place) else {}
        urls |= {copy: scrubbed(url) for url, copy in copies.items()}
        if not (
            runs := list(copies.values() if is_url(place) else _runs_in(Path(place).expanduser()))
        ):
            raise InputError(f"{place} holds no run. Give runs, or the folder of a sweep.")
        found |= {run.resolve(): run for run in runs}
    return [replace(read_result(path), url=urls.get(path)) for path in found.values()]


def read_result(path: Path) -> Result:
    summary, settings = directory.read_summary(path), yamltext.read_file(path / filenames.CONFIG)
    if not isinstance(settings.value, dict):
        raise InputError(f"{path / filenames.CONFIG} holds no settings. Restore it.")
    given = dotted(settings.value)  # An earlier release stored them with their secrets.
    return Result(path, masked(given, given.get("env.not_secret", ()))[0], summary)


def grouped(runs: list[Result]) -> list[Group]:
    """A setting that only some runs have is no difference: it is another agent's, or newer."""
    differing = [
        key
        for key in dict.fromkeys(key for run in runs for key in run.settings)
        if not key.startswith(_NO_MATTER)
        and len({as_text(run.settings[key]) for run in runs if key in run.settings}) > 1
    ]
    members: dict[str, list[Result]] = {}
    for run in runs:
        members.setdefault(json.dumps(list(map(run.settings.get, differing))), []).append(run)
    settings = [
        {key: some[0].settings[key] for key in differing if key in some[0].settings}
        for some in members.values()
    ]
    return [
        Group(label, own, sorted(some, key=lambda run: run.settings.get("seed", 0)))
        for label, own, some in zip(_labels(settings), settings, members.values(), strict=True)
    ]


def as_text(value: Any) -> str:
    return value if isinstance(value, str) else json.dumps(value, ensure_ascii=False, default=str)


def _runs_in(place: Path) -> Iterator[Path]:
    if (place / filenames.SUMMARY).is_file() and (place / filenames.CONFIG).is_file():
        yield place
    elif place.is_dir() and os.access(place, os.R_OK):
        for inner in sorted(place.iterdir()):
            if not inner.name.startswith(".") and (
                not inner.is_symlink() or directory.holds_run(inner)
            ):
                yield from _runs_in(inner)


def _labels(groups: list[Settings]) -> list[str]:
    """Two presets may differ in twenty settings, so labels name only enough to tell them apart."""
    keys = list(dict.fromkeys(key for group in groups for key in group))
    named: list[str] = []

    def count(some: list[str]) -> int:
        return len({json.dumps(list(map(group.get, some))) for group in groups})

    for key in sorted(keys, key=lambda key: key not in ("env.id", "agent.name")):
        if len(keys) <= 3 or count([*named, key]) > count(named):
            named.append(key)

    def labelled(show: Any) -> list[str]:
        return [
            ", ".join(f"{key}={show(key, group[key])}" for key in named if key in group)
            for group in groups
        ]

    labels = labelled(_short)
    if len(set(labels)) < len(labels):
        labels = labelled(lambda _, value: as_text(value))
    return [label or "all runs" for label in labels]


def _short(key: str, value: Any) -> str:
    """A file without its folder."""
    text = as_text(value)
    return Path(text).name if text.startswith("/") else text
