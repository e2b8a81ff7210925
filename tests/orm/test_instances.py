import pytest
from django.db.models.signals import post_init

from tests.testapp.models import Channel, Video


@pytest.mark.django_db(transaction=True)
def test_a_receiver_of_post_init_may_query(either):
    channel = Channel.objects.create(name="old")
    video = Video.objects.create(channel=channel)

    def remember(instance, **kwargs):
        instance.was_on = instance.channel.name

    post_init.connect(remember, sender=Video)
    try:
        for _ in range(2):
            rows = [
                either(Video.cached, "get")(pk=video.pk),
                *either(Video.cached, "in_bulk")(iter([video.pk])).values(),
                *either(Video.cached, "list_by")(channel=channel),
            ]
            assert [row.was_on for row in rows] == ["old"] * 3
    finally:
        post_init.disconnect(remember, sender=Video)
