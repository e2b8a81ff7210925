"""The limits on keys and batches."""

from collections.abc import Iterable
from itertools import islice
from typing import Any

#: The most keys that one call may ask for or invalidate.
MOST_KEYS = 100_000
#: The longest key or tag.
MOST_KEY_LENGTH = 1000


def check_key(key: object, name: str = "key") -> str:
    if not isinstance(key, str):
        raise TypeError(f"{name} must be a string, not {key!r}.")
    if not 0 < len(key) <= MOST_KEY_LENGTH:
        raise ValueError(f"{name} must have 1 to {MOST_KEY_LENGTH:,} characters, not {len(key):,}.")
    return str.__str__(key)


def check_keys(keys: list[Any]) -> list[str]:
    """The distinct keys. The first test is only a quicker way to find that all are good."""
    lengths = set(map(len, keys)) if set(map(type, keys)) == {str} else set()
    if not lengths or 0 in lengths or max(lengths) > MOST_KEY_LENGTH:
        keys = [check_key(key, "Each of keys") for key in keys]
    return list(dict.fromkeys(keys))


def check_batch(items: object, name: str) -> list[Any]:
    if isinstance(items, str | bytes) or not isinstance(items, Iterable):
        raise TypeError(f"{name} must be a list, not {items!r}.")
    batch = list(islice(items, MOST_KEYS + 1))
    if len(batch) > MOST_KEYS:
        raise ValueError(f"{name} has more than {MOST_KEYS:,} items. Ask in several calls.")
    return batch
