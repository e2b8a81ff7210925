"""The counts of all processes, as Redis keeps them.

Each hash has fields of the form ``<counter> <subject>``.

====================  ==============================================================
``stats:totals``      by family, for as long as the family is in use
``stats:<n>``         by family, in the nth ten minutes since the epoch
``stats:<n>:minutes`` by minute, in those ten minutes
``stats:families``    when each family was last counted, which bounds their number
``stats:processes``   when each process last reported
``stats:from:<id>``   the number of that process's last batch
====================  ==============================================================
"""

import json
from collections import defaultdict
from collections.abc import Iterable, Mapping
from dataclasses import dataclass, fields
from datetime import UTC, datetime
from typing import NamedTuple

from ..cache import stats
from ..cache.backend import Backend
from ..store import Command, Script, run

RECORD = Script(__file__, "record")

#: A process that has been silent for this many seconds is taken to have ended.
SILENCE = 60

_PERIOD = 600
_PERIODS_SHOWN = 7  # The present one and an hour before it.


@dataclass(slots=True, eq=False)
class Figures(stats.Counts):
    """Counts summed over processes, with those that are kept apart in each."""

    #: Reads, of any family, whose entry a write to this model had outdated.
    lost_hits: int = 0
    #: Times that a process found a server down. The family is the ``CACHES`` alias.
    outages: int = 0

    @property
    def hits(self) -> int:
        """Keys answered without a load."""
        return self.local_hits + self.redis_hits + self.shared_hits + self.bloom_refusals

    @property
    def reads(self) -> int:
        return self.hits + self.misses

    @property
    def hit_rate(self) -> float | None:
        return self.hits / self.reads if self.reads else None

    def add(self, counter: str, amount: float) -> None:
        total = getattr(self, counter)
        setattr(self, counter, total + type(total)(amount))


COUNTERS = [each.name for each in fields(Figures) if each.type in (int, float)]


class Batch(NamedTuple):
    """What one process has counted since its previous batch."""

    process: str
    number: int
    time: float
    amounts: Mapping[str, Mapping[str, float]]
    #: The families that are counted as "other" when Redis knows too many.
    bounded: frozenset[str] = frozenset()
    is_last: bool = False


@dataclass(frozen=True, kw_only=True)
class Statistics:
    processes: int
    #: Where all but ``totals`` begin: 60 to 70 minutes ago.
    since: datetime
    overall: Figures
    #: The most read first.
    families: list[Figures]
    minutes: dict[datetime, Figures]
    #: How often a process found a server down, by alias.
    outages: dict[str, int]


def record(backend: Backend, batch: Batch) -> None:
    period = int(batch.time // _PERIOD)
    names = [
        f"from:{batch.process}",
        "processes",
        "families",
        "totals",
        period,
        f"{period}:minutes",
    ]
    items = [
        # As text, because Lua would round large numbers.
        (family, family in batch.bounded, {name: f"{n:.6f}" for name, n in amounts.items()})
        for family, amounts in batch.amounts.items()
    ]
    run(
        backend.store.evaluate(
            RECORD,
            [_key(backend, name) for name in names],
            *(batch.process, batch.number, int(batch.time), int(batch.time // 60)),
            *(int(batch.is_last), json.dumps(items), json.dumps(COUNTERS)),
            *(stats.MOST_FAMILIES, stats.OTHER),
        )
    )


def totals(backend: Backend) -> list[Figures]:
    """Each family's counts, which only grow while it is in use and Redis keeps them."""
    replies = run(backend.store.execute(backend.home, [("HGETALL", _key(backend, "totals"))]))
    return sorted(_sum(replies).values(), key=lambda figures: figures.family)


def last_hour(backend: Backend, now: float) -> Statistics:
    last = int(now // _PERIOD)
    periods = range(last + 1 - _PERIODS_SHOWN, last + 1)
    commands: list[Command] = [("ZCOUNT", _key(backend, "processes"), now - SILENCE, "+inf")]
    for period in periods:
        commands += [("HGETALL", _key(backend, name)) for name in (period, f"{period}:minutes")]
    processes, *hashes = run(backend.store.execute(backend.home, commands))
    by_family, by_minute = _sum(hashes[::2]).values(), _sum(hashes[1::2])
    overall = Figures("")
    for figures in by_family:
        for counter in COUNTERS:
            overall.add(counter, getattr(figures, counter))
    minutes = {
        datetime.fromtimestamp(minute * 60, UTC): by_minute.get(str(minute), Figures(""))
        for minute in range(periods[0] * _PERIOD // 60, int(now // 60) + 1)
    }
    return Statistics(
        processes=processes,
        since=min(minutes),
        overall=overall,
        families=sorted(filter(is_family, by_family), key=lambda each: (-each.reads, each.family)),
        minutes=minutes,
        outages={each.family: each.outages for each in by_family if each.outages},
    )


def is_family(figures: Figures) -> bool:
    """Rather than an alias, which has nothing but outages."""
    return any(getattr(figures, counter) for counter in COUNTERS if counter != "outages")


def _key(backend: Backend, name: object) -> str:
    return f"{backend.home}stats:{name}"


def _sum(hashes: Iterable[list[bytes]]) -> dict[str, Figures]:
    found: dict[str, Figures] = defaultdict(lambda: Figures(""))
    for flat in hashes:
        for field, amount in zip(flat[::2], flat[1::2], strict=True):
            counter, _, subject = field.decode(errors="replace").partition(" ")
            if counter in COUNTERS:  # A newer release beside this one may count more.
                found[subject].family = subject
                found[subject].add(counter, float(amount))
    return found
