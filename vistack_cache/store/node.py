"""One Redis server: who it is, and a breaker that spares callers its timeouts."""

import threading
from collections.abc import Sequence
from time import monotonic
from typing import Any

from redis.exceptions import (
    ClusterDownError,
    ReadOnlyError,
    RedisError,
    ResponseError,
)

from .. import signals
from ..exceptions import Unavailable
from ..log import logger
from .address import Address, Endpoint
from .driver import Op, run
from .pool import Pool, RoundTrip
from .script import Command

#: While a server is down, one caller tries it this often and the others fail at once.
PROBE_EVERY = 1.0

_DISABLED = ("BUSY ", "MISCONF", "NOREPLICAS", "READONLY")


class Node:
    def __init__(self, address: Address, endpoint: Endpoint, timeout: float) -> None:
        host, port = endpoint
        self.name = f"{host}:{port}" if port else host
        self.pool = Pool(address, endpoint, timeout)
        #: Changes when the server restarts. Empty where ``INFO`` does not tell.
        self.run_id = ""
        #: Changes whenever the server may have lost what it was told, with a ``run_id`` or without.
        self.incarnation = ""
        self.clustered = False
        self.down = False
        self.next_probe = 0.0
        self._lock = threading.Lock()

    def exchange(
        self, commands: Sequence[Command], probe: bool = False, heals: bool = True
    ) -> Op[list[Any]]:
        """One round trip. Errors that concern one command alone are returned as its reply."""
        was_down = self.down
        if was_down:
            if not probe and monotonic() < self.next_probe:
                raise Unavailable(f"Redis at {self.name} is down.")
            self.next_probe = monotonic() + self.pool.timeout + PROBE_EVERY
        trip = RoundTrip(self.pool, commands)
        try:
            replies: list[Any] = yield trip
        except (RedisError, OSError) as error:
            raise self._fail(error, may_have_run=trip.sent) from error
        if trip.greeting is not None:
            self._recognise(trip.greeting)
        for reply in replies:
            if isinstance(reply, ResponseError) and _concerns_the_server(reply):
                raise self._fail(reply, may_have_run=False) from reply
        if was_down:
            self.next_probe = 0.0  # It answers, so the next caller need not wait to try it.
            if heals and not any(isinstance(reply, ResponseError) for reply in replies):
                self._recover()
        return replies

    def ask(self, *command: str) -> Any:
        """A question about the server, which one that serves no keys would answer too. Blocks."""
        return run(self.exchange([command], probe=True, heals=False))[0]

    def _recognise(self, greeting: bytes | ResponseError) -> None:
        lines = greeting.decode(errors="replace").split() if isinstance(greeting, bytes) else []
        facts = dict(line.split(":", 1) for line in lines if ":" in line)
        run_id = facts.get("run_id", "")
        if self.run_id and run_id != self.run_id:
            self.pool.discard()  # Behind one address, some may still lead to the former server.
        self.run_id = run_id
        self.incarnation = run_id or f"{self.name} since {self.pool.discarded_at}"
        self.clustered = facts.get("redis_mode", facts.get("server_mode")) == "cluster"

    def _fail(self, error: Exception, may_have_run: bool) -> Unavailable:
        reason = str(error) or "Timeout"
        self.pool.failed_at = monotonic()
        self.next_probe = self.pool.failed_at + PROBE_EVERY
        self.pool.discard()
        if self._turn(down=True):
            alias = self.pool.address.alias
            logger.warning("Redis at %s (alias %r) is unavailable: %s", self.name, alias, reason)
            signals.redis_down.send_robust(Node, alias=alias, server=self.name, error=error)
        return Unavailable(f"Redis at {self.name} is unavailable: {reason}", may_have_run)

    def _recover(self) -> None:
        if self._turn(down=False):
            alias = self.pool.address.alias
            logger.info("Redis at %s (alias %r) is back.", self.name, alias)
            signals.redis_up.send_robust(Node, alias=alias, server=self.name)

    def _turn(self, down: bool) -> bool:
        with self._lock:
            changed, self.down = self.down != down, down
        return changed


def _concerns_the_server(error: ResponseError) -> bool:
    return isinstance(error, ReadOnlyError | ClusterDownError) or str(error).startswith(_DISABLED)
