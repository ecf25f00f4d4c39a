"""MFEC and NEC, and their dictionary of experience, which only the learner writes.

They publish blocks of their dictionaries and not a `state_dict`, so they are not on `distrl.agent`.
"""
