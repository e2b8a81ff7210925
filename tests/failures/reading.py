"""One cached value whose source is a variable, so that any old answer shows."""

import logging

from tests.support.waiting import eventually
from vistack_cache import acached_get_or_load, cached_get_or_load, invalidate, trace


class Value:
    def __init__(self, key="key"):
        self.key = key
        self.truth = 0

    def change(self):
        self.truth += 1
        invalidate(self.key)

    def read(self):
        """Checks the answer, and returns where it came from."""
        with trace() as answers:
            assert cached_get_or_load(self.key, lambda: self.truth) == self.truth
        return answers[0].origin

    async def aread(self):
        with trace() as answers:
            assert await acached_get_or_load(self.key, lambda: self.truth) == self.truth
        return answers[0].origin

    def read_until(self, origin="local"):
        eventually(lambda: self.read() == origin)
        return self


def read_value(key, truth):
    """For other processes, which have their own idea of the truth."""
    return cached_get_or_load(key, lambda: truth)


def warnings_in(caplog):
    return [record.getMessage() for record in caplog.records if record.levelno >= logging.WARNING]
