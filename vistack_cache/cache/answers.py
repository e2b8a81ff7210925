"""Collect one call's answers, count them, and tell an enclosing loader what they depend on."""

from collections.abc import Hashable, Sequence
from math import inf
from typing import Any

from django.core.exceptions import PermissionDenied
from django.http import Http404

from .. import signals
from ..log import warn_sparingly
from ..store import Op
from .context import Answer, Origin, current_scope
from .entries import is_absent
from .load import Load
from .source import Source


def is_failure(error: Exception) -> bool:
    """Whether the source is in trouble, rather than the loader giving an answer by raising."""
    return not isinstance(error, Http404 | PermissionDenied)


class Answers:
    __slots__ = ("scope", "source", "values")

    def __init__(self, source: Source) -> None:
        self.source = source
        self.scope = current_scope()
        self.values: dict[Hashable, Any] = {}

    def give(self, key: Hashable, value: object, origin: Origin) -> None:
        self.values[key] = value
        counts = self.source.counts
        if origin == "redis":
            counts.redis_hits += 1
            counts.null_hits += is_absent(value)
        elif origin == "shared":
            counts.shared_hits += 1
            counts.null_hits += is_absent(value)
        elif origin == "bloom":
            counts.bloom_refusals += 1
        if self.scope.answers is not None:
            self.scope.answers.append(Answer(counts.family, key, origin))

    def give_local(self, found: dict[Hashable, Any]) -> None:
        self.values = found
        if self.scope.answers is not None:
            family = self.source.counts.family
            self.scope.answers.extend(Answer(family, key, "local") for key in found)

    def pass_outward(self, versions: dict[str, bytes], expires_at: float = inf) -> None:
        """With no versions, nothing can vouch for the enclosing loader's result either."""
        if self.scope.load:
            self.scope.load.absorb(versions, expires_at)

    def load_directly(self, keys: Sequence[Hashable]) -> Op[None]:
        self.pass_outward({})
        try:
            values, _ = yield from Load(self.source, self.scope).run(keys)
        except Exception as error:
            self.source.counts.errors += is_failure(error)
            yield from self.fall_back(keys, error)
        else:
            for key in keys:
                self.give(key, self.source.thaw(values.get(key)), "loader")

    def fall_back(self, keys: Sequence[Hashable], error: Exception) -> Op[None]:
        fallback = self.source.fall_back(keys) if is_failure(error) else None
        if fallback is None:
            raise error
        self.report_stand_in(error)
        self.pass_outward({})
        values = yield from fallback
        for key in keys:
            self.give(key, values.get(key), "fallback")

    def report_stand_in(self, error: Exception) -> None:
        counts = self.source.counts
        counts.fallbacks += 1
        warn_sparingly(
            "A loader of %s failed, so another value stands in.", counts.family, error=error
        )
        signals.fallback_used.send_robust(Answers, family=counts.family, error=error)
