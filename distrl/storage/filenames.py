"""What a run directory holds."""

import re

from distrl.config.filenames import SOURCE

CONFIG, SUMMARY, LOG = "config.yaml", "summary.json", "train.log"
METRICS, TENSORBOARD = "metrics", "tensorboard"
BEST, LAST, SNAPSHOTS = "best.safetensors", "last.safetensors", "snapshots"
CHECKPOINTS = "checkpoints"
TRACE = "episode.parquet"
"""Of the best policy, and of its baseline."""
TOURNAMENT = "tournament.json"
"""The latest in which it took part."""
TRACKERS = "trackers"
"""A file for each tracker, with the id of this run there."""
OUTDATED = f"{CHECKPOINTS}/outdated-scores.txt"
"""Says which checkpoints hold scores from before a change of env or metric."""

OVERWRITTEN = (
    SOURCE,
    CONFIG,
    SUMMARY,
    LOG,
    METRICS,
    BEST,
    LAST,
    SNAPSHOTS,
    CHECKPOINTS,
    TRACKERS,
    TRACE,
)
"""A run would overwrite these, or take them for its own."""
ELSEWHERE = ".live-elsewhere"
"""Marks the local copy of a run at a URL, whose driver is at work."""


def is_of_run(name: str) -> bool:
    """Whether a path within a run's folder, with slashes, is one that a URL should hold."""
    top, last = name.partition("/")[0], name.rpartition("/")[2]
    is_kept = top in (*OVERWRITTEN, TENSORBOARD) or bool(
        re.fullmatch(r"best-\d+\.safetensors|checkpoints-\d+", top)
    )
    return is_kept and not last.startswith(".") and not re.search(r"\.(partial$|damaged/)", name)
