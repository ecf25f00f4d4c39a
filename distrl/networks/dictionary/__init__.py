"""The dictionary of MFEC and NEC. Only the learner writes it, and it is published in blocks."""
