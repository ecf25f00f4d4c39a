"""Making envs, and converting between their spaces and flat arrays."""
