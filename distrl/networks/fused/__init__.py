"""The learner's fast path on a CPU: passes that are written out by hand.

With autograd, a small network spends two thirds of an update outside its matrix products, and a
large one half, on casts and copies into fresh memory. Here every buffer is made once.

This package imports numba, which actors do without. So import it where it is used.
"""
