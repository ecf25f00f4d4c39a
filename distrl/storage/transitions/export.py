"""`export --replay`: the transitions that a run's newest checkpoint holds."""

from collections.abc import Callable, Iterator
from pathlib import Path

from distrl.arrays import Array
from distrl.envs.spaces.codec import Codec
from distrl.errors import InputError, RunError
from distrl.replay.chunk import Chunk
from distrl.storage import directory, files
from distrl.storage.checkpoints.archive import SavedShard
from distrl.storage.checkpoints.chunk_files import read_chunk_file
from distrl.storage.checkpoints.manager import CheckpointManager
from distrl.storage.transitions.writing import write_transitions


def export_replay(run: Path, file: Path, warn: Callable[[str], None]) -> int:
    """Returns the number of transitions. It changes nothing in the run, which may be live."""
    files.require_suffix(file, (".parquet",), "a table of transitions")
    has_replay = directory.read_summary(run)["replay_capacity"]
    checkpoints = CheckpointManager(run, warn, is_read_only=True)
    if (checkpoint := checkpoints.newest()) is None:
        raise InputError(f"{run} has no checkpoint yet. Wait for one, or stop the run.")
    if not has_replay:
        raise InputError(
            f"the agent of {run} has no replay, so it kept no transitions. To collect some, train "
            "an agent that has one."
        )
    if not any(kept.chunk_files for kept in checkpoint.replay):
        raise InputError(
            f"{run} did not save its replay. Resume it with checkpoint.replay=true and more steps."
        )
    steps = (one for kept in checkpoint.replay for one in _steps(checkpoints.folder, kept))
    return write_transitions(file, steps, Codec.from_json(checkpoint.run["codec"]))


def _steps(folder: Path, kept: SavedShard) -> Iterator[tuple[Chunk, Array]]:
    """The oldest file may begin with transitions that the replay had already evicted."""
    oldest = kept.masses_end - len(kept.masses)
    for file in kept.chunk_files:
        try:
            chunks, first = read_chunk_file(folder, file)[0], file.first
        except FileNotFoundError:
            raise RunError("the run has since deleted this checkpoint. Stop it first.") from None
        for chunk in chunks:
            rows = chunk.owned.nonzero()[0][max(0, oldest - first) :]
            if len(rows) and not chunk.id.holds_copies:
                yield chunk, rows
            first += chunk.transitions
