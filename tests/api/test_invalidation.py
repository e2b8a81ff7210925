import pytest
from asgiref.sync import async_to_sync
from django.db import connection, transaction

import vistack_cache
from tests.support.loaders import Loader, origins
from tests.support.waiting import in_thread
from tests.testapp.models import Channel, Tag, Video
from vistack_cache import ainvalidate, cached_get_or_load, invalidate
from vistack_cache.exceptions import NotWatched

pytestmark = pytest.mark.usefixtures("roomy_lease")
database = pytest.mark.django_db(transaction=True)


def behind_djangos_back(sql):
    cursor = connection.connection.cursor()
    cursor.execute(sql)
    cursor.close()


def test_keys_and_tags_are_one_namespace(either):
    def read():
        return [
            *origins(cached_get_or_load, "x", Loader(1)),
            *origins(cached_get_or_load, "on x", Loader(1), depends_on="x"),
            *origins(cached_get_or_load, "y", Loader(1)),
        ]

    read()
    either(vistack_cache, "invalidate")("x")
    assert read() == ["loader", "loader", "local"]


@database
@pytest.mark.parametrize(
    "spell", [lambda row: row, lambda row: (Video, row.pk), lambda row: [Video, str(row.pk)], type]
)
def test_a_write_by_another_program_shows_after_invalidate(spell):
    channel = Channel.objects.create()
    video = Video.objects.create(title="old")
    assert (Video.cached.get(pk=video.pk).title, Video.cached.list_by(channel=channel)) == (
        "old",
        [],
    )
    behind_djangos_back(f"UPDATE testapp_video SET title = 'new', channel_id = {channel.pk}")
    assert Video.cached.get(pk=video.pk).title == "old"
    invalidate(spell(video))
    assert (Video.cached.get(pk=video.pk).title, Video.cached.list_by(channel=channel)) == (
        "new",
        [video],
    )


@database
@pytest.mark.parametrize("drop", [invalidate, async_to_sync(ainvalidate)])
def test_in_a_transaction_it_waits_for_the_commit(drop):
    def elsewhere(value):
        return in_thread(cached_get_or_load, "k", Loader(value)).result(30)

    elsewhere("old")
    with transaction.atomic():
        drop("k")
        assert elsewhere("too early") == "old"
        assert cached_get_or_load("k", Loader("mine")) == "mine"
    assert elsewhere("new") == "new"


@pytest.mark.parametrize(
    ("target", "error", "message"),
    [
        (7, TypeError, "takes strings, models"),
        (["a", "b"], TypeError, "takes strings, models"),
        (Tag, NotWatched, "not watched"),
        (Video(), ValueError, "no pk"),
        ("", ValueError, "key must have"),
    ],
)
def test_a_bad_target_is_refused(target, error, message):
    with pytest.raises(error, match=message):
        invalidate(target)
