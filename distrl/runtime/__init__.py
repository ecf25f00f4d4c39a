"""Runtimes put the roles into processes: one process (inline), or many (Ray)."""
