"""A site of async views, for ``test_uvicorn``."""

import asyncio
from itertools import count

from django.conf import settings
from django.core.asgi import get_asgi_application
from django.http import JsonResponse
from django.urls import path

from vistack_cache import cached, trace

settings.ROOT_URLCONF, settings.MIDDLEWARE, settings.ALLOWED_HOSTS = __name__, [], ["127.0.0.1"]
application = get_asgi_application()

from tests.testapp.models import Video  # noqa: E402

loads = count(1)


@cached
async def card(pk):
    video = await Video.cached.aget(pk=pk)
    await asyncio.sleep(0.05)
    return {"title": video.title, "load": next(loads)}


async def page(request, pk):
    with trace() as answers:
        shown = await card(pk)
    return JsonResponse(shown | {"origin": answers[-1].origin})


urlpatterns = [path("<int:pk>", page)]
