"""The driver's own work on any runtime: what a run starts from, and recording and saving it."""
