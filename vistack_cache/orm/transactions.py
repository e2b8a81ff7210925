"""Follow one connection's transactions, and send their invalidations when they end."""

from collections.abc import Callable
from functools import partial, update_wrapper
from typing import Any

from ..cache import context
from ..cache.changes import Changes
from ..cache.runtime import invalidate, invalidate_everything
from ..store import run
from .sql.statements import Control


class Transaction:
    def __init__(self, connection: Any) -> None:
        self.connection = connection
        self.changes = Changes()
        #: When its first query ran, which is the earliest that its snapshot can be from.
        self.began_at: float | None = None
        #: Whether later queries see that snapshot. ``None`` until somebody needs to know.
        self.keeps_snapshot: bool | None = None
        self.undone = False
        self._written = False
        self._committed = False
        self._listed_in: list[context.Transaction] = []
        #: Inside a ``TestCase``, the outermost block of the code under test that has written.
        self._test_block: object = None

    @property
    def in_test_case(self) -> bool:
        """``TestCase`` never commits, so whatever leaves the code's own blocks counts as that."""
        blocks = self.connection.atomic_blocks
        return bool(blocks) and blocks[0]._from_testcase

    @property
    def committed(self) -> bool:
        return not self.has_written() if self.in_test_case else self._committed and not self.undone

    def has_written(self) -> bool:
        if self._test_block and self._test_block not in self.connection.atomic_blocks:
            self._written, self._test_block = False, None
        return self._written

    def mark_written(self) -> None:
        if self.in_test_case:
            own = (block for block in self.connection.atomic_blocks if not block._from_testcase)
            self._test_block = next(own, None)
        self._written = bool(self._test_block) or not self.in_test_case
        if not self._listed_in:
            self._listed_in = context.thread.transactions
            self._listed_in.append(self)
            context.inherited.set(self._listed_in)

    def finish(self, committed: bool) -> None:
        self._committed, self._written = committed, False
        if self._listed_in:
            self._listed_in.remove(self)


class Transactions:
    """Wraps methods of the connection *instance*.

    That runs ahead of the application's commit hooks, cannot be skipped by one that raises, and
    sees manual commits, none of which holds for ``on_commit``.
    """

    def __init__(self, connection: Any) -> None:
        self.connection = connection
        self.open: Transaction | None = None
        self._test_writes = 0
        self._test_savepoints: dict[str, int] = {}
        for name in ("commit", "rollback", "close", "set_autocommit", "set_rollback"):
            wrap(connection, name, getattr(self, f"_{name}"))

    def current(self) -> Transaction | None:
        connection = self.connection
        if self.open is None and not connection.autocommit and connection.connection is not None:
            self.open = Transaction(connection)
        return self.open

    def report(self, changes: Changes, may_have_committed: bool = False) -> None:
        """Take what a write has changed, and send it as soon as the write can be seen."""
        transaction = self.current()
        if transaction:
            transaction.mark_written()
            if transaction.in_test_case:
                self._test_writes += not transaction.has_written()
            else:
                transaction.changes.merge(changes)
                # After a raw BEGIN, Django cannot be relied on to know when the transaction ends.
                if not (may_have_committed or self.connection.autocommit):
                    return
        if changes:
            run(invalidate(changes))

    def control(self, control: Control) -> None:
        transaction = self.current()
        if control.action == "begin":
            self.open = transaction or Transaction(self.connection)
        elif control.action == "end":
            self.end(committed=False)
        elif transaction and transaction.in_test_case:
            transaction.has_written()
            # A savepoint made by hand can undo writes that counted as committed.
            writes = self._test_savepoints.setdefault(control.savepoint, self._test_writes)
            if control.action == "undo" and writes != self._test_writes:
                invalidate_everything()
        elif transaction and control.action == "undo":
            transaction.undone = True

    def end(self, committed: bool) -> None:
        """A rollback invalidates too. It costs a miss, and not every table can be rolled back."""
        transaction, self.open = self.open, None
        if transaction:
            self._test_savepoints.clear()
            try:
                if transaction.changes:
                    run(invalidate(transaction.changes))
            finally:
                transaction.finish(committed)

    def _commit(self, commit: Callable[[], None]) -> None:
        try:
            commit()
        except BaseException:
            # It may have gone through with only the reply lost, or it may yet be tried again.
            if self.open:
                run(invalidate(self.open.changes))
            raise
        self.end(committed=True)

    def _rollback(self, rollback: Callable[[], None]) -> None:
        rollback()
        self.end(committed=False)

    def _close(self, close: Callable[[], None]) -> None:
        try:
            close()
        finally:
            if self.connection.connection is None or self.connection.closed_in_transaction:
                self.end(committed=False)

    def _set_autocommit(
        self, change: Callable[..., None], autocommit: bool, *args: Any, **kwargs: Any
    ) -> None:
        was_open = self.open
        if not autocommit:
            # Tasks started from here on must be able to find out when this thread has written.
            context.inherited.set(context.thread.transactions)
        change(autocommit, *args, **kwargs)
        if autocommit and was_open and was_open is self.open:  # SQLite and MySQL commit here.
            self.end(committed=False)

    def _set_rollback(self, set_rollback: Callable[[bool], None], rollback: bool) -> None:
        set_rollback(rollback)
        blocks = self.connection.atomic_blocks
        if rollback and blocks and blocks[-1]._from_testcase:
            invalidate_everything()


def wrap(connection: Any, method: str, around: Callable[..., Any]) -> None:
    original = getattr(connection, method)
    setattr(connection, method, update_wrapper(partial(around, original), original))
