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
_UNIX_OPTIONS = "db|username|password|credential_provider|client_name"
_TCP_OPTIONS = _UNIX_OPTIONS + r"|socket_keepalive\w*"
_TLS_OPTIONS = _TCP_OPTIONS + r"|ssl_\w+"


@dataclass(frozen=True, kw_only=True)
class Address:
    alias: str
    #: With Sentinel, the host is the name of the service.
    endpoint: Endpoint
    #: The rest of ``LOCATION``: replicas, which are left alone, or more ways into a cluster.
    others: tuple[Endpoint, ...]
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
    except (AttributeError, ImportError, LookupError, TypeError, ValueError) as error:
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
    urls = re.split("[;,]", location) if isinstance(location, str) else location
    primary, *others = [parse_url(url.strip()) for url in urls]  # type: ignore[no-untyped-call]
    given |= primary
    tls = given.get("ssl") or issubclass(given.get("connection_class", object), redis.SSLConnection)
    kept = _UNIX_OPTIONS if "path" in given else _TLS_OPTIONS if tls else _TCP_OPTIONS
    return Address(
        alias=alias,
        endpoint=_endpoint(given),
        others=tuple(map(_endpoint, others)),
        tls=bool(tls),
        db=int(given.get("db", 0)),
        options={name: value for name, value in given.items() if re.fullmatch(kept, name)},
        sentinels=tuple((host, int(port)) for host, port in options.get("SENTINELS", ())),
        sentinel_options=options.get("SENTINEL_KWARGS") or {},
        key_prefix=str(cache.get("KEY_PREFIX", "")),
    )


def _endpoint(url: Mapping[str, Any]) -> Endpoint:
    if "path" in url:
        return url["path"], 0
    return url.get("host", "localhost"), int(url.get("port", 6379))
