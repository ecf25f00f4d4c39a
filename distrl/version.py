"""The version stands here, so that a checkout knows it without being installed."""

__version__ = "0.2.0"
