"""Which server holds a key: the only one, Sentinel's primary, or a cluster's shard."""

import threading
from contextlib import suppress
from math import inf
from random import random
from time import monotonic

from redis import Sentinel
from redis.backoff import NoBackoff
from redis.crc import REDIS_CLUSTER_HASH_SLOTS, key_slot
from redis.exceptions import RedisError
from redis.retry import Retry

from ..exceptions import Unavailable
from ..log import logger, warn_sparingly
from .address import Address, Endpoint
from .node import PROBE_EVERY, Node

_MOST_ASKED = 3  # Nodes of a cluster per refresh, each of which may cost a timeout.


class Topology:
    def __init__(self, address: Address, timeout: float) -> None:
        self.address = address
        self.timeout = timeout
        self.nodes: dict[Endpoint, Node] = {}
        #: A cluster's primary for each slot. Empty outside a cluster.
        self.slots: list[Node] = []
        self.primary: Node | None = None
        #: When ``refresh`` is next due.
        self.expires = 0.0
        self._problem = "Redis has not been reached yet."
        self._refreshed_at = 0.0
        self._lock = threading.RLock()  # A receiver of redis_down may use the store.
        self._sentinel = None
        if address.sentinels:
            options = {
                **address.sentinel_options,
                "socket_timeout": timeout,
                "socket_connect_timeout": timeout,
                "retry": Retry(NoBackoff(), 0),
                "protocol": 2,
                "driver_info": None,
            }
            self._sentinel = Sentinel(address.sentinels, sentinel_kwargs=options)

    @property
    def can_move(self) -> bool:
        """Whether another server may take over a key."""
        return bool(self._sentinel or self.slots)

    def node_for(self, key: str) -> Node:
        if self.slots:
            return self.slots[key_slot(key.encode())]
        if self.primary is None:
            raise Unavailable(self._problem)
        return self.primary

    def node_at(self, endpoint: Endpoint) -> Node:
        if endpoint not in self.nodes:
            self.nodes.setdefault(endpoint, Node(self.address, endpoint, self.timeout))
        return self.nodes[endpoint]

    def primaries(self) -> list[Node]:
        return list(dict.fromkeys(self.slots)) or [self.node_for("")]

    def doubt(self) -> None:
        """A server failed, so another may take its place."""
        if self.slots:
            self.expires = min(self.expires, self._refreshed_at + PROBE_EVERY)

    def note_move(self, slot: int, node: Node) -> None:
        """The slot's former owner knows best. The others may not have heard yet."""
        if self.slots:
            self.slots[slot] = node
        self.expires = min(self.expires, self._refreshed_at + PROBE_EVERY)

    def refresh(self) -> None:
        """Ask who serves what. Blocks. If nobody can say, what was known stays."""
        asked = monotonic()
        with self._lock:
            if self._refreshed_at > asked:
                return
            if self.primary:
                self.expires = asked + PROBE_EVERY  # Others carry on with the old answer.
            try:
                self._discover()
            except Unavailable as error:
                self._problem = str(error)
                self.expires = monotonic() + PROBE_EVERY
            else:
                # A primary that Sentinel has replaced may go on answering, so keep asking.
                self.expires = monotonic() + PROBE_EVERY if self._sentinel else inf
            self._refreshed_at = monotonic()

    def close(self) -> None:
        for node in list(self.nodes.values()):
            node.pool.discard()
        for client in self._sentinel.sentinels if self._sentinel else ():
            client.close()

    def _discover(self) -> None:
        if self._sentinel:
            self._ask_sentinel(self._sentinel)
        elif self.slots:
            self._map_cluster(sorted(self.nodes.values(), key=lambda node: (node.down, random())))
        else:
            seed = self._seed()
            if _in_cluster(seed):
                self._map_cluster([seed])
            self.primary = seed

    def _ask_sentinel(self, sentinel: Sentinel) -> None:
        service = self.address.endpoint[0]
        try:
            primary = self.node_at(sentinel.discover_master(service))
        except (RedisError, OSError) as error:
            warn_sparingly("Sentinel names no primary for %r: %s", service, error)
            raise Unavailable(f"Sentinel names no primary for {service!r}.") from error
        former, self.primary = self.primary, primary
        if former and former is not primary:
            logger.info("The primary of %r is now %s.", service, primary.name)

    def _seed(self) -> Node:
        """The first server of ``LOCATION``, or in its absence another that is in a cluster."""
        first = self.node_at(self.address.endpoint)
        try:
            first.ask("PING")
        except Unavailable:
            for other in map(self.node_at, self.address.others):
                with suppress(Unavailable):
                    other.ask("PING")
                    if _in_cluster(other):
                        return other
            raise
        return first

    def _map_cluster(self, nodes: list[Node]) -> None:
        for node in nodes[:_MOST_ASKED]:
            with suppress(Unavailable):
                ranges = node.ask("CLUSTER", "SLOTS")
                if isinstance(ranges, list) and ranges:
                    break
                warn_sparingly("Redis at %s lists no slots: %r", node.name, ranges)
        else:
            raise Unavailable(f"No node of the cluster of {self.address.alias!r} lists its slots.")
        slots = [node] * REDIS_CLUSTER_HASH_SLOTS
        for first, last, *servers in ranges:
            # Replicas are noted too: they can be asked when every known primary is gone.
            primary, *_ = [
                self.node_at((host.decode() if host else node.pool.endpoint[0], port))
                for host, port, *_ in servers
            ]
            slots[first : last + 1] = [primary] * (last + 1 - first)
        self.slots = slots


def _in_cluster(node: Node) -> bool:
    return node.clustered if node.run_id else isinstance(node.ask("CLUSTER", "SLOTS"), list)
