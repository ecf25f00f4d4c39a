"""Trying an env before a run: its spaces, its habits, and what is likely a mistake in it."""
