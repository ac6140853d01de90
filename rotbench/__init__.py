"""Check, time and compare losses for rotated boxes."""

__version__ = "0.1.0"
