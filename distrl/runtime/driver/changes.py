"""Settings that a resume changes, and what becomes of the scores from before."""

import itertools
import json
import re
import shlex
import shutil
from pathlib import Path
from typing import Any

from distrl.config import edits, usercode
from distrl.config.settings import Config, dotted
from distrl.errors import InputError, RunError, first_line, warn
from distrl.redaction import MARK, VARIABLE, mapped, masked
from distrl.runtime.plan import Plan
from distrl.storage import files
from distrl.storage.checkpoints.manager import Checkpoint, CheckpointManager
from distrl.storage.filenames import BEST, CHECKPOINTS, CONFIG, OUTDATED
from distrl.storage.settings import CODE_FILE, checksum_of, variables_of

_SCORING = (
    "env.",
    "eval.env.",
    "eval.metric",
    "eval.mode",
    "eval.epsilon",
    "eval.actions",
    "eval.missing",
    "eval.cases",
    "eval.opponent",
    "eval.at_most",
)
_NOT_SCORING = ("step_timeout_seconds", "exclusive", "max_instances", "not_secret")
_SCALED = ("actors.count", "actors.envs_each", "actors.envs_total")
"""`distrl scale` sets these."""
_TEACHING = re.compile(r"env\.(id$|kwargs\b|wrappers$)")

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


def between(before: Config, after: Config, run_dir: Path) -> Changes:
    """A new secret is no change, nor is the same file at a new path."""
    exempt, record = after.env.not_secret, edits.read_source(run_dir)

    def meant(config: Config) -> dict[str, str]:
        """A secret's variable may no longer be set."""
        filled = mapped(lambda _, v: VARIABLE.sub("?", v) if type(v) is str else v, config.plain())
        return _flat(masked(filled, exempt)[0])

    old, new, shown = meant(before), meant(after), [_flat(one.saved()) for one in (before, after)]
    sums, now = record.get("variables", {}), variables_of(after)
    varied = [path for path in now if sums.get(path, now[path]) != now[path]]
    found = {}
    for key in sorted((old | new).keys() - {"init_from"}):
        pair = old.get(key, "null"), new.get(key, "null")
        is_secret = set(pair) <= {"null", json.dumps(MARK)} and json.dumps(MARK) in pair
        if any(f"{path}.".startswith(f"{key}.") for path in varied):
            found[key] = "what its variable held", "what it holds now"
        elif not is_secret and not (
            (key in old) == (key in new) and _is_same(*pair, record.get("code", {}))
        ):
            found[key] = shown[0].get(key, "unset"), shown[1].get(key, "unset")
    return found


def require_known_edits(own: Config, resumed: Config, run_dir: Path) -> None:
    """An earlier release kept no record of a run's config, so an edit looks like an override."""
    if edits.read_source(run_dir).get("settings") is not None:
        return
    old, new = dotted(resumed.saved()), dotted(own.saved())
    for key in (
        ".".join(edits.setting_of(tuple(one.split(".")))) for one in between(resumed, own, run_dir)
    ):
        if key in own.origin.given and key not in _SCALED:
            theirs, ours = (shlex.quote(f"{key}={json.dumps(one.get(key))}") for one in (new, old))
            raise InputError(
                f"the config and the run differ in {key}, by an edit or by an override. Say which "
                f"holds: add {theirs}, or {ours}."
            )


def drops_replay(changes: Changes, plan: Plan, start: Checkpoint) -> bool:
    """Raises `InputError` if the env changes, and the user has not said what is to become of it."""
    keys, keeps = (
        [key for key in changes if _TEACHING.match(key)],
        plan.config.replay.keep_on_change,
    )
    has_entries = bool(plan.footprint.entries) and start.coordinator is not None
    if not keys or keeps or not (has_entries or any(one.chunk_files for one in start.replay)):
        return False
    if has_entries:
        raise InputError(
            f"this resume changes {keys[0]}, and the dictionaries hold the old env's returns. To "
            "go on with them, add replay.keep_on_change=true. Otherwise, start a new run."
        )
    if keeps is None:
        raise InputError(
            f"this resume changes {keys[0]}, and the replay holds the old env's steps. Add "
            "replay.keep_on_change=false to drop them, or replay.keep_on_change=true to go on "
            "learning from them."
        )
    return True


def set_replay_aside(run_dir: Path, start: Checkpoint) -> str:
    """Makes `start` the only checkpoint. Returns the folder that has those from before."""
    names = (run_dir / f"{CHECKPOINTS}-{number}" for number in itertools.count(1))
    kept, manager = (
        next(name for name in names if not name.exists()),
        CheckpointManager(run_dir, warn),
    )
    try:
        shutil.copytree(manager.folder, kept)
        shutil.copy(run_dir / CONFIG, kept)
    except OSError as error:
        shutil.rmtree(kept, ignore_errors=True)
        raise RunError(f"cannot write {kept} ({first_line(error)}). Check the disk.") from None
    manager.add(start)
    manager.prune(1, [])
    return kept.name


def outdate_scores(changes: Changes) -> bool:
    """Whether scores from before them cannot be compared with those from after."""
    return any(map(_is_scoring, changes))


def retire_scores(run_dir: Path, start: Checkpoint) -> str | None:
    """Returns the new name of the best policy. Call it before the new settings are saved."""
    if start.coordinator is not None:
        files.write_text(run_dir / OUTDATED, str(start.run.get("next_restart", 0)))
    if not files.read(run_dir / BEST, Path.exists):
        return None
    names = (run_dir / f"best-{number}.safetensors" for number in itertools.count(1))
    kept = next(name for name in names if not name.exists())
    files.patiently(lambda: (run_dir / BEST).rename(kept))
    return kept.name


def has_retired_scores(run_dir: Path, checkpoint: Checkpoint) -> bool:
    """A run may go back to a checkpoint from before the change, whose restart number is lower."""
    try:
        restart = int(files.read(run_dir / OUTDATED, Path.read_bytes))
    except (*files.MISSING, ValueError):
        return False
    return bool(checkpoint.run.get("next_restart", 0) <= restart)


def _is_same(old: str, new: str, checksums: dict[str, str]) -> bool:
    """Where nothing is known of a file that is gone, its name has to do."""
    if old == new or CODE_FILE.sub("", old) != CODE_FILE.sub("", new):
        return old == new
    return all(
        was == checksum_of(now)
        if (was := checksum_of(then) or checksums.get(then))
        else Path(then).name == Path(now).name
        for then, now in zip(CODE_FILE.findall(old), CODE_FILE.findall(new), strict=False)
    )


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
