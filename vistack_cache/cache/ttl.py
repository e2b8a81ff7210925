"""From what users pass as ``ttl`` to the range that an entry's life is drawn from."""

from typing import TypeAlias

from ..conf import config
from ..durations import Span, span

Ttl: TypeAlias = Span | str | None


def ttl_range(ttl: object, name: str = "ttl") -> tuple[float, float]:
    settings = config()
    if ttl is None:
        return settings.DEFAULT_TTL_MIN, settings.DEFAULT_TTL_MAX
    if not isinstance(ttl, str):
        return span(ttl, name)
    if ttl not in settings.TTL_PROFILES:
        known = ", ".join(map(repr, settings.TTL_PROFILES)) or "none"
        raise ValueError(f"{name}={ttl!r} is not in TTL_PROFILES, which has {known}.")
    return settings.TTL_PROFILES[ttl]
