"""Settings that a resume changes, and what becomes of the scores from before."""

import itertools
import json
from pathlib import Path
from typing import Any

from distrl.config import usercode
from distrl.config.settings import Config
from distrl.errors import InputError
from distrl.storage import files
from distrl.storage.checkpoints.manager import Checkpoint
from distrl.storage.filenames import BEST, OUTDATED

_SCORING = ("env.", "eval.env.", "eval.metric", "eval.mode", "eval.epsilon")
_NOT_SCORING = ("step_timeout_seconds", "exclusive")

Changes = dict[str, tuple[str, str]]
"""The old and the new value of each setting, as JSON."""


def refuse(before: Config, after: Config) -> None:
    for group, section in before:
        for name in getattr(section, "fixed", ()):
            old, new = getattr(section, name), getattr(getattr(after, group), name)
            if old != new and not _is_scoring(f"{group}.{name}"):
                raise InputError(
                    f"{group}.{name} cannot change from {old} to {new}, since the saved state "
                    "depends on it. Leave it as it was, or start a new run."
                )


def between(before: Config, after: Config) -> Changes:
    """`init_from` is left out, since its URL may hold a password."""
    old, new = _flat(before.saved()), _flat(after.saved())
    pairs = {key: (old.get(key, "unset"), new.get(key, "unset")) for key in old | new}
    return {key: pair for key, pair in pairs.items() if pair[0] != pair[1] and key != "init_from"}


def outdate_scores(changes: Changes) -> bool:
    """Whether scores from before them cannot be compared with those from after."""
    return any(map(_is_scoring, changes))


def retire_scores(run_dir: Path, start: Checkpoint) -> str | None:
    """Returns the new name of the best policy. Call it before the new settings are saved."""
    if start.coordinator is not None:
        files.write_text(run_dir / OUTDATED, str(start.run.get("lives", 0)))
    if not files.read(run_dir / BEST, Path.exists):
        return None
    names = (run_dir / f"best-{number}.safetensors" for number in itertools.count(1))
    kept = next(name for name in names if not name.exists())
    files.patiently(lambda: (run_dir / BEST).rename(kept))
    return kept.name


def has_retired_scores(run_dir: Path, checkpoint: Checkpoint) -> bool:
    """A run may go back to a checkpoint from before the change, whose count of lives is lower."""
    try:
        lives = int(files.read(run_dir / OUTDATED, Path.read_bytes))
    except (*files.MISSING, ValueError):
        return False
    return bool(checkpoint.run.get("lives", 0) <= lives)


def _is_scoring(key: str) -> bool:
    return key.startswith(_SCORING) and key.rpartition("env.")[2] not in _NOT_SCORING


def _flat(settings: dict[str, Any], prefix: str = "") -> dict[str, str]:
    flat: dict[str, str] = {}
    for name, value in settings.items():
        if isinstance(value, dict):
            flat |= _flat(value, f"{prefix}{name}.")
        else:
            # Each Ray job has a copy of the same files, in a folder of its own.
            pieces = json.dumps(value, ensure_ascii=False, sort_keys=True).split('"')
            flat[prefix + name] = '"'.join(usercode.JOB_FOLDER.split(one)[-1] for one in pieces)
    return flat
