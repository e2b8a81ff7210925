"""``@cached``."""

import inspect
from collections.abc import Callable, Mapping, Sequence
from contextlib import suppress
from functools import partial, update_wrapper, wraps
from typing import Any, Concatenate, ParamSpec, Protocol, Self, TypeVar, cast, overload

from asgiref.sync import iscoroutinefunction
from django.core.exceptions import ObjectDoesNotExist
from django.db.models import Model

from ..cache import names, stats
from ..cache.entries import Missing
from ..cache.local import MISS, tier
from ..cache.read import read
from ..cache.spelling import Unspellable, spell
from ..cache.ttl import Ttl
from ..durations import Seconds, seconds, span
from ..orm.dependencies import versions_of
from ..orm.tables import tables
from ..store import Op, arun, run
from .call_keys import CallKeys
from .options import NO_FALLBACK, Bloom, DependsOn, Options, call

P = ParamSpec("P")
Q = ParamSpec("Q")
R = TypeVar("R")
R_co = TypeVar("R_co", covariant=True)

_SPACE = "calls"


class Cached(Protocol[P, R_co]):
    def __call__(self, *args: P.args, **kwargs: P.kwargs) -> R_co: ...

    def key(self, *args: P.args, **kwargs: P.kwargs) -> str:
        """The key of this call, for ``invalidate`` and ``depends_on``."""

    @overload
    def __get__(self, instance: None, owner: type, /) -> Self: ...
    @overload
    def __get__(
        self: "Cached[Concatenate[Any, Q], R]", instance: object, owner: type, /
    ) -> "Cached[Q, R]": ...


@overload
def cached(function: Callable[P, R], /) -> Cached[P, R]: ...
@overload
def cached(
    *,
    ttl: Ttl = None,
    key: Callable[..., object] | None = None,
    depends_on: DependsOn = None,
    bloom: Bloom = None,
    fallback: Any = NO_FALLBACK,
    stale_if_error: Seconds = 0,
) -> Callable[[Callable[P, R]], Cached[P, R]]: ...
def cached(
    function: Any = None,
    /,
    *,
    ttl: Ttl = None,
    key: Callable[..., object] | None = None,
    depends_on: DependsOn = None,
    bloom: Bloom = None,
    fallback: Any = NO_FALLBACK,
    stale_if_error: Seconds = 0,
) -> Any:
    """Cache a function or method, sync or async, by its arguments."""
    # Profiles and models cannot be checked yet: this runs while the apps are being imported.
    if ttl is not None and not isinstance(ttl, str):
        span(ttl, "ttl")
    seconds(stale_if_error, "stale_if_error")
    decorate = partial(_decorate, key, (ttl, depends_on, bloom, fallback, stale_if_error))
    return decorate if function is None else decorate(function)


def _decorate(choose: Callable[..., object] | None, options: tuple[Any, ...], function: Any) -> Any:
    if isinstance(function, classmethod | staticmethod):
        return type(function)(_decorate(choose, options, function.__func__))
    if inspect.isgeneratorfunction(function) or inspect.isasyncgenfunction(function):
        raise TypeError(f"@cached cannot store what {function.__qualname__} yields. Return a list.")
    keys = CallKeys(function, choose)

    def load(key: str, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Op[Any]:
        return (yield from read(_Call(function, keys, args, kwargs, options), [key]))[key]

    def get(*args: Any, **kwargs: Any) -> Any:
        key = keys.of(args, kwargs)
        value = tier.get(_SPACE, key)
        return _answer(run(load(key, args, kwargs)) if value is MISS else value)

    async def aget(*args: Any, **kwargs: Any) -> Any:
        key = keys.of(args, kwargs)
        value = tier.get(_SPACE, key)
        return _answer(await arun(load(key, args, kwargs)) if value is MISS else value)

    wrapper = cast(Any, wraps(function)(aget if iscoroutinefunction(function) else get))
    wrapper.key = lambda *args, **kwargs: keys.of(args, kwargs)
    return _Method(wrapper) if keys.names[:1] == ["self"] else wrapper


def _answer(value: Any) -> Any:
    if type(value) is Missing:
        raise value.error(*value.args)
    return value


class _Call(Options):
    space = _SPACE

    def __init__(
        self,
        function: Callable[..., Any],
        keys: CallKeys,
        args: tuple[Any, ...],
        kwargs: dict[str, Any],
        options: tuple[Any, ...],
    ) -> None:
        super().__init__(stats.counts_for(keys.label), *options)
        self.function = partial(function, *args, **kwargs)
        self.choose = keys.choose

    def apply(self, function: Callable[..., Any], key: str) -> Any:
        return function(*self.function.args, **self.function.keywords)

    def dependencies(self, key: str) -> list[str]:
        instances: list[Model] = []
        for argument in (*self.function.args, *self.function.keywords.values()):
            with suppress(Unspellable):
                spell(argument, instances.append)
        watched = [each for each in instances if each._meta.concrete_model in tables().by_model]
        versions = super().dependencies(key) + versions_of(watched)
        if self.choose and isinstance(chosen := self.apply(self.choose, key), str):
            versions.append(names.tag(chosen))  # So that invalidate() takes it as it was written.
        return versions

    def load(self, keys: Sequence[str]) -> Op[Mapping[str, Any]]:
        try:
            return {keys[0]: (yield from call(self.function))}
        except ObjectDoesNotExist as error:
            return {keys[0]: Missing(type(error), error.args)}


class _Method:
    """Binds ``.key`` along with the method, which a plain function would not."""

    def __init__(self, function: Any) -> None:
        update_wrapper(self, function)
        self.function = function

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        return self.function(*args, **kwargs)

    def __get__(self, instance: object, owner: type | None = None) -> Any:
        if instance is None:
            return self.function
        bound: Any = partial(self.function, instance)
        bound.__dict__.update(vars(self), key=partial(self.function.key, instance))
        del bound.__wrapped__
        return bound
