"""The parts that agents are built from: encoders, networks, targets and an optimiser."""
