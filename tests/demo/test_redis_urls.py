import pytest
from django.core.exceptions import ImproperlyConfigured
from redis.connection import parse_url

from demo_project.redis_server import RedisServer
from demo_project.redis_urls import next_database, private_socket, socket_url


@pytest.mark.parametrize(
    ("url", "number"),
    [
        ("redis://cache", 1),
        ("redis://cache:7000/", 1),
        ("redis://cache:7000/4", 5),
        ("rediss://:p%40ss@cache/0?ssl_cert_reqs=none", 1),
        ("redis://cache/1?db=6", 7),
        ("unix:///run/redis.sock", 1),
        ("unix:///run/redis.sock?db=2", 3),
    ],
)
def test_the_next_database_differs_in_nothing_else(url, number):
    assert parse_url(next_database(url)) == {**parse_url(url), "db": number}


@pytest.mark.parametrize("url", ["cache:7000", "http://cache/0", "redis://cache/first"])
def test_a_malformed_url_is_refused(url):
    with pytest.raises(ImproperlyConfigured, match="REDIS_URL"):
        next_database(url)


@pytest.mark.parametrize("name", ["a b#?%é", "deep" * 40])
def test_any_folder_has_a_socket_that_redis_can_use(tmp_path, name):
    (tmp_path / name).mkdir()
    path = private_socket(tmp_path / name)
    assert parse_url(socket_url(path))["path"] == str(path)
    assert path != private_socket(tmp_path / f"{name}2")
    with RedisServer("--port", "0", "--unixsocket", str(path)):
        assert path.is_socket()
    path.unlink()
