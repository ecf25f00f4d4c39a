"""The driver's side of a run on Ray: starting, watching and replacing processes."""
