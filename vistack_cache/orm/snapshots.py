"""Whether a connection's next query may see the database as it was some time ago."""

from collections.abc import Callable
from time import monotonic
from typing import Any
from weakref import WeakKeyDictionary

from ..cache.load import Load
from .transactions import Transaction, wrap

_QUESTIONS = {
    "postgresql": "SHOW transaction_isolation",
    "mysql": "SHOW VARIABLES WHERE Variable_name IN ('transaction_isolation', 'tx_isolation')",
    "sqlite": "PRAGMA journal_mode",
}
# Outside WAL, a SQLite reader keeps all writers out, so its snapshot cannot get old.
_ALWAYS_CURRENT = {
    "read committed",
    "read-committed",
    "delete",
    "truncate",
    "persist",
    "memory",
    "off",
}


class Snapshots:
    def __init__(self, connection: Any) -> None:
        self.connection = connection
        #: MySQL does not show a level that was set for the next transaction alone.
        self.level_was_set = False
        self._iterators: WeakKeyDictionary[Any, float] = WeakKeyDictionary()
        if (
            connection.vendor == "sqlite"
        ):  # An open .iterator() holds a snapshot, even in autocommit.
            wrap(connection, "chunked_cursor", self._note_iterator)

    def spoil(self, load: Load, transaction: Transaction | None, cursor: object) -> bool:
        """Whether a query could miss a write that one of the load's versions already allows for."""
        if getattr(self.connection, "isolation_level", None) == "read uncommitted":
            return True
        if transaction and transaction.in_test_case:
            return False
        starts = [start for other, start in self._iterators.items() if other is not cursor]
        if transaction and transaction.began_at is not None:
            starts.append(transaction.began_at)
        if not starts or not load.has_version_newer_than(min(starts)):
            return False
        if transaction is None:
            return self._keeps_snapshots()
        if transaction.keeps_snapshot is None:
            transaction.keeps_snapshot = self._keeps_snapshots()
        return transaction.keeps_snapshot

    def _keeps_snapshots(self) -> bool:
        connection = self.connection
        if connection.vendor not in _QUESTIONS or (
            self.level_was_set and connection.vendor == "mysql"
        ):
            return True
        cursor = connection.connection.cursor()  # The driver's own, so that no query is counted.
        try:
            cursor.execute(_QUESTIONS[connection.vendor])
            return cursor.fetchall()[0][-1].lower() not in _ALWAYS_CURRENT
        except connection.Database.Error:
            return True
        finally:
            cursor.close()

    def _note_iterator(self, chunked_cursor: Callable[[], Any]) -> Any:
        cursor = chunked_cursor()
        self._iterators[cursor] = monotonic()
        return cursor
