"""Both decorators, on every kind of view."""

from base64 import b64encode

import pytest
from django.contrib.auth.models import User
from django.http import HttpResponse
from django.urls import path
from django.utils.decorators import method_decorator
from django.views import View
from rest_framework.decorators import api_view
from rest_framework.response import Response
from rest_framework.views import APIView
from rest_framework.viewsets import ViewSet

from vistack_cache.atomics import idempotent, rate_limit

pytestmark = pytest.mark.django_db


def plain_class(work, is_async=False):
    def post(self, request):
        return HttpResponse(work())

    async def apost(self, request):
        return HttpResponse(work())

    return type("Plain", (View,), {"post": apost if is_async else post})


def api_class(work, base=APIView, name="post"):
    return type("Api", (base,), {name: lambda self, request: Response(work())})


def on_method(view_class, decorate, name="post"):
    setattr(view_class, name, decorate(getattr(view_class, name)))
    return view_class


def async_function(work):
    async def view(request):
        return HttpResponse(work())

    return view


def viewset(work):
    return api_class(work, ViewSet, "create")


PLAIN = {
    "function": lambda d, w: d(lambda request: HttpResponse(w())),
    "async function": lambda d, w: d(async_function(w)),
}
for is_async, kind in [(False, ""), (True, "async ")]:
    PLAIN |= {
        f"{kind}class": lambda d, w, a=is_async: d(plain_class(w, a)).as_view(),
        f"{kind}as_view": lambda d, w, a=is_async: d(plain_class(w, a).as_view()),
        f"{kind}method": lambda d, w, a=is_async: on_method(plain_class(w, a), d).as_view(),
        f"{kind}method_decorator": lambda d, w, a=is_async: method_decorator(d, "post")(
            plain_class(w, a)
        ).as_view(),
        f"{kind}dispatch": lambda d, w, a=is_async: method_decorator(d, "dispatch")(
            plain_class(w, a)
        ).as_view(),
    }
API = {
    "under api_view": lambda d, w: api_view(["POST"])(d(lambda request: Response(w()))),
    "over api_view": lambda d, w: d(api_view(["POST"])(lambda request: Response(w()))),
    "API class": lambda d, w: d(api_class(w)).as_view(),
    "API as_view": lambda d, w: d(api_class(w).as_view()),
    "API method": lambda d, w: on_method(api_class(w), d).as_view(),
    "API dispatch": lambda d, w: method_decorator(d, "dispatch")(api_class(w)).as_view(),
    "viewset": lambda d, w: d(viewset(w)).as_view({"post": "create"}),
    "action": lambda d, w: on_method(viewset(w), d, "create").as_view({"post": "create"}),
}


@pytest.fixture(params=[*PLAIN, *API])
def visit(request, urls, client):
    """``visit(decorator, *usernames)``. An API's users are known only inside the view."""

    def visit(decorator, *usernames):
        runs = iter(range(1, 10))
        urls(path("", (PLAIN | API)[request.param](decorator, lambda: next(runs))))
        users = {name: User.objects.create_user(name, password="p") for name in set(usernames)}
        for name in usernames:
            headers = {"Idempotency-Key": "k", "Accept": "application/json"}
            if request.param in API:
                headers["Authorization"] = "Basic " + b64encode(f"{name}:p".encode()).decode()
            else:
                client.force_login(users[name])
            yield client.post("/", "{}", content_type="application/json", headers=headers)

    return visit


def test_idempotent(visit):
    responses = visit(idempotent(), "ann", "bob", "ann")
    assert [response.content for response in responses] == [b"1", b"2", b"1"]


def test_stacked_rate_limits_spend_nothing_on_a_refusal(visit):
    def both(view):
        return rate_limit("3/h", key="ip")(rate_limit("1/h")(view))

    responses = visit(both, "ann", "ann", "ann", "bob", "cy", "dee")
    assert [response.status_code for response in responses] == [200, 429, 429, 200, 200, 429]


def test_a_rate_limit_around_an_idempotent_view(visit):
    responses = list(visit(lambda view: rate_limit("2/h")(idempotent()(view)), *["ann"] * 3))
    assert [response.status_code for response in responses] == [200, 200, 429]
    assert responses[1].content == b"1"


def test_classes_do_not_share_the_limit_of_their_inherited_dispatch(rf):
    limit = method_decorator(rate_limit("1/h"), "dispatch")
    base = plain_class(str)
    views = [limit(type(name, (base,), {})).as_view() for name in ("One", "Two")]
    assert [view(rf.post("/")).status_code for view in views * 2] == [200, 200, 429, 429]


def test_only_views_are_decorated():
    with pytest.raises(TypeError, match="Only a view"):
        idempotent()(int)
