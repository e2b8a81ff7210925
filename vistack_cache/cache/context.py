"""What surrounds a call: a loader, a transaction, ``bypass()`` or ``trace()``."""

import threading
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from contextvars import ContextVar
from typing import TYPE_CHECKING, Literal, NamedTuple, Protocol, TypeAlias

if TYPE_CHECKING:
    from .load import Load

Origin: TypeAlias = Literal["local", "redis", "bloom", "shared", "loader", "fallback"]


class Answer(NamedTuple):
    family: str
    key: object
    origin: Origin


class Scope(NamedTuple):
    bypass: bool = False
    answers: list[Answer] | None = None
    load: "Load | None" = None


#: ``None`` in the common case, which is all that a local hit has to find out.
scope: ContextVar[Scope | None] = ContextVar("vistack_cache.scope", default=None)
PLAIN = Scope()


def current_scope() -> Scope:
    found = scope.get() or PLAIN
    if found.load and found.load.finished:  # A task that outlived the loader that started it.
        found = found._replace(load=None)
        scope.set(None if found == PLAIN else found)
    return found


@contextmanager
def entering(inner: Scope) -> Iterator[None]:
    token = scope.set(inner)
    try:
        yield
    finally:
        scope.reset(token)


@contextmanager
def bypass() -> Iterator[None]:
    """Read from the source inside this block. Writes still invalidate."""
    with entering(current_scope()._replace(bypass=True)):
        yield


@contextmanager
def trace() -> Iterator[list[Answer]]:
    """List where each answer inside this block came from, nested reads included."""
    answers: list[Answer] = []
    with entering(current_scope()._replace(answers=answers)):
        yield answers


class Transaction(Protocol):
    @property
    def committed(self) -> bool:
        """Whether all that it wrote is known to be committed."""

    def has_written(self) -> bool: ...


class _Thread(threading.local):
    def __init__(self) -> None:
        self.transactions: list[Transaction] = []


#: The open transactions of this thread's database connections.
thread = _Thread()
#: The same list, for the tasks whose queries run on that thread.
inherited: ContextVar[Sequence[Transaction]] = ContextVar("vistack_cache.transactions", default=())


def in_written_transaction() -> bool:
    own, others = thread.transactions, inherited.get()
    return bool(own or others) and any(each.has_written() for each in (*own, *others))
