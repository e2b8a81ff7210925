"""One key for equal calls of a function, and different keys for all others, in every process."""

import inspect
from collections.abc import Callable
from contextlib import suppress
from secrets import token_hex
from typing import Any

from django.db.models import Model

from ..cache.names import digest
from ..cache.spelling import PLAIN, Unspellable, qualified, spell

_LONGEST = 300


class CallKeys:
    def __init__(self, function: Callable[..., Any], choose: Callable[..., object] | None) -> None:
        if not hasattr(function, "__qualname__"):
            raise TypeError(f"@cached needs a function or a method, not {function!r}.")
        if choose is not None and not callable(choose):
            raise TypeError(f"key must be a function of the call's arguments, not {choose!r}.")
        self.label = qualified(function)
        self.name = self.label + _what_sets_apart(function, chosen=choose is not None)
        self.choose = choose
        self.signature = inspect.signature(function)
        parameters = self.signature.parameters.values()
        self.names = [each.name for each in parameters]
        self.defaults = {
            each.name: each.default for each in parameters if each.default is not each.empty
        }
        self.is_simple = all(each.kind is each.POSITIONAL_OR_KEYWORD for each in parameters)

    def of(
        self,
        args: tuple[Any, ...],
        kwargs: dict[str, Any],
        on_instance: Callable[[Model], object] | None = None,
    ) -> str:
        if self.choose:
            values: Any = (self.choose(*args, **kwargs),)
        elif self.is_simple and not kwargs and len(args) == len(self.names):
            values = args
        else:
            values = self._in_order(args, kwargs)
        if PLAIN.issuperset(map(type, values)):
            spelled = ", ".join(map(repr, values))
        else:
            names = ["key"] if self.choose else self.names
            spelled = ", ".join(
                self._spell(*pair, on_instance) for pair in zip(names, values, strict=True)
            )
        return f"{self.name}({spelled if len(spelled) < _LONGEST else digest(spelled)})"

    def _in_order(self, args: tuple[Any, ...], kwargs: dict[str, Any]) -> list[Any]:
        rest = self.names[len(args) :]
        # Signature.bind() takes several times as long as a whole hit.
        if self.is_simple and rest and kwargs.keys() <= set(rest):
            with suppress(KeyError):
                return [*args, *map((self.defaults | kwargs).__getitem__, rest)]
        bound = self.signature.bind(*args, **kwargs)
        bound.apply_defaults()
        return list(bound.arguments.values())

    def _spell(self, name: str, value: Any, on_instance: Callable[[Model], object] | None) -> str:
        try:
            return spell(value, on_instance)
        except Unspellable as error:
            if name in self.defaults and value is self.defaults[name]:
                return "<default>"
            raise TypeError(
                f"{self.label} cannot make a key from {name!r}, which holds {error}. "
                "Give @cached a key=callable that returns what identifies the call."
            ) from None


def _what_sets_apart(function: Any, chosen: bool) -> str:
    """Lambdas, closures and bound methods can share a name and still compute different things."""
    marks: list[Any] = [function.__self__] if inspect.ismethod(function) else []
    inner = inspect.unwrap(function)
    if "<" in function.__qualname__ and inspect.isfunction(inner):
        code = inner.__code__
        marks += [list(code.co_positions())[-1], inner.__defaults__, inner.__kwdefaults__]
        for cell in () if chosen else inner.__closure__ or ():
            with suppress(ValueError):  # Its own name, in a function that calls itself.
                marks.append(cell.cell_contents)
    try:
        return "#" + digest(spell(marks))[:16] if marks else ""
    except (Unspellable, RecursionError):
        return "#" + token_hex(8)  # Never wrong, but shared with no other process.
