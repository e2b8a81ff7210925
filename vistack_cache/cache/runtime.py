"""This process's cache, and the thread that keeps it in step with Redis."""

import threading
from collections.abc import Collection
from contextlib import suppress
from math import inf
from multiprocessing.util import Finalize
from time import monotonic

from ..conf import config
from ..exceptions import Unavailable
from ..lifetime import PerProcess
from ..log import logger, warn_sparingly
from ..store import Op, Store, Subscription, run, store_for
from . import isolation
from .backend import Backend, has_key_function
from .changes import Changes
from .flights import Flights
from .local import LEASE, tier
from .names import NAMESPACE
from .outbox import Outbox

TICK = 0.1
HEARTBEAT = 0.2
#: After an outage, how long to wait for other processes to send what they held back.
QUARANTINE = 1.0

_MOST_HINTS = 10_000
_MOST_PER_HINT = 16


class Runtime:
    def __init__(self, store: Store) -> None:
        self.config = config()
        self.backend = Backend(store, isolation.partition())
        self.outbox = Outbox(self.backend)
        self.flights = Flights()
        #: The versions that entries named when they were last seen, to ask for in the same trip.
        self.hints: dict[str, tuple[str, ...]] = {}
        #: When each Bloom filter may next be offered a rebuild in the background.
        self.next_rebuild: dict[str, float] = {}
        self.reading = False
        self._listening = False
        self._beat_at = 0.0
        self._beating = threading.Lock()
        self._closed = threading.Event()
        self._thread: threading.Thread | None = None
        tier.capacity = self.config.LOCAL_MAX_BYTES
        tier.qualify = self.backend.entry_prefix if has_key_function(store.address.alias) else None

    def start_reading(self) -> None:
        """Meet Redis before the first read. A process that only writes needs none of this."""
        with self._beating:
            if not self.reading:
                self._listening = tier.capacity > 0
                if not self.backend.away:
                    self._beat()
                self.reading = True
        self._start_thread()

    def remember(self, entry: str, versions: Collection[str]) -> None:
        # With a local tier an entry is seldom read from Redis twice.
        if not tier.capacity and len(versions) <= _MOST_PER_HINT:
            if len(self.hints) >= _MOST_HINTS:
                self.hints.clear()
            self.hints[entry] = tuple(versions)

    def invalidate(self, changes: Changes) -> Op[None]:
        try:
            yield from self.outbox.post(changes)
        finally:
            if self.backend.away:
                self._start_thread()

    def close(self) -> None:
        if self._closed.is_set():
            return
        self._closed.set()
        if self._thread:
            self._at_exit.cancel()
            with suppress(RuntimeError):  # It never started, or this is it.
                self._thread.join()
        try:
            run(self.outbox.replay())
        except Unavailable as error:
            if not self.backend.partition:
                logger.error("Invalidations are lost, so entries may be stale: %s", error)
        # Code that runs later still in the process's exit may write, but reads go to the source.
        self.backend.away, self.backend.trusted_from = False, inf
        tier.detach()

    def _start_thread(self) -> None:
        with self.backend.lock:
            if self._thread is None:
                # Unlike atexit, this also runs in the children of multiprocessing.
                self._at_exit = Finalize(None, self.close, exitpriority=0)
                self._thread = threading.Thread(
                    target=self._keep_house, name="vistack_cache", daemon=True
                )
                with suppress(RuntimeError):  # The interpreter is shutting down.
                    self._thread.start()

    def _keep_house(self) -> None:
        while not self._closed.wait(TICK):
            try:
                # Redis buffers what a subscriber does not read, at the cost of evicting keys.
                tier.drain()
                if self.backend.away or monotonic() - self._beat_at > HEARTBEAT - TICK / 2:
                    with self._beating:
                        self._beat()
            except Exception as error:
                self.backend.distrust()
                warn_sparingly("The %s thread failed and will go on.", "housekeeping", error=error)

    def _beat(self) -> None:
        backend = self.backend
        self._beat_at = asked_at = monotonic()
        try:
            namespace = self._take_pulse()
            if backend.away:
                self._recover()
        except Unavailable as error:
            backend.distrust(error)
            return
        if self._listening and not backend.away:
            self._listen(namespace, asked_at)

    def _take_pulse(self) -> bytes | None:
        backend, topology = self.backend, self.backend.store.topology
        if monotonic() > topology.expires - 2 * HEARTBEAT:
            topology.refresh()  # Ahead of time, so that no request has to.
        # The DEL finds out a server that has turned read-only and could take no invalidation.
        pulse = [("DEL", backend.home + "pulse"), backend.reading([NAMESPACE]), ("TIME",)]
        _, [namespace], (seconds, micros) = run(backend.store.execute(backend.home, pulse, True))
        backend.clock_offset = int(seconds) + int(micros) / 1e6 - monotonic()
        run_id = topology.node_for(backend.home).run_id
        with backend.lock:
            if backend.run_id is None and not backend.away:
                backend.trusted_from = 0.0
            elif backend.run_id != run_id:
                backend.distrust()
            backend.recognise(run_id)
        return namespace  # type: ignore[no-any-return]

    def _recover(self) -> None:
        backend = self.backend
        if not backend.run_id:  # There is no telling whether it came back from a snapshot.
            self.outbox.hold(Changes([NAMESPACE]))
        # Writers add to the backlog until `away` is cleared, so leave them no gap.
        run(self.outbox.replay())
        with backend.lock:
            backend.away = False
        run(self.outbox.replay())
        with backend.lock:
            if not backend.away:
                backend.trusted_from = monotonic() + QUARANTINE
                backend.trouble = "Redis has only just come back."

    def _listen(self, namespace: bytes | None, asked_at: float) -> None:
        backend = self.backend
        home = backend.store.topology.node_for(backend.home)
        subscription = tier.subscription
        if subscription and subscription.node is home and asked_at < tier.leased_until + 5 * LEASE:
            tier.renew(namespace, asked_at)
            return
        try:
            tier.attach(Subscription(home, backend.channel), asked_at)
        except Unavailable as error:
            tier.detach()
            warn_sparingly(
                "The local tier is off until %s takes a subscriber: %s", home.name, error
            )


def _make() -> Runtime | None:
    store = store_for(config().CACHE_ALIAS)
    return Runtime(store) if store else None


#: ``None`` where the alias is not Redis.
current = PerProcess(_make, lambda runtime: runtime.close() if runtime else None)


def invalidate(changes: Changes) -> Op[None]:
    if changes and (runtime := current()):
        yield from runtime.invalidate(changes)


def invalidate_everything() -> None:
    if isolation.under_test():
        isolation.move_on()
        current.reset()
    else:
        run(invalidate(Changes([NAMESPACE])))
