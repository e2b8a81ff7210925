"""A WSGI application that has used the cache by the time its workers are forked."""

import os

import django

django.setup()

from django.db import connections  # noqa: E402

from tests.testapp.models import Video  # noqa: E402
from vistack_cache import trace  # noqa: E402

Video.cached.get(pk=1)
connections.close_all()


def application(environ, start_response):
    with trace() as answers:
        plays = Video.cached.get(pk=1).plays
    start_response("200 OK", [])
    return [f"{os.getpid()} {answers[0].origin} {plays}".encode()]
