"""The cheapest way to give each caller its own copy of a value, worked out once."""

import datetime
import pickle
from collections.abc import Callable, Collection, Iterable
from decimal import Decimal
from enum import Enum
from functools import partial
from itertools import chain, repeat
from sys import getsizeof
from typing import Any, TypeAlias
from uuid import UUID

from django.db.models.base import Model, ModelState
from django.utils.safestring import SafeString

from .entries import dumps

Copier: TypeAlias = Callable[[], Any]

_IMMUTABLE = frozenset(
    {type(None), bool, int, float, complex, str, bytes, SafeString, Decimal, UUID}
    | {datetime.date, datetime.time, datetime.datetime, datetime.timedelta}
)
_PICKLE_HOOKS = ("__reduce__", "__reduce_ex__", "__getstate__", "__setstate__")
_MOST_CONTAINERS = 300  # Planning for more would cost more than it saves.
_STEP_BYTES = 200


class _Intricate(Exception):
    """Only pickle copies this value faithfully."""


def copier(value: object, payload: bytes | None = None) -> tuple[Copier, int]:
    """A function that returns copies of ``value``, which it keeps, and the bytes that it holds."""
    planner = _Planner()
    try:
        copy = planner.plan(value)
    except (_Intricate, RecursionError):
        payload = payload or dumps(value)
        return partial(pickle.loads, payload), len(payload) + _STEP_BYTES
    return copy or repeat(value).__next__, planner.size


class _Planner:
    def __init__(self) -> None:
        self.size = 0
        self.containers = 0
        self.seen: set[int] = set()

    def plan(self, value: Any) -> Copier | None:
        """``None`` for a value that needs no copy."""
        kind = type(value)
        self.size += getsizeof(value)
        if kind in _IMMUTABLE or isinstance(value, Enum | type):
            return None
        if kind is tuple:
            if not (steps := self._steps(enumerate(value), value)):
                return None
            as_list = _patched(list(value).copy, steps)
            return lambda: tuple(as_list())
        # An object met twice must be one object in the copy too.
        self.containers += 1
        if id(value) in self.seen or self.containers > _MOST_CONTAINERS:
            raise _Intricate
        self.seen.add(id(value))
        self.size += _STEP_BYTES
        if kind is list and self._are_flat_dicts(value):
            return lambda: list(map(dict.copy, value))
        if kind is list:
            return _patched(value.copy, self._steps(enumerate(value), value))
        if kind in (dict, set, frozenset):
            if self._steps(enumerate(value), value):
                raise _Intricate
            steps = self._steps(value.items(), value.values()) if kind is dict else []
            return _patched(value.copy, steps)
        if kind is ModelState or (isinstance(value, Model) and _pickles_plainly(kind)):
            return partial(_instance, kind, self.plan(vars(value)))
        raise _Intricate

    def _are_flat_dicts(self, items: list[Any]) -> bool:
        """Records, as from ``values()``. However many, they are checked without a loop of ours."""
        if set(map(type, items)) != {dict}:
            return False
        ids = set(map(id, items))
        keys = list(chain.from_iterable(items))
        leaves = [*dict(zip(map(id, keys), keys, strict=True)).values()]
        leaves += chain.from_iterable(map(dict.values, items))
        if len(ids) < len(items) or ids & self.seen or not _IMMUTABLE.issuperset(map(type, leaves)):
            return False
        self.seen |= ids
        self.size += sum(map(getsizeof, chain(items, leaves)))
        return True

    def _steps(
        self, places: Iterable[tuple[Any, Any]], items: Collection[Any]
    ) -> list[tuple[Any, Copier]]:
        if _IMMUTABLE.issuperset(map(type, items)):
            self.size += sum(map(getsizeof, items))
            return []
        return [(place, copy) for place, item in places if (copy := self.plan(item))]


def _patched(shallow: Copier, steps: list[tuple[Any, Copier]]) -> Copier:
    if not steps:
        return shallow

    def copy() -> Any:
        new = shallow()
        for place, step in steps:
            new[place] = step()
        return new

    return copy


def _instance(kind: type, attributes: Any) -> object:
    new: object = object.__new__(kind)
    object.__setattr__(new, "__dict__", attributes())
    return new


def _pickles_plainly(kind: type) -> bool:
    return all(getattr(kind, hook) is getattr(Model, hook) for hook in _PICKLE_HOOKS)
