import pytest
from django.core.exceptions import ImproperlyConfigured

from tests.support.topologies import alias
from vistack_cache.store import address_of


@pytest.fixture
def read(settings):
    def read(cache):
        settings.CACHES = {"default": cache}
        return address_of("default")

    return read


@pytest.mark.parametrize(
    "location",
    [
        "redis://one/2,redis://two:7000/2",
        "redis://one/2; redis://two:7000/2",
        ["redis://one:6379?db=2", "redis://two:7000"],
        ("redis://one/2?is_master=1", "redis://two:7000/2?is_master=0"),
    ],
)
def test_the_first_of_a_location_is_the_primary(read, location):
    address = read(alias(location))
    assert (address.endpoint, address.others, address.db) == (("one", 6379), (("two", 7000),), 2)


def test_the_url_overrides_the_options_and_no_password_is_shown(read):
    address = read(alias("redis://:p%40ss@one", USERNAME="site", PASSWORD="other"))
    assert address.options == {"username": "site", "password": "p@ss"}
    assert "p@ss" not in repr(address)


def test_the_aliases_timeouts_retries_and_decoding_are_not_taken_over(read):
    pool = {"retry_on_timeout": True, "decode_responses": True, "max_connections": 1}
    address = read(alias("redis://one?socket_timeout=60&protocol=3", CONNECTION_POOL_KWARGS=pool))
    assert not any(address.options.values())


@pytest.mark.parametrize(
    ("location", "pool", "tls"),
    [("rediss://one", {}, True), ("redis://one", {"ssl": True}, True), ("redis://one", {}, False)],
)
def test_ssl_options_are_kept_only_with_tls(read, location, pool, tls):
    address = read(alias(location, CONNECTION_POOL_KWARGS={**pool, "ssl_cert_reqs": None}))
    assert address.tls is tls
    assert ("ssl_cert_reqs" in address.options) is tls


def test_another_backend_has_no_address(read):
    assert read({"BACKEND": "django.core.cache.backends.locmem.LocMemCache"}) is None


@pytest.mark.parametrize(
    "cache",
    [
        alias(""),
        alias([]),
        alias(None),
        alias([6379]),
        alias("one:6379"),
        alias("redis://one:port"),
        alias("redis://one", CLIENT_CLASS="django_redis.client.ShardClient"),
        alias("redis://main", SENTINELS=["one:26379"]),
        {"BACKEND": "no.such.Backend"},
    ],
)
def test_an_unusable_alias_is_named(read, cache):
    with pytest.raises(ImproperlyConfigured, match=r"CACHES\['default'\] is unusable"):
        read(cache)
