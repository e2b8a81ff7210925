import pytest

from vistack_cache.cache.entries import Entry, decode, dumps, encode

ENTRY = Entry(dumps("value"), {"all": b"1", "k:key": b"2"}, 10.0, 20.0)


def test_an_entry_comes_back_whole_or_not_at_all():
    blob = encode(ENTRY)
    assert decode(blob) == ENTRY
    assert {decode(blob[:length]) for length in range(len(blob))} == {None}


@pytest.mark.parametrize(
    "fields", [{"versions": {}}, {"versions": {"all": None}}, {"versions": []}, {"expires_at": "x"}]
)
def test_one_that_nothing_could_invalidate_or_expire_is_a_miss(fields):
    assert decode(encode(ENTRY._replace(**fields))) is None
