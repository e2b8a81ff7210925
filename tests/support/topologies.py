"""The shapes of Redis that the suite runs on.

Each function is a context manager that yields a ``CACHES`` setting and the ports of the servers
that hold data.
"""

from contextlib import contextmanager

from demo_project.redis_server import RedisServer


def alias(location, **options):
    return {"BACKEND": "django_redis.cache.RedisCache", "LOCATION": location, "OPTIONS": options}


def caches_on(server):
    """``CACHES`` for anything with a ``url(db)``."""
    return {"default": alias(server.url(0)), "state": alias(server.url(1))}


@contextmanager
def single():
    with RedisServer() as server:
        yield caches_on(server), [server.port]
