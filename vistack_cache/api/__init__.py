"""The functions that applications call."""
