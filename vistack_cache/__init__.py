"""A Redis cache for Django that is fast and never stale."""

from .api.decorator import cached
from .api.helpers import (
    acached_get_many_or_load,
    acached_get_or_load,
    cached_get_many_or_load,
    cached_get_or_load,
)
from .api.invalidation import abloom_add, ainvalidate, bloom_add, invalidate
from .cache.context import Answer, bypass, trace

__all__ = [
    "Answer",
    "abloom_add",
    "acached_get_many_or_load",
    "acached_get_or_load",
    "ainvalidate",
    "bloom_add",
    "bypass",
    "cached",
    "cached_get_many_or_load",
    "cached_get_or_load",
    "invalidate",
    "trace",
]
