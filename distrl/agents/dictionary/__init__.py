"""The episodic dictionary of MFEC and NEC: one action's keys and values.

Every process reads a `Dictionary`. Only the learner writes to it, through a `Keeper`.
"""
