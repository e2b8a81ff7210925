"""Everything that the video pages read. No code anywhere invalidates it: writes do that."""

from django.shortcuts import get_object_or_404

from vistack_cache import cached, cached_get_or_load
from vistack_cache.atomics import BufferedCounter

from .models import Video

# Added up in Redis, and moved into the columns by flush_counters.
plays = BufferedCounter(Video, "plays")
likes = BufferedCounter(Video, "likes")


def video_or_404(pk: int) -> Video:
    """A video and its channel, each a cached row of its own."""
    return get_object_or_404(Video.cached.select_related("channel"), pk=pk)


def counts_of(pk: int) -> dict[str, int]:
    """Each column plus what has not been flushed into it yet."""
    return {"plays": plays.get(pk), "likes": likes.get(pk)}


def videos_in_order(pks: list[int]) -> list[Video]:
    """Cache lists as ids and fetch the rows like this, and an edit reloads one row, not a list."""
    return list(Video.cached.select_related("channel").in_bulk(pks).values())


def newest_ids() -> list[int]:
    """The cache sees that the loader queries ``Video``, and drops the list when a video changes."""
    return cached_get_or_load(
        "videos:newest",
        lambda: list(Video.objects.order_by("-published", "-pk").values_list("pk", flat=True)[:12]),
    )


# A ranking may be a few minutes old, so depends_on=[] leaves it to the TTL. The titles are always
# fresh, because they come from the rows. If the ranking fails, the page does without it.
@cached(ttl="recommend", depends_on=[], fallback=list)
def recommended_ids(video_id: int, channel_id: int) -> list[int]:
    """The most played videos of this channel, then of the others."""
    pks = Video.objects.exclude(pk=video_id).order_by("-plays", "-pk").values_list("pk", flat=True)
    return [*pks.filter(channel=channel_id)[:3], *pks.exclude(channel=channel_id)[:3]]
