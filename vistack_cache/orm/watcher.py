"""The execute wrapper that sees every statement of a connection.

Signals would miss bulk writes, cascades, raw SQL and migrations. Every one of them is a statement.
"""

import asyncio
from collections.abc import Callable, Sequence
from time import monotonic
from typing import Any

from django.db import DataError, IntegrityError, ProgrammingError, connections, router

from ..cache.changes import Changes
from ..cache.context import current_scope, inherited, scope
from ..cache.load import Load
from ..cache.runtime import invalidate
from ..conf import config
from ..store import Call, Op, run
from .analysis import analysis
from .results import CursorResult, Result
from .snapshots import Snapshots
from .sql.statements import Control
from .transactions import Transaction, Transactions
from .writes import Effects

_UNKNOWN = Result()


class Watcher:
    def __init__(self, connection: Any) -> None:
        self.connection = connection
        self.transactions = Transactions(connection)
        self.snapshots = Snapshots(connection)

    def see(
        self,
        execute: Callable[..., Any],
        sql: Any,
        params: Any,
        many: bool,
        context: dict[str, Any],
    ) -> Any:
        is_select = type(sql) is str and sql.startswith("SELECT") and ";" not in sql
        if (
            is_select
            and self.connection.autocommit
            and scope.get() is None
            and not self.transactions.open
        ):
            return execute(sql, params, many, context)

        cursor = context["cursor"]
        text = sql if isinstance(sql, str) else _text_of(sql, cursor)
        steps = () if is_select else analysis().steps(text, self.connection.vendor)
        load = current_scope().load if scope.get() else None
        transaction = self.transactions.current()
        if load and not steps:
            self._prepare_for(load, text, cursor)
        if transaction and transaction.began_at is None:
            transaction.began_at = monotonic()
        try:
            if not steps:
                return execute(sql, params, many, context)
            return self._execute_write(steps, execute, sql, params, many, context)
        finally:
            if load and transaction and transaction.has_written():
                load.drafts.add(transaction)

    def _prepare_for(self, load: Load, sql: str, cursor: object) -> None:
        """Before a loader's query: pin what it reads, and judge how old its answer may be."""
        connection, known = self.connection, analysis()
        mentioned = known.tables_in(sql, connection.vendor)
        if load.source.discovers:
            watched = known.tables.by_name
            run(load.depend_on([watched[name][0].name for name in mentioned if name in watched]))
        models = known.tables.model_of
        if any(router.db_for_write(models[name]) != connection.alias for name in mentioned):
            lag = config().REPLICA_LAG
            if load.has_version_newer_than(monotonic() - lag):
                load.keep_at_most(lag)
        if self.snapshots.spoil(load, self.transactions.open, cursor):
            load.private = True

    def _execute_write(
        self,
        steps: Sequence[Effects | Control],
        execute: Callable[..., Any],
        sql: Any,
        params: Any,
        many: bool,
        context: dict[str, Any],
    ) -> Any:
        cursor = context["cursor"]
        first = steps[0]
        alone = len(steps) == 1 and not many
        try:
            returned = execute(sql, params, many, context)
            result = _UNKNOWN
            if isinstance(first, Effects) and (first.plans or first.cascades) and not many:
                drained = CursorResult(cursor)
                result = drained if alone else _UNKNOWN
                returned = cursor.cursor if returned is drained.cursor else returned
        except BaseException as error:
            refused = isinstance(error, IntegrityError | DataError | ProgrammingError)
            if not (refused and alone and isinstance(first, Effects) and first.is_simple):
                # Part of it may have been done, or all of it with only the reply lost.
                self._follow(
                    [step for step in steps if step != Control("begin")],
                    None if many else params,
                    _UNKNOWN,
                )
            raise
        self._follow(steps, None if many else params, result)
        return returned

    def _follow(self, steps: Sequence[Effects | Control], params: Any, result: Result) -> None:
        for step in steps:
            if isinstance(step, Effects):
                commits = not (step.is_simple or self.connection.features.can_rollback_ddl)
                self.transactions.report(step.changes(params, result), may_have_committed=commits)
            elif step.action == "isolate":
                self.snapshots.level_was_set = True
            else:
                self.transactions.control(step)


def _text_of(sql: Any, cursor: Any) -> str:
    if isinstance(sql, bytes):
        return sql.decode(errors="replace")
    return str(sql.as_string(cursor.cursor) if hasattr(sql, "as_string") else sql)


def watch(connection: Any, **kwargs: object) -> None:
    if watcher := getattr(connection, "vistack_watcher", None):
        watcher.transactions.end(committed=False)  # It has connected anew.
    else:
        connection.vistack_watcher = watcher = Watcher(connection)
    if watcher.see not in connection.execute_wrappers:
        # At the front, because execute_wrapper() blocks push and pop at the back.
        connection.execute_wrappers.insert(0, watcher.see)


def invalidate_after_commit(changes: Changes) -> Op[None]:
    """Send the changes once this thread's transactions have ended, or now if it has none."""
    # The context holds a list only if a transaction was ever begun in it, which spares async
    # callers the trip to the ORM's thread.
    on_loop = asyncio._get_running_loop() is not None
    if (on_loop and inherited.get() == ()) or not (yield Call(_defer, changes)):
        yield from invalidate(changes)


def _defer(changes: Changes) -> bool:
    open_now = _open_transactions()
    for transactions, transaction in open_now:
        # With autocommit off there may be nothing to commit, and so no commit to wait for.
        idle = not (transaction.connection.in_atomic_block or transaction.has_written())
        transactions.report(changes, may_have_committed=idle)
    return bool(open_now)


def in_transaction() -> bool:
    """Whether this thread is in a transaction, other than a ``TestCase``'s."""
    return any(not transaction.in_test_case for _, transaction in _open_transactions())


def _open_transactions() -> list[tuple[Transactions, Transaction]]:
    watchers = (getattr(each, "vistack_watcher", None) for each in connections.all(True))
    following = (watcher.transactions for watcher in watchers if watcher)
    return [(each, transaction) for each in following if (transaction := each.current())]
