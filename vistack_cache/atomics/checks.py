"""The system check on ``STATE_ALIAS``."""

from typing import Any

from django.conf import settings
from django.core.checks import CheckMessage, Error, Tags, register
from django.core.exceptions import ImproperlyConfigured

from ..conf import parse
from ..store import address_of


@register(Tags.caches)
def check_state_alias(**kwargs: Any) -> list[CheckMessage]:
    config, _ = parse()
    own, cache = config.STATE_ALIAS, config.CACHE_ALIAS
    database = _database(own)
    if database is None or database != _database(cache):
        return []
    return [
        Error(
            f"STATE_ALIAS ({own!r}) is the same Redis database as CACHE_ALIAS ({cache!r}), so "
            "cache.clear() would erase stock, idempotency keys and unflushed counts.",
            hint=f"Give CACHES[{own!r}] another database number or another server.",
            id="vistack_cache.E008",
        )
    ]


def _database(alias: str) -> object:
    try:
        address = address_of(alias) if alias in settings.CACHES else None
    except ImproperlyConfigured:  # Its first use says what is wrong with it.
        return None
    if address is None:
        return None
    host, port = address.endpoint
    host = "localhost" if host in ("127.0.0.1", "::1") else host
    return host, port, address.db, frozenset(address.sentinels)
