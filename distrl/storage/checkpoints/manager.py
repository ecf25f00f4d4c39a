"""A run's numbered checkpoints: adding one, finding the newest that is whole, and clearing up."""

import contextlib
import functools
import shutil
from collections.abc import Callable, Iterable
from dataclasses import dataclass, field
from pathlib import Path

from distrl.arrays import Array, State
from distrl.errors import InputError
from distrl.replay.chunk import Chunk
from distrl.storage import files
from distrl.storage.checkpoints import chunk_files
from distrl.storage.checkpoints.archive import SavedShard
from distrl.storage.checkpoints.chunk_files import ChunkFile
from distrl.storage.checkpoints.statefile import (
    FORMAT_VERSION,
    MANIFEST,
    Damaged,
    read_manifest,
    read_state,
    write_state,
)
from distrl.storage.filenames import CHECKPOINTS

_NUMBER = r"[0-9]{6,}"


@dataclass(frozen=True)
class Checkpoint:
    """Where a run starts from. The defaults are those of a new run."""

    coordinator: State | None = None
    learner: State | None = None
    replay: list[SavedShard] = field(default_factory=list)
    run: State = field(default_factory=dict)
    """The driver's own."""
    demonstrations: list[tuple[Chunk, Array]] = field(default_factory=list)
    """Chunks for the shards, with their masses. They are saved as part of the replay."""
    format_version: int = FORMAT_VERSION
    """That of its files. `storage/migrations.py` brings its states to today's."""


class CheckpointManager:
    def __init__(
        self, run_dir: Path, warn: Callable[[str], None], is_read_only: bool = False
    ) -> None:
        self.folder, self._warn, self._is_read_only = run_dir / CHECKPOINTS, warn, is_read_only

    def add(self, checkpoint: Checkpoint) -> Path:
        numbers = [int(one.stem) for one in files.listed(self.folder, rf"{_NUMBER}(\.damaged)?")]
        folder = self.folder / f"{max(numbers, default=0) + 1:06}"
        replay = [kept.state_dict() for kept in checkpoint.replay]
        state = {name: getattr(checkpoint, name) for name in ("coordinator", "learner", "run")}
        try:
            write_state(folder, state | {"replay": replay})
        except BaseException:
            files.require_own(folder)
            shutil.rmtree(folder, ignore_errors=True)
            raise
        return folder

    def holds_any(self) -> bool:
        return any(map(_is_finished, self._numbered()))

    def newest(self) -> Checkpoint | None:
        """The newest whole one; failing that, the newest that lacks only some of the replay.

        Those that it passes over are set aside, so that they never take the place of a good one.
        """
        verdicts: dict[ChunkFile, bool] = {}
        damaged: list[Path] = []
        fallback = None
        for folder in reversed(self._numbered()):
            try:
                state = read_state(folder)
                state["replay"] = list(map(SavedShard.from_state, state["replay"]))
                checkpoint = Checkpoint(**state)
                needed = [file for kept in checkpoint.replay for file in kept.chunk_files]
                verdicts |= {
                    one: one.is_intact(self.folder) for one in needed if one not in verdicts
                }
                if lost := [file for file in needed if not verdicts[file]]:
                    fallback = fallback or (folder, checkpoint, lost)
                    raise Damaged(f"{lost[0].file(Path())} is missing or fails its checksum")
            except Damaged as damage:
                self._warn(f"checkpoint {folder.name} is not complete: {damage}.")
                damaged.append(folder)
                continue
            self._set_aside(damaged)
            if damaged:
                self._warn(f"checkpoint {folder.name} is the newest complete one, and is used.")
            return checkpoint
        if fallback:
            self._set_aside(damaged[: damaged.index(fallback[0])])
            return self._without(*fallback)
        if any(map(_is_finished, damaged)):
            raise InputError(
                f"every checkpoint in {self.folder} is damaged. Restore them from a copy, or start "
                f"a new run with init_from={self.folder.parent}."
            )
        self._set_aside(damaged)
        return None

    def prune(self, keep: int, held: Iterable[SavedShard]) -> None:
        """Keeps the newest checkpoints, and the chunk files that they or the live replay need."""
        files.require_own(self.folder)
        numbered, kept = self._numbered(), list[Path]()
        needed = {file.checksum for shard in held for file in shard.chunk_files}
        for folder in reversed(numbered):
            if len(kept) < keep:
                with contextlib.suppress(Damaged):  # It must not take the place of a good one.
                    replay = read_manifest(folder)["state"]["replay"]
                    needed |= {file[0] for shard in replay for file in shard["packs"]}
                    kept.append(folder)
            else:
                files.patiently(functools.partial((folder / MANIFEST).unlink, missing_ok=True))
                shutil.rmtree(folder, ignore_errors=True)
        for file in files.listed(self.folder / chunk_files.FOLDER, r"[0-9a-f]{64}\.arrow"):
            if file.stem not in needed:
                files.patiently(file.unlink)

    def _numbered(self) -> list[Path]:
        found = (one for one in files.listed(self.folder, _NUMBER) if files.read(one, Path.is_dir))
        return sorted(found, key=lambda folder: int(folder.name))

    def _set_aside(self, damaged: list[Path]) -> None:
        for folder in () if self._is_read_only else damaged:
            if _is_finished(folder):
                files.patiently(functools.partial(folder.rename, folder.with_suffix(".damaged")))
            else:
                shutil.rmtree(folder, ignore_errors=True)

    def _without(self, folder: Path, checkpoint: Checkpoint, lost: list[ChunkFile]) -> Checkpoint:
        count = sum(file.end - file.first for file in lost)
        self._warn(
            f"none is complete, so {folder.name} is used, less {count:,} of its transitions."
        )
        for kept in checkpoint.replay:
            kept.chunk_files = [file for file in kept.chunk_files if file not in lost]
        return checkpoint


def _is_finished(folder: Path) -> bool:
    return files.read(folder / MANIFEST, Path.exists)
