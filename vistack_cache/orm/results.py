"""Look at what a write returned, and leave it for the caller to read as if nobody had."""

from collections.abc import Iterator
from itertools import islice
from typing import Any


class Result:
    """Of a write that failed or ran many times, nothing is known."""

    def changed_nothing(self) -> bool:
        return False

    def returned(self, columns: list[str]) -> list[Any] | None:
        return None

    def generated_key(self) -> list[Any] | None:
        return None


class CursorResult(Result):
    def __init__(self, wrapper: Any) -> None:
        self.cursor = wrapper.cursor
        self.vendor = wrapper.db.vendor
        self.rows: list[Any] | None = None
        if self.vendor == "sqlite" and self.cursor.description:
            # SQLite commits a statement with RETURNING only once its rows are read.
            if isinstance(self.cursor, _Replay):
                self.cursor = self.cursor.cursor
            with wrapper.db.wrap_database_errors:
                self.rows = self.cursor.fetchall()
            wrapper.cursor = _Replay(self.cursor, self.rows or [])

    def changed_nothing(self) -> bool:
        return bool(self.cursor.rowcount == 0)

    def returned(self, columns: list[str]) -> list[Any] | None:
        names = [column[0].lower() for column in self.cursor.description or ()]
        if not set(columns) <= set(names):
            return None
        if self.rows is None and self.vendor in ("postgresql", "mysql"):
            self.rows = list(self.cursor.fetchall())
            if self.rows:
                self.cursor.scroll(0, mode="absolute")
        if self.rows is None or not all(isinstance(row, tuple) for row in self.rows):
            return None
        places = [names.index(column) for column in columns]
        return [[row[place] for place in places] for row in self.rows]

    def generated_key(self) -> list[Any] | None:
        if self.vendor in ("mysql", "sqlite") and self.cursor.rowcount == 1:
            return [[self.cursor.lastrowid]]
        return None


class _Replay:
    """A SQLite cursor whose rows were read already. It cannot scroll back as the others do."""

    def __init__(self, cursor: Any, rows: list[Any]) -> None:
        self.cursor = cursor
        self.rows: Iterator[Any] = iter(rows)

    def __getattr__(self, name: str) -> Any:
        if name.startswith("execute"):
            self.rows = self.cursor
        return getattr(self.cursor, name)

    def __iter__(self) -> Iterator[Any]:
        return self

    def __next__(self) -> Any:
        return next(self.rows)

    def fetchone(self) -> Any:
        return next(self.rows, None)

    def fetchmany(self, size: int | None = None) -> list[Any]:
        return list(islice(self.rows, self.cursor.arraysize if size is None else size))

    def fetchall(self) -> list[Any]:
        return list(self.rows)
