import inspect
from dataclasses import dataclass

import pytest
from asgiref.sync import async_to_sync, iscoroutinefunction
from django.contrib.auth.models import AnonymousUser
from django.utils.functional import SimpleLazyObject

from tests.support.loaders import forget_locally, origins
from tests.testapp.models import Channel, Tag, Video
from vistack_cache import cached, invalidate

pytestmark = pytest.mark.usefixtures("roomy_lease")
database = pytest.mark.django_db(transaction=True)


@cached(ttl="recommend")
def echo(first, second=2, *rest, flag=False, **extra):
    """Says it back."""
    return first, second, rest, flag, extra


@cached
def add(first, second=2):
    return first + second


@cached()
async def double(number):
    return number * 2


@cached
def title_of(pk):
    return Video.objects.get(pk=pk).title


@dataclass(frozen=True)
class Shelf:
    size: int

    @cached
    def times(self, factor=1):
        return self.size * factor

    @cached
    async def atimes(self, factor):
        return self.size * factor

    @property
    @cached
    def half(self):
        return self.size / 2

    @classmethod
    @cached
    def named(cls):
        return cls.__name__

    @cached
    @staticmethod
    def fixed(number):
        return number


class Cupboard(Shelf):
    pass


def key_of_a_set():
    return echo.key({"a", "b", "c", 1.5}, {"y": 1, "x": [Video]})


def test_it_still_looks_like_the_function():
    assert (echo.__name__, echo.__doc__) == ("echo", "Says it back.")
    assert list(inspect.signature(add).parameters) == ["first", "second"]
    assert iscoroutinefunction(double)
    assert iscoroutinefunction(Shelf(1).atimes)


def test_equal_calls_share_an_entry():
    calls = [
        lambda: add(1),
        lambda: add(1, 2),
        lambda: add(second=2, first=1),
        lambda: add(1, second=2),
    ]
    assert [origins(call) for call in calls] == [["loader"], ["local"], ["local"], ["local"]]
    assert echo.key(1, a=1, b=2) == echo.key(1, 2, b=2, flag=False, a=1)


def test_different_calls_do_not():
    calls = [
        (1,),
        ("1",),
        (1.0,),
        (True,),
        (1, 3),
        ("1, 2",),
        ((1, 2),),
        ([1, 2],),
        (1, 2, 3),
        (None,),
    ]
    assert [repr(echo(*args)[0]) for args in calls] == [repr(args[0]) for args in calls]
    assert len({echo.key(*args) for args in calls} | {add.key(1)}) == len(calls) + 1


def test_a_key_is_the_same_in_every_process(spawn):
    assert spawn().call(key_of_a_set) == key_of_a_set()


@pytest.mark.parametrize("argument", [1, "x" * 5000])
def test_invalidating_a_key_drops_that_call_alone(argument):
    echo(argument)
    echo(2)
    invalidate(echo.key(argument))
    assert [origins(echo, argument), origins(echo, 2)] == [["loader"], ["local"]]


def test_async_functions():
    assert [async_to_sync(double)(4) for _ in range(2)] == [8, 8]
    assert origins(async_to_sync(double), 4) == ["local"]


def test_methods():
    assert [Shelf(2).times(3), Shelf(3).times(3), async_to_sync(Shelf(2).atimes)(4)] == [6, 9, 8]
    assert [Shelf(3).half, Shelf.named(), Cupboard.named(), Shelf(1).fixed(5)] == [
        1.5,
        "Shelf",
        "Cupboard",
        5,
    ]
    assert Shelf(2).times.key(3) == Shelf.times.key(Shelf(2), 3)
    invalidate(Shelf(2).times.key(3))
    assert [origins(Shelf(2).times, 3), origins(Shelf(3).times, 3)] == [["loader"], ["local"]]


def test_closures_and_lambdas_of_one_name_are_kept_apart():
    def returning(value):
        return cached(lambda: str(value))

    one, two = cached(lambda: 1), cached(lambda: 2)
    first, second = object(), object()
    assert [one(), two(), returning(1)(), returning(2)()] == [1, 2, "1", "2"]
    assert [returning(first)(), returning(second)()] == [str(first), str(second)]
    assert origins(returning(1)) == ["local"]


def test_key_chooses_what_identifies_a_call():
    @cached(key=lambda request: f"greeting:{request.user}")
    def greeting(request):
        return f"Hello, {request.user}"

    class Request:
        user = "admin"

    assert [greeting(Request()), origins(greeting, Request())] == ["Hello, admin", ["local"]]
    for target in (greeting.key(Request()), "greeting:admin"):
        invalidate(target)
        assert origins(greeting, Request()) == ["loader"]


def test_depends_on_may_be_a_function_of_the_arguments():
    @cached(depends_on=lambda user, page=1: [f"user:{user}"])
    def feed(user, page=1):
        return user, page

    feed(1, page=2)
    feed(2)
    invalidate("user:1")
    assert [origins(feed, 1, 2), origins(feed, 2)] == [["loader"], ["local"]]


@database
def test_does_not_exist_is_remembered_and_raised_again(django_assert_num_queries):
    with django_assert_num_queries(1):
        for forget in (list, forget_locally, list):
            forget()
            with pytest.raises(Video.DoesNotExist, match="Video matching query"):
                title_of(10**6)
    Video.objects.create(pk=10**6, title="late")
    assert title_of(10**6) == "late"


@database
def test_an_instance_counts_as_its_row_and_is_a_dependency():
    @cached(depends_on=[])
    def names(channels):
        return [channel.name for channel in channels]

    channel = Channel.objects.create(name="old")
    assert names([channel]) == ["old"]
    assert origins(names, [SimpleLazyObject(Channel.objects.get)]) == ["local"]
    channel.name = "new"
    channel.save()
    assert names([channel]) == ["new"]


@database
def test_an_unwatched_instance_or_an_anonymous_user_is_only_a_key():
    keys = {
        echo.key(each) for each in (Tag.objects.create(), Tag.objects.create(), AnonymousUser())
    }
    assert len(keys) == 3
    assert echo(Tag.objects.first())[0] == Tag.objects.first()


@pytest.mark.parametrize(("argument", "message"), [(object(), "a object"), (Video(), "an unsaved")])
def test_an_argument_with_no_stable_spelling_points_to_key(argument, message):
    with pytest.raises(TypeError, match=f"'second', which holds {message}.*key=callable"):
        echo(1, [argument])


@pytest.mark.parametrize(
    "call", [lambda: add(), lambda: add(1, 2, 3), lambda: add(1, first=1), lambda: add(1, x=1)]
)
def test_a_wrong_call_raises_even_when_a_right_one_is_cached(call):
    add(1)
    with pytest.raises(TypeError, match="argument"):
        call()


@pytest.mark.parametrize(
    ("decorate", "error", "message"),
    [
        (lambda: cached(ttl=-1), ValueError, "ttl must be"),
        (lambda: cached(300), TypeError, "needs a function"),
        (lambda: cached(key="name")(key_of_a_set), TypeError, "key must be a function"),
        (lambda: cached(lambda: (yield)), TypeError, "yields"),
    ],
)
def test_bad_options_are_refused_when_the_function_is_decorated(decorate, error, message):
    with pytest.raises(error, match=message):
        decorate()
