"""Envs from simulators that own their loop, or are not written in Python."""

from distrl.simulators.loop import from_loop
from distrl.simulators.program import Program

__all__ = ["Program", "from_loop"]
