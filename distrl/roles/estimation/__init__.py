"""Estimating a policy's value from logs alone."""
