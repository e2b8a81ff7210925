"""Seeing what the cache does: totals across processes, health, metrics and the admin page."""
