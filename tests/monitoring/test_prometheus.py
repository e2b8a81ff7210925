from django.core.management import call_command
from django.test import Client
from prometheus_client import CollectorRegistry
from prometheus_client.parser import text_string_to_metric_families

from vistack_cache import cached_get_or_load, invalidate
from vistack_cache.cache import stats
from vistack_cache.monitoring.prometheus import Collector
from vistack_cache.monitoring.reporter import reporter


def scrape():
    response = Client().get("/metrics")
    assert response.status_code == 200
    return {
        (sample.name.removeprefix("vistack_cache_"), *sample.labels.values()): sample.value
        for metric in text_string_to_metric_families(response.content.decode())
        for sample in metric.samples
    }


def read(times):
    for _ in range(times):
        cached_get_or_load("video:1", int)
    reporter().report()


def collect():
    return {
        (sample.name, *sample.labels.values()): sample.value
        for metric in Collector().collect()
        if metric.type == "counter"
        for sample in metric.samples
    }


def test_every_worker_gives_the_counts_of_all(configure, spawn):
    configure(LOCAL_MAX_BYTES=0)
    worker = spawn()
    worker.call(read, 3)
    read(2)
    invalidate("video:1")
    samples = scrape()
    assert samples["hits_total", "video", "redis"] == 4
    assert samples["misses_total", "video"] == 1
    assert samples["invalidations_total", "video", "exact"] == 1
    assert (samples["processes",], samples["healthy",]) == (2, 1)
    assert worker.call(collect) == collect()


def test_filters_and_odd_names(transactional_db):
    stats.counts_for('a "b"\n\\ é').misses += 1
    call_command("rebuild_bloom", "testapp.Video", verbosity=0)
    samples = scrape()
    assert samples["misses_total", 'a "b"\n\\ é'] == 1
    assert samples["bloom_fill_ratio", "testapp.Video"] == 0
    assert ("bloom_fill_ratio", "testapp.Token") not in samples


def test_with_redis_down_there_are_no_counters(dead):
    read(1)
    name = f"127.0.0.1:{dead.port}"
    assert scrape() == {
        ("healthy",): 0,
        ("redis_up", "default", name): 0,
        ("redis_up", "state", name): 0,
    }


def test_registering_does_not_connect(proxy):
    registry = CollectorRegistry(auto_describe=True)
    registry.register(Collector())
    assert proxy.requests == []
    read(1)
    only = registry.restricted_registry(["vistack_cache_loads_total"])
    assert [sample.value for metric in only.collect() for sample in metric.samples] == [1]
