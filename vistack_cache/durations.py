"""Times as users write them."""

from datetime import timedelta
from typing import TypeAlias

Seconds: TypeAlias = float | timedelta
Span: TypeAlias = Seconds | tuple[Seconds, Seconds] | list[Seconds]

LONGEST = 10 * 365 * 24 * 3600


def seconds(value: object, name: str) -> float:
    """``value`` in seconds, or an error that names the argument."""
    if isinstance(value, timedelta):
        value = value.total_seconds()
    if isinstance(value, bool) or not isinstance(value, int | float):
        raise TypeError(f"{name} must be a number of seconds or a timedelta, not {value!r}.")
    if not 0 <= value <= LONGEST:
        raise ValueError(f"{name} must be between 0 seconds and ten years, not {value!r}.")
    return float(value)


def span(value: object, name: str) -> tuple[float, float]:
    """The range that a TTL is drawn from. One number gets up to 10% taken off."""
    if not isinstance(value, tuple | list):
        longest = seconds(value, name)
        return longest * 0.9, longest
    if len(value) != 2:
        raise ValueError(f"{name} must be one time or a (shortest, longest) pair, not {value!r}.")
    shortest, longest = seconds(value[0], name), seconds(value[1], name)
    if shortest > longest:
        raise ValueError(f"{name} is reversed: {value!r} must be (shortest, longest).")
    return shortest, longest
