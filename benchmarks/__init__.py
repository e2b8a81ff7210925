"""Measurements against other libraries. ``python -m benchmarks --help`` lists the parts."""
