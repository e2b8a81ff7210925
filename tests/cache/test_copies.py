import pickle
from collections import OrderedDict, defaultdict
from datetime import UTC, datetime
from decimal import Decimal

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from tests.testapp.models import Channel, Video
from vistack_cache.cache.copies import copier

leaves = (
    st.none() | st.integers() | st.text(max_size=3) | st.builds(bytearray) | st.sets(st.integers())
)
values = st.recursive(
    leaves,
    lambda inner: (
        st.lists(inner) | st.tuples(inner, inner) | st.dictionaries(st.text(max_size=2), inner)
    ),
    max_leaves=15,
)


def mutable_ids(value):
    inside = (
        value.values()
        if isinstance(value, dict)
        else value
        if isinstance(value, list | tuple)
        else ()
    )
    own = {id(value)} if isinstance(value, list | dict | set | bytearray) else set()
    return own.union(*map(mutable_ids, inside))


@settings(derandomize=True, deadline=None, max_examples=150, database=None)
@given(values)
def test_copies_are_equal_and_share_nothing_mutable(value):
    copy, _ = copier(value)
    first, second = copy(), copy()
    assert first == second == value
    assert not mutable_ids(first) & (mutable_ids(second) | mutable_ids(value))


def test_an_immutable_value_is_not_copied():
    value = ("x" * 1000, Decimal(1), datetime.now(UTC))
    assert copier(value)[0]() is value


def test_an_object_met_twice_stays_one_object():
    shared = []
    looped = [shared, shared]
    looped.append(looped)
    copy = copier(looped)[0]()
    assert copy[0] is copy[1] is not shared
    assert copy[2] is copy


def test_so_does_a_record_that_is_listed_twice_or_also_elsewhere():
    record = {"a": 1}
    twice, elsewhere = copier([record, record])[0](), copier(([record], record))[0]()
    assert twice[0] is twice[1] is not record
    assert elsewhere[0][0] is elsewhere[1] is not record


@pytest.mark.parametrize("value", [OrderedDict(a=[1]), defaultdict(list, a=[1])])
def test_a_subclass_keeps_its_type(value):
    copy = copier(value)[0]()
    assert (type(copy), copy) == (type(value), value)
    assert copy["a"] is not value["a"]


def test_an_instance_is_copied_with_its_state_and_related_rows():
    video = pickle.loads(
        pickle.dumps(Video(pk=1, details={"a": []}, channel=Channel(pk=2, name="old")))
    )
    copy, _ = copier(video)
    changed = copy()
    changed.details["a"].append(1)
    changed.channel.name = "new"
    changed._state.db = "other"
    del changed
    fresh = copy()
    assert (fresh, fresh.details, fresh.channel.name, fresh._state.db) == (
        video,
        {"a": []},
        "old",
        "default",
    )


def test_the_size_follows_the_value():
    small, large = (
        copier([{"text": "x" * length} for _ in range(10)])[1] for length in (10, 10_000)
    )
    assert small < 10_000
    assert 100_000 < large < 120_000
