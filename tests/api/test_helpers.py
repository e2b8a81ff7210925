import asyncio
import threading
from datetime import timedelta

import pytest
from asgiref.sync import async_to_sync
from django.core.exceptions import PermissionDenied
from django.http import Http404

import vistack_cache
from tests.support.loaders import Loader, advance, forget_locally, origins
from tests.testapp.models import Channel, Tag, Video
from vistack_cache import acached_get_or_load, bypass, cached_get_or_load, invalidate, signals
from vistack_cache.exceptions import NotWatched

pytestmark = pytest.mark.usefixtures("roomy_lease")


@pytest.fixture
def get(either):
    return either(vistack_cache, "cached_get_or_load")


def lives(server):
    with server.client() as client:
        return [client.pttl(key) / 1000 for key in client.keys("*:keys:*")]


def test_a_value_comes_from_the_loader_then_memory_then_redis(get):
    loader = Loader({"a": [1]})
    seen = [origins(get, "k", loader), origins(get, "k", loader)]
    forget_locally()
    seen += [origins(get, "k", loader), origins(get, "k", loader)]
    assert seen == [["loader"], ["local"], ["redis"], ["local"]]
    assert (get("k", loader), loader.calls) == ({"a": [1]}, 1)


@pytest.mark.parametrize("value", [0, "", [], False, b""])
def test_falsy_values_are_values(server, value):
    loader = Loader(value)
    assert [cached_get_or_load("k", loader) for _ in range(2)] == [value, value]
    assert loader.calls == 1
    assert lives(server)[0] > 250


@pytest.mark.parametrize("absence", [None, Video.DoesNotExist()])
def test_absence_is_remembered_for_null_ttl(server, get, absence):
    loader = Loader(absence, "late")
    assert [get("k", loader), get("k", loader)] == [None, None]
    assert 45 < lives(server)[0] <= 60


def test_absence_is_not_remembered_longer_than_a_value_would_be(server):
    cached_get_or_load("k", Loader(None), ttl=20)
    assert lives(server)[0] <= 20


def test_an_exception_passes_through_and_is_not_stored(get):
    loader = Loader(KeyError("boom"), 2)
    with pytest.raises(KeyError, match="boom"):
        get("k", loader)
    assert origins(get, "k", loader) == ["loader"]


@pytest.mark.parametrize(
    ("ttl", "shortest", "longest"),
    [
        (None, 300, 600),
        (1000, 900, 1000),
        (timedelta(hours=1), 3240, 3600),
        ((100, 200), 100, 200),
        ([100, timedelta(seconds=200)], 100, 200),
        ("recommend", 270, 300),
    ],
)
def test_each_way_to_write_a_ttl(server, ttl, shortest, longest):
    cached_get_or_load("k", Loader(1), ttl=ttl)
    assert shortest - 10 < lives(server)[0] <= longest + 0.01


