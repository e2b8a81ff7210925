"""Counts of what this process's cache did, by model, function or family of keys."""

import re
from collections.abc import Callable
from dataclasses import dataclass

from ..lifetime import PerProcess

#: Families past this many are counted together, so that careless keys cannot flood a dashboard.
MOST_FAMILIES = 500
OTHER = "other"

_leading_word = re.compile(r"[A-Za-z_][A-Za-z_.-]{0,39}(?=\d{0,2}:|$)").match


@dataclass(slots=True, eq=False)
class Counts:
    family: str
    local_hits: int = 0
    redis_hits: int = 0
    #: Keys answered by a load that another thread or task of this process made.
    shared_hits: int = 0
    #: Hits of any of those kinds whose answer was "absent".
    null_hits: int = 0
    bloom_refusals: int = 0
    #: Keys that this process loaded.
    misses: int = 0
    loads: int = 0
    load_seconds: float = 0.0
    lock_waits: int = 0
    fallbacks: int = 0
    #: Loads that failed.
    errors: int = 0
    exact_invalidations: int = 0
    model_invalidations: int = 0

    def counting_null_hits(self, answer: Callable[[], object]) -> Callable[[], object]:
        """For the local tier, whose hits should not all pay for a look at the value."""

        def counted() -> object:
            self.null_hits += 1
            return answer()

        return counted


families: PerProcess[dict[str, Counts]] = PerProcess(dict)


def counts_for(family: str, bounded: bool = False) -> Counts:
    """``bounded`` is for names made from data. Models and functions are few by nature."""
    known = families()
    if family not in known:
        if bounded and len(known) >= MOST_FAMILIES:
            family = OTHER
        known.setdefault(family, Counts(family))
    return known[family]


def counts_for_key(key: str) -> Counts:
    """A key's family is its first word: ``video`` for ``video:7:detail``."""
    word = _leading_word(key)
    return counts_for(word[0] if word else OTHER, bounded=True)
