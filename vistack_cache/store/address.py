"""Where a ``CACHES`` alias points, read from its settings without connecting."""

import re
from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Any, TypeAlias

import redis
import redis.asyncio
from django.conf import settings
from django.core.cache.backends.redis import RedisCache as DjangoRedisCache
from django.core.exceptions import ImproperlyConfigured
from django.utils.module_loading import import_string
from django_redis.cache import RedisCache
from redis.connection import parse_url

#: A host and port, or a Unix socket's path and 0.
Endpoint: TypeAlias = tuple[str, int]

# Timeouts, retries, the protocol and decoding are ours to choose, whatever the alias says.
_KEPT_OPTIONS = re.compile(
    r"db|username|password|credential_provider|client_name|socket_keepalive\w*|ssl_\w+"
)


@dataclass(frozen=True, kw_only=True)
class Address:
    alias: str
    #: With Sentinel, the host is the name of the service.
    endpoint: Endpoint
    tls: bool
    db: int
    options: Mapping[str, Any] = field(repr=False)
    sentinels: tuple[Endpoint, ...]
    sentinel_options: Mapping[str, Any] = field(repr=False)
    key_prefix: str

    def connection(self, endpoint: Endpoint, timeout: float | None, library: Any = redis) -> Any:
        """An unconnected connection of ``library``, which is ``redis`` or ``redis.asyncio``."""
        host, port = endpoint
        options = {
            **self.options,
            "socket_timeout": timeout,
            "socket_connect_timeout": timeout,
            "protocol": 2,
            "driver_info": None,
        }
        if not port:
            return library.UnixDomainSocketConnection(path=host, **options)
        kind = library.SSLConnection if self.tls else library.Connection
        return kind(host=host, port=port, **options)


def address_of(alias: str) -> Address | None:
    """The Redis behind a ``CACHES`` alias, or ``None`` if its backend is something else."""
    if alias not in settings.CACHES:
        raise ImproperlyConfigured(f"CACHES has no alias {alias!r}.")
    try:
        return _read(alias, settings.CACHES[alias])
    except (ImportError, KeyError, IndexError, TypeError, ValueError) as error:
        raise ImproperlyConfigured(f"CACHES[{alias!r}] is unusable: {error}") from error


def _read(alias: str, cache: Mapping[str, Any]) -> Address | None:
    backend = import_string(cache["BACKEND"])
    options = cache.get("OPTIONS", {})
    if issubclass(backend, RedisCache):
        if str(options.get("CLIENT_CLASS")).endswith("ShardClient"):
            raise ValueError("ShardClient has no single server. Use Redis Cluster instead.")
        given = {
            "username": options.get("USERNAME"),
            "password": options.get("PASSWORD"),
            **options.get("CONNECTION_POOL_KWARGS", {}),
        }
    elif issubclass(backend, DjangoRedisCache):
        given = dict(options)
    else:
        return None

    location = cache.get("LOCATION", "")
    primary = (re.split("[;,]", location) if isinstance(location, str) else location)[0]
    given |= parse_url(primary.strip())  # type: ignore[no-untyped-call]
    tls = issubclass(given.get("connection_class", object), redis.SSLConnection)
    tcp = (given.get("host", "localhost"), given.get("port", 6379))
    return Address(
        alias=alias,
        endpoint=(given["path"], 0) if "path" in given else tcp,
        tls=tls,
        db=int(given.get("db", 0)),
        options={
            name: value
            for name, value in given.items()
            if _KEPT_OPTIONS.fullmatch(name) and (tls or not name.startswith("ssl_"))
        },
        sentinels=tuple((host, int(port)) for host, port in options.get("SENTINELS", ())),
        sentinel_options=options.get("SENTINEL_KWARGS") or {},
        key_prefix=str(cache.get("KEY_PREFIX", "")),
    )
