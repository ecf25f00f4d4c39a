"""Chunks of steps, and the sharded prioritized replay that holds them."""
