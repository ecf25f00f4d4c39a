"""All that is on disk: the run directory, checkpoints, metrics and tables of transitions."""
