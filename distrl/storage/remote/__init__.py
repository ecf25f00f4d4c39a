"""A run at a URL: the store, the driver's lease on it, the mirror, and copies for reading."""
