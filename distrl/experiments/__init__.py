"""Following and comparing runs: the live display, sweeps and reports."""
