"""The video page's reads and its edit, answered in JSON so that the client can check them."""

from django.conf import settings
from django.db import connection
from django.http import Http404, HttpRequest, JsonResponse
from django.urls import path
from django.views.decorators.csrf import csrf_exempt

from demo_project.readings import Reading

from .queries import BY_LIBRARY

reads = BY_LIBRARY[settings.LIBRARY]()


@csrf_exempt
def video_page(request: HttpRequest, pk: int) -> JsonResponse:
    cost = Reading("page")
    with connection.execute_wrapper(cost.count_query):
        try:
            videos = [video := reads.video_or_404(pk)]
        except Http404:
            videos = []
        if videos and request.method == "POST":
            video.title = request.GET["title"]
            video.save(update_fields=["title"])
            reads.after_save(video)
        elif videos:
            videos += reads.videos_in_order(reads.recommended_ids(pk, video.channel_id))
        shown = [(video.pk, video.title, video.channel.name) for video in videos]
    response = JsonResponse({"videos": shown, "queries": cost.queries})
    response["Content-Length"] = len(response.content)
    return response


urlpatterns = [path("<int:pk>", video_page)]
