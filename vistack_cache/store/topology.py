"""Which server holds a key: the only one, Sentinel's primary, or a cluster's shard."""

import threading
from contextlib import suppress
from math import inf
from time import monotonic

from redis import Sentinel
from redis.crc import REDIS_CLUSTER_HASH_SLOTS, key_slot
from redis.exceptions import RedisError

from ..exceptions import Unavailable
from ..log import warn_sparingly
from .address import Address, Endpoint
from .driver import run
from .node import PROBE_EVERY, Node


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
        self._lock = threading.Lock()
        self._sentinel = None
        if address.sentinels:
            timeouts = {"socket_timeout": timeout, "socket_connect_timeout": timeout}
            options = {**address.sentinel_options, **timeouts, "protocol": 2}
            self._sentinel = Sentinel(address.sentinels, sentinel_kwargs=options)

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
            try:
                endpoint = self._sentinel.discover_master(self.address.endpoint[0])
            except (RedisError, OSError) as error:
                service = self.address.endpoint[0]
                warn_sparingly("Sentinel names no primary for %r: %s", service, error)
                raise Unavailable(f"Sentinel names no primary for {service!r}.") from error
            self.primary = self.node_at(endpoint)
            return
        seed = self.node_at(self.address.endpoint)
        if self.primary is None:
            run(seed.exchange([("PING",)], probe=True))
        if seed.clustered:
            self._map_cluster()
        self.primary = seed

    def _map_cluster(self) -> None:
        for node in sorted(self.nodes.values(), key=lambda node: (node.down, node.next_probe)):
            with suppress(Unavailable):
                [ranges] = run(node.exchange([("CLUSTER", "SLOTS")], probe=True))
                if isinstance(ranges, list) and ranges:
                    break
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
