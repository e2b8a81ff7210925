import pytest

from .judge import Suspect, Window, Write, verdict

WRITER, READER = 1, 2
FAULT = Window(10, 15)


def judge(written_at, read_at, got=4, process=READER):
    writes = {("row", version): Write(WRITER, written_at) for version in (0, 5)}
    return verdict(Suspect(process, "get", "row", got, 5, read_at), writes, [FAULT])


@pytest.mark.parametrize(
    ("written_at", "read_at"),
    [
        pytest.param(10.1, 11, id="a local tier that is cut off"),
        pytest.param(11, 15.9, id="an invalidation that waits for its replay"),
        pytest.param(15.5, 16.4, id="a writer that has not found Redis again"),
    ],
)
def test_the_bounds_allow(written_at, read_at):
    assert judge(written_at, read_at) is None


@pytest.mark.parametrize(
    ("written_at", "read_at"),
    [
        pytest.param(5, 5.000001, id="any delay before the fault"),
        pytest.param(17, 17.000001, id="any delay after it"),
        pytest.param(9.9, 10.1, id="undoing a write from before the fault"),
        pytest.param(9.9, 15.1, id="undoing it on the way back"),
        pytest.param(10.1, 12, id="a local tier that outlives its lease"),
        pytest.param(11, 16.1, id="an invalidation that was never replayed"),
    ],
)
def test_the_bounds_do_not_allow(written_at, read_at):
    assert judge(written_at, read_at).startswith("stale: get of row gave 4, not 5")
    assert judge(written_at, read_at, got=None).startswith("false not found")


def test_nothing_excuses_a_process_that_misses_its_own_write():
    assert judge(10.1, 11, process=WRITER).startswith("stale")


def test_nothing_excuses_an_uncommitted_value():
    assert judge(10.1, 11, got=-1).startswith("uncommitted")


def test_nothing_excuses_losing_a_row_that_was_always_there():
    suspect = Suspect(READER, "get", "row", None, 0, 11)
    assert verdict(suspect, {}, [FAULT]).startswith("false not found")
