"""What a run directory holds."""

CONFIG, SUMMARY, LOG = "config.yaml", "summary.json", "train.log"
METRICS, TENSORBOARD = "metrics", "tensorboard"
BEST, LAST, SNAPSHOTS = "best.safetensors", "last.safetensors", "snapshots"
CHECKPOINTS = "checkpoints"
TRACKERS = "trackers"
"""A file for each tracker, with the id of this run there."""
OUTDATED = f"{CHECKPOINTS}/outdated-scores.txt"
"""Says which checkpoints hold scores from before a change of env or metric."""

OVERWRITTEN = (CONFIG, SUMMARY, LOG, METRICS, BEST, LAST, SNAPSHOTS, CHECKPOINTS, TRACKERS)
"""A run would overwrite these, or take them for its own."""
