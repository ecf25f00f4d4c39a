"""The run directory, its metrics, and showing progress."""
