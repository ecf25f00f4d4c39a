"""The run directory, its metrics and its log, and showing how a run stands."""