def test_the_ttls_of_many_fills_spread_and_every_key_has_one(server):
    for number in range(1000):
        cached_get_or_load(f"k:{number}", Loader(number), ttl=(3000, 6000), depends_on=["tag"])
    tenths = [int((life - 3000) // 300) for life in lives(server)]
    assert len(tenths) == 1000
    assert all(tenths.count(tenth) > 40 for tenth in range(10))
    with server.client() as client:
        assert min(client.pttl(key) for key in client.keys("*")) > 0


def test_ttl_zero_neither_stores_nor_reads(get):
    get("k", lambda: "stored")
    assert [get("k", lambda: "fresh", ttl=0) for _ in range(2)] == ["fresh", "fresh"]
    assert get("k", lambda: "other") == "stored"


def test_an_expired_entry_is_loaded_again(monkeypatch):
    loader = Loader(1, 2)
    cached_get_or_load("k", loader, ttl=100)
    advance(monkeypatch, 101)
    assert cached_get_or_load("k", loader, ttl=100) == 2


def test_each_caller_gets_its_own_copy(get):
    for _ in range(3):
        value = get("k", lambda: {"list": [{"n": 1}]})
        assert value == {"list": [{"n": 1}]}
        value["list"][0]["n"] += 1


@pytest.mark.parametrize("key", ["a b\n{c}", "ключ", "\udc80", "*", "x" * 1000, "}{"])
def test_any_text_is_a_key(key):
    assert cached_get_or_load(key, Loader(1)) == 1
    forget_locally()
    assert origins(cached_get_or_load, key, Loader(2)) == ["redis"]
    invalidate(key)
    assert cached_get_or_load(key, Loader(3)) == 3


@pytest.mark.parametrize("value", [threading.Lock(), "x" * 2000], ids=["unpicklable", "too large"])
def test_a_value_that_cannot_be_stored_is_returned_and_logged_once(configure, caplog, get, value):
    configure(MAX_VALUE_BYTES=1000)
    loader = Loader(value)
    assert [get("k", loader), get("k", loader)] == [value, value]
    assert loader.calls == 2
    assert ["not cached" in message for message in caplog.messages] == [True]


class TestFailures:
    @pytest.mark.parametrize("fallback", ["spare", lambda: "spare"])
    def test_the_fallback_is_returned_logged_and_not_stored(self, get, caplog, fallback):
        heard = []

        def receiver(family, error, **kwargs):
            heard.append((family, type(error)))

        signals.fallback_used.connect(receiver)
        loader = Loader(OSError(), "real")
        assert [get("video:1", loader, fallback=fallback) for _ in range(2)] == ["spare", "real"]
        assert heard == [("video", OSError)]
        assert caplog.records[0].exc_info[0] is OSError

    def test_none_can_be_the_fallback(self):
        assert cached_get_or_load("k", Loader(OSError()), fallback=None) is None

    @pytest.mark.parametrize("answer", [Http404, PermissionDenied])
    def test_a_refusal_is_not_a_failure(self, get, answer):
        with pytest.raises(answer):
            get("k", Loader(answer()), fallback="spare")

    def test_an_expired_entry_stands_in_before_the_fallback(self, get, monkeypatch):
        loader = Loader("old", OSError())
        options = {"ttl": 100, "stale_if_error": 500, "fallback": "spare"}
        get("k", loader, **options)
        advance(monkeypatch, 200)
        assert (get("k", loader, **options), loader.calls) == ("old", 2)
        advance(monkeypatch, 500)
        assert get("k", loader, **options) == "spare"

    def test_an_invalidated_entry_never_stands_in(self, get):
        loader = Loader("old", OSError())
        get("k", loader, stale_if_error=500)
        invalidate("k")
        with pytest.raises(OSError):  # noqa: PT011
            get("k", loader, stale_if_error=500)

    def test_redis_keeps_an_entry_for_as_long_as_it_may_stand_in(self, server):
        cached_get_or_load("k", Loader(1), ttl=100, stale_if_error=500)
        assert 580 < lives(server)[0] <= 600.01


class TestSwitchedOff:
    def test_bypass_reads_the_source_and_still_invalidates(self, get):
        get("a", Loader("old"))
        get("b", Loader("old"))
        with bypass():
            assert get("a", Loader("source")) == "source"
            invalidate("b")
        assert [get("a", Loader("new")), get("b", Loader("new"))] == ["old", "new"]

    def test_enabled_false_does_the_same(self, configure, get):
        get("a", Loader("old"))
        get("b", Loader("old"))
        configure(ENABLED=False)
        assert get("a", Loader("source")) == "source"
        invalidate("b")
        configure(ENABLED=True)
        assert [get("a", Loader("new")), get("b", Loader("new"))] == ["old", "new"]

    def test_another_backend_passes_everything_through(self, settings, get):
        settings.CACHES = {"default": {"BACKEND": "django.core.cache.backends.locmem.LocMemCache"}}
        loader = Loader(1, 2, OSError())
        invalidate("k")
        assert [get("k", loader, fallback=3) for _ in range(3)] == [1, 2, 3]


@pytest.mark.django_db(transaction=True)
class TestDependencies:
    def test_an_entry_depends_on_the_watched_models_that_it_queried(self, get):
        assert get("k", Video.objects.count) == 0
        Channel.objects.create()
        assert origins(get, "k", Video.objects.count) == ["local"]
        Video.objects.create()
        assert get("k", Video.objects.count) == 1

    def test_a_lazy_queryset_runs_inside_the_load(self, get, django_assert_num_queries):
        get("k", lambda: {"videos": Video.objects.all()})
        video = Video.objects.create()
        get("k", lambda: {"videos": Video.objects.all()})
        with django_assert_num_queries(0):
            assert list(get("k", Loader(None))["videos"]) == [video]

    def test_an_entry_depends_on_just_the_cached_rows_that_it_read(self, get):
        video, other = Video.objects.create(title="old"), Video.objects.create()

        def title():
            return Video.cached.get(pk=video.pk).title

        get("k", title, depends_on=[])
        other.save()
        assert origins(get, "k", title) == ["local"]
        Video.objects.filter(pk=video.pk).update(title="new")
        assert get("k", title) == "new"

    @pytest.mark.parametrize(
        "spell",
        [
            lambda video: [video],
            lambda video: video,
            lambda video: [(Video, video.pk)],
            lambda video: [[Video, str(video.pk)]],
            lambda video: (Video, video.pk),
            lambda video: lambda key: {video},
        ],
    )
    def test_depends_on_a_row_replaces_the_models_queried(self, spell):
        video, other = Video.objects.create(), Video.objects.create()

        def read():
            return origins(cached_get_or_load, "k", Video.objects.count, depends_on=spell(video))

        read()
        other.save()
        assert read() == ["local"]
        video.save()
        assert read() == ["loader"]

    def test_a_row_includes_its_many_to_many_links(self):
        video, other, tag = Video.objects.create(), Video.objects.create(), Tag.objects.create()

        def read():
            return cached_get_or_load("k", video.tags.count, depends_on=[video])

        assert read() == 0
        other.tags.add(tag)
        assert origins(read) == ["local"]
        video.tags.add(tag)
        assert read() == 1
        tag.video_set.clear()
        assert read() == 0

    def test_depends_on_a_model(self):
        loader = Loader(1, 2)
        cached_get_or_load("k", loader, depends_on=[Channel, "tag"])
        Channel.objects.create()
        assert cached_get_or_load("k", loader) == 2

    def test_a_models_label_stands_for_the_model(self):
        def read():
            return origins(cached_get_or_load, "k", Loader(1), depends_on=["testapp.channel"])

        read()
        Channel.objects.create()
        assert read() == ["loader"]

    def test_an_entry_stored_with_fewer_dependencies_is_not_used(self):
        cached_get_or_load("k", Loader("older code"), depends_on=[])
        forget_locally()
        assert cached_get_or_load("k", Loader("newer"), depends_on=[Channel]) == "newer"

    def test_an_async_loader_is_watched_too(self):
        async def count():
            return await Video.objects.acount()

        for expected, loader in enumerate([count, lambda: Video.objects.acount(), count]):
            assert async_to_sync(acached_get_or_load)("k", loader) == expected
            Video.objects.create()


async def coroutine_function():
    return 1


@pytest.mark.parametrize("warm", [False, True])
@pytest.mark.parametrize(
    ("arguments", "error", "message"),
    [
        ({"key": 7}, TypeError, "key must be a string"),
        ({"key": ["k"]}, TypeError, "key must be a string"),
        ({"key": ""}, ValueError, "key must have 1 to"),
        ({"key": "k" * 1001}, ValueError, "key must have 1 to 1,000"),
        ({"loader": "value"}, TypeError, "loader must be callable"),
        ({"loader": coroutine_function}, TypeError, "loader is a coroutine function"),
        ({"ttl": -1}, ValueError, "ttl must be between"),
        ({"ttl": float("nan")}, ValueError, "ttl must be between"),
        ({"ttl": float("inf")}, ValueError, "ttl must be between"),
        ({"ttl": (9, 1)}, ValueError, "ttl is reversed"),
        ({"ttl": (1, 2, 3)}, ValueError, "ttl must be one time or"),
        ({"ttl": True}, TypeError, "ttl must be a number"),
        ({"ttl": "often"}, ValueError, "ttl='often' is not in TTL_PROFILES"),
        ({"stale_if_error": -1}, ValueError, "stale_if_error must be between"),
        ({"bloom": ("nobody", 1)}, ValueError, "bloom filter 'nobody' is not in BLOOM_FILTERS"),
        ({"bloom": (Channel, 1)}, ValueError, "no model with cache_bloom"),
        ({"bloom": Video}, TypeError, "bloom must be"),
    ],
)
def test_bad_input_names_the_argument(arguments, error, message, warm):
    good = {"key": "k", "loader": Loader(1)}
    if warm:
        cached_get_or_load(**good)
    with pytest.raises(error, match=message):
        cached_get_or_load(**good | arguments)


@pytest.mark.parametrize(
    ("depends_on", "error", "message"),
    [
        ([Tag], NotWatched, "testapp.Tag is not watched"),
        ([7], TypeError, "depends_on takes"),
        ([Video()], ValueError, "depends_on got a testapp.Video with no pk"),
        ([(Video, "seven")], ValueError, "expected a number"),
        ((Video, "charts"), TypeError, "could be a row or a model and a tag"),
        (Video.objects.all(), TypeError, "cannot be a QuerySet"),
    ],
    ids=range(6),
)
def test_a_bad_dependency_is_refused_before_the_loader_runs(depends_on, error, message):
    loader = Loader(1)
    with pytest.raises(error, match=message):
        cached_get_or_load("k", loader, depends_on=depends_on, fallback=0)
    assert loader.calls == 0


def test_a_sync_call_refuses_an_awaitable_result():
    with pytest.raises(TypeError, match="returned an awaitable"):
        cached_get_or_load("k", lambda: coroutine_function())


def test_an_async_hit_uses_no_thread(monkeypatch):
    async def main():
        await acached_get_or_load("k", coroutine_function)
        monkeypatch.setattr(asyncio.get_running_loop(), "run_in_executor", None)
        from_memory = await acached_get_or_load("k", Loader(2))
        forget_locally()
        from_redis = await acached_get_or_load("k", Loader(2))
        monkeypatch.delattr(asyncio.get_running_loop(), "run_in_executor")
        return from_memory, from_redis

    assert asyncio.run(main()) == (1, 1)
