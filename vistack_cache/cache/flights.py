"""Singleflight: callers in one process that miss the same key share one trip to the source."""

import asyncio
import threading
from collections.abc import Iterable, Iterator
from concurrent.futures import Future
from contextlib import contextmanager, suppress
from itertools import count
from typing import NamedTuple

from .entries import Entry

#: Orders events across threads, which a clock cannot do when it reads the same twice.
moment = count().__next__

#: No follower waits longer. Its leader may be stuck behind a lock that the follower holds.
PATIENCE = 60.0


class Outcome(NamedTuple):
    result: Entry | Exception
    #: The result was true at some point after this moment, so it suits whoever came before.
    fresh_at: int


class Flight:
    """One caller's lead on some keys. Those without an outcome must be tried again."""

    def __init__(self) -> None:
        self.outcomes: dict[str, Outcome] = {}
        self.interrupted = False
        #: The flights that calls inside this one's loader are following.
        self.follows: list[Flight] = []
        self.thread = threading.get_ident()
        self.on_loop = asyncio._get_running_loop() is not None
        self.landed: Future[None] = Future()
        self.landed.set_running_or_notify_cancel()  # So that no cancelled follower can cancel it.


class Flights:
    def __init__(self) -> None:
        self._flying: dict[str, Flight] = {}
        self._lock = threading.Lock()

    @contextmanager
    def lead(self, names: Iterable[str]) -> Iterator[tuple[Flight, list[Flight]]]:
        """A new flight, and the flight that each name is on: the new one if it had none."""
        flight = Flight()
        led = {}
        try:
            with self._lock:
                led = {name: self._flying.setdefault(name, flight) for name in names}
            yield flight, list(led.values())
        except BaseException as error:
            flight.interrupted = not isinstance(error, Exception)
            raise
        finally:
            with self._lock:
                for name, leader in led.items():
                    if leader is flight:
                        del self._flying[name]
            flight.landed.set_result(None)

    @contextmanager
    def follow(self, flight: Flight, mine: list[Flight]) -> Iterator[bool]:
        """Whether a caller inside the loaders of ``mine`` can wait without waiting for itself."""
        with self._lock:
            safe = not _reaches(flight, mine)
            followers = mine if safe else []
            for each in followers:
                each.follows.append(flight)
        try:
            yield safe
        finally:
            with self._lock:
                for each in followers:
                    each.follows.remove(flight)


def _reaches(flight: Flight, targets: list[Flight]) -> bool:
    return flight in targets or any(_reaches(other, targets) for other in flight.follows)


class Landing:
    """The effect of waiting for a flight. Its result is whether the flight landed."""

    def __init__(self, flight: Flight, lock_wait: float) -> None:
        self.flight = flight
        self.lock_wait = lock_wait

    def run(self) -> bool:
        flight = self.flight
        if flight.thread != threading.get_ident():
            with suppress(TimeoutError):
                # An async leader may need this very thread for its queries.
                flight.landed.result(self.lock_wait if flight.on_loop else PATIENCE)
        return flight.landed.done()

    async def arun(self) -> bool:
        await asyncio.wait([asyncio.wrap_future(self.flight.landed)], timeout=PATIENCE)
        return self.flight.landed.done()
