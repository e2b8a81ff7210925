"""State that belongs to one process and one set of settings."""

import os
import threading
from collections.abc import Callable
from typing import Any, Generic, TypeVar

from django.core.signals import setting_changed

T = TypeVar("T")

_SETTINGS = {"VISTACK_CACHE", "CACHES", "DATABASE_ROUTERS", "INSTALLED_APPS"}
_everything: list["PerProcess[Any]"] = []
# A child must not even collect what it inherited: closing an asyncio connection would take the
# socket out of the selector that it shares with its parent.
_inherited: list[object] = []


class PerProcess(Generic[T]):
    """A value made on first use, closed when the settings change, and made anew after a fork."""

    def __init__(self, make: Callable[[], T], close: Callable[[T], object] | None = None) -> None:
        self._make = make
        self._close = close
        self._made: tuple[T] | None = None
        self._lock = threading.RLock()
        _everything.append(self)

    def __call__(self) -> T:
        made = self._made
        if made is None:
            with self._lock:
                made = self._made = self._made or (self._make(),)
        return made[0]

    def reset(self) -> None:
        with self._lock:
            made, self._made = self._made, None
        if made and self._close:
            self._close(made[0])

    def _abandon(self) -> None:
        _inherited.append(self._made)
        self._made = None
        self._lock = threading.RLock()


def reset() -> None:
    """Close every value, those that stand on others first."""
    for value in reversed(_everything):
        value.reset()


def before_fork(callback: Callable[[], object]) -> None:
    if hasattr(os, "register_at_fork"):
        os.register_at_fork(before=callback)


def after_fork(callback: Callable[[], object]) -> None:
    if hasattr(os, "register_at_fork"):
        os.register_at_fork(after_in_child=callback)


def _abandon_everything() -> None:
    for value in _everything:
        value._abandon()


def _on_setting_changed(setting: str, **kwargs: object) -> None:
    if setting in _SETTINGS:
        reset()


after_fork(_abandon_everything)
setting_changed.connect(_on_setting_changed)
