"""What a piece of SQL means for the cache, worked out once for each text."""

import re
from collections.abc import Callable, Sequence
from functools import lru_cache
from typing import TypeVar

from ..lifetime import PerProcess
from .sql.statements import Control, Write, classify
from .sql.tokens import parse, words
from .tables import tables
from .writes import Effects

T = TypeVar("T")

_LONGEST_REMEMBERED = 8000

_orm_write = re.compile(
    r'(?:INSERT INTO|UPDATE|DELETE FROM) ["`](\w+)["`](?: \(| SET | WHERE |$)'
).match


def _remembering(function: Callable[[str, str], T]) -> Callable[[str, str], T]:
    remembered = lru_cache(1000)(function)
    return lambda sql, vendor: (remembered if len(sql) <= _LONGEST_REMEMBERED else function)(
        sql, vendor
    )


class Analysis:
    def __init__(self) -> None:
        self.tables = tables()
        self.steps = _remembering(self._steps)
        self.tables_in = _remembering(self._tables_in)
        self._harmless = (Effects(Write("insert", set()), self.tables),)

    def _steps(self, sql: str, vendor: str) -> Sequence[Effects | Control]:
        """The writes and the transaction controls, in order."""
        if (head := _orm_write(sql)) and ";" not in sql:
            name = head[1].lower()
            if name not in self.tables.by_name and name not in self.tables.cascades:
                return self._harmless
        return [
            Effects(step, self.tables) if isinstance(step, Write) else step
            for step in classify(sql, vendor)
        ]

    def _tables_in(self, sql: str, vendor: str) -> list[str]:
        """The models' tables that are mentioned. A column of the same name counts too."""
        return list(self.tables.model_of.keys() & set(words(parse(sql, vendor)[0])))


analysis = PerProcess(Analysis)
