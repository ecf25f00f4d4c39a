"""Stepping envs as rows, each of which observes and acts. Begin with `batch`."""
