"""Send invalidations, and hold back those that cannot be sent."""

from ..exceptions import Unavailable
from ..store import Command, Op
from . import bloom
from .backend import Backend
from .changes import Changes
from .local import tier
from .names import NAMESPACE

#: A longer backlog is replaced by one invalidation of everything.
MOST_HELD = 50_000


class Outbox:
    def __init__(self, backend: Backend) -> None:
        self.backend = backend
        self.held = Changes()

    def post(self, changes: Changes) -> Op[None]:
        """Send the changes, or else hold them and stop believing Redis until they are sent."""
        delivered = False
        try:
            if not self.backend.away:
                yield from self._deliver(changes)
                delivered = True
        except Unavailable:
            pass
        finally:  # Also when the caller is cancelled or interrupted.
            if not delivered:
                self.hold(changes)

    def hold(self, changes: Changes) -> None:
        with self.backend.lock:
            if NAMESPACE not in self.held.versions:
                self.held.merge(changes)
                if len(self.held) > MOST_HELD:
                    self.held = Changes([NAMESPACE])
            self.backend.distrust()

    def replay(self) -> Op[None]:
        with self.backend.lock:
            changes, self.held = self.held, Changes()
        try:
            if changes:
                yield from self._deliver(changes, probe=True)
        except BaseException:
            self.hold(changes)
            raise

    def _deliver(self, changes: Changes, probe: bool = False) -> Op[None]:
        backend = self.backend
        commands: list[Command] = [
            command
            for name, members in changes.members.items()
            for command in bloom.adding(backend, name, list(members))
        ]
        if names := changes.names():
            commands.append(("DEL", *map(backend.home.__add__, names)))
            commands.append(("PUBLISH", backend.channel, " ".join(names)))
        yield from backend.store.execute(backend.home, commands, probe)
        if names:
            tier.retire(names)
            # Redis answers a publisher before it writes to the subscribers. By the time it has
            # answered once more, the notice has left for all of them.
            yield from backend.store.execute(backend.home, [("PING",)], probe)
