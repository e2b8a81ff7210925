"""The memory that the processes share. They get it before Django is set up."""

from tests.support.processes import context

WRITERS = 2
ROWS = range(1, 401)


class Ledger:
    def __init__(self):
        self.running = context.RawValue("b")
        #: By pk, the last number whose write has returned.
        self.plays = context.RawArray("q", ROWS.stop)
        #: How many tokens each writer has inserted.
        self.tokens = context.RawArray("q", WRITERS)
