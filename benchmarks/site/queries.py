"""The three reads of ``demo_project.videos.queries``, as one would write them with each peer."""

from django.core.cache import cache
from django.http import Http404
from django.shortcuts import get_object_or_404

from demo_project.videos import queries
from demo_project.videos.models import Video

rank = queries.recommended_ids.__wrapped__


class NoCache:
    def video_or_404(self, pk: int) -> Video:
        return get_object_or_404(Video.objects.select_related("channel"), pk=pk)

    def recommended_ids(self, video_id: int, channel_id: int) -> list[int]:
        return rank(video_id, channel_id)

    def videos_in_order(self, pks: list[int]) -> list[Video]:
        found = Video.objects.select_related("channel").in_bulk(pks)
        return [found[pk] for pk in pks]

    def after_save(self, video: Video) -> None:
        pass


class DjangoRedis(NoCache):
    """Cache-aside, deleting a video's key when it is saved."""

    def video_or_404(self, pk: int) -> Video:
        [video] = self.videos_in_order([pk])
        if not video:
            raise Http404
        return video

    def recommended_ids(self, video_id: int, channel_id: int) -> list[int]:
        return cache.get_or_set(f"ranking:{video_id}", lambda: rank(video_id, channel_id), 300)

    def videos_in_order(self, pks: list[int]) -> list[Video]:
        found = cache.get_many([f"video:{pk}" for pk in pks])
        if missing := [pk for pk in pks if f"video:{pk}" not in found]:
            rows = Video.objects.select_related("channel").in_bulk(missing)
            loaded = {f"video:{pk}": rows.get(pk, False) for pk in missing}
            cache.set_many(loaded, 600)
            found |= loaded
        return [found[f"video:{pk}"] for pk in pks]

    def after_save(self, video: Video) -> None:
        cache.delete(f"video:{video.pk}")


class Cacheops(NoCache):
    """It caches the querysets by itself. The ranking is left to its TTL, as under the others."""

    def __init__(self) -> None:
        from cacheops import cached

        self.recommended_ids = cached(timeout=300)(rank)


class Ours(NoCache):
    video_or_404 = staticmethod(queries.video_or_404)
    recommended_ids = staticmethod(queries.recommended_ids)
    videos_in_order = staticmethod(queries.videos_in_order)


BY_LIBRARY = {
    "no cache": NoCache,
    "django-redis": DjangoRedis,
    "django-cacheops": Cacheops,
    "vistack_cache": Ours,
}
