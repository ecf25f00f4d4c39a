"""Encoders, flat parameter buffers and the optimisers that work on them."""
