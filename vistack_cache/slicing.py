from collections.abc import Iterator, Sequence
from typing import TypeVar

T = TypeVar("T")


def shares(items: Sequence[T], size: int) -> Iterator[Sequence[T]]:
    """Consecutive slices of at most ``size`` items."""
    return (items[start : start + size] for start in range(0, len(items), size))
