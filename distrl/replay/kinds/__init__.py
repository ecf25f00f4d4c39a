"""The kinds of data that agents learn from, each with its batch. Begin with `kind`."""
