from vistack_cache.cache import names
from vistack_cache.cache.changes import MOST_ROWS, Changes


def numbered(prefix, count):
    return [f"{prefix}{number}" for number in range(count)]


def test_a_name_takes_its_wide_name_with_it():
    assert set(Changes(["t/video:7", "k:charts"]).names()) == {
        "t/video:7",
        "t/video",
        "k:charts",
        "k",
    }


def test_too_many_rows_become_the_whole_table_and_no_other():
    changes = Changes([*numbered("t/video:", MOST_ROWS), "t/channel:1"])
    assert len(changes) == MOST_ROWS + 3
    changes.merge(Changes(["t/video:one-more", "t/video:another"]))
    assert set(changes.names()) == {"t/video", "t/video:*", "t/channel", "t/channel:1"}


def test_keys_are_never_widened_even_by_one_that_is_a_star():
    tags = [names.tag(key) for key in ["*", *numbered("key", MOST_ROWS + 5)]]
    assert set(Changes(tags).names()) == {"k", *tags}


def test_too_many_adds_retire_the_filter():
    changes = Changes()
    changes.add("b/video", numbered("", MOST_ROWS))
    assert changes.names() == []
    changes.add("b/video", ["one more"])
    changes.add("b/video", ["another"])
    assert (changes.names(), changes.members) == (["b/video"], {})
