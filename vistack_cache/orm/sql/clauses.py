"""Which parameters hold what a ``WHERE`` matches and what an ``INSERT`` or ``SET`` assigns."""

from collections.abc import Sequence
from typing import TypeAlias

from .tokens import Tree, name_of, split

#: For each row, the index of each column's parameter. ``None`` when the rows cannot be listed.
Rows: TypeAlias = list[tuple[int, ...]] | None

_Partial: TypeAlias = list[dict[str, int]]


def matched(where: Tree, columns: Sequence[str]) -> Rows:
    """The values of ``columns`` that rows must have to satisfy the condition."""
    try:
        return [tuple(row[column] for column in columns) for row in _any_of(where, columns)]
    except (KeyError, RecursionError):
        return None


def assigned(rows: list[dict[str, Tree]], columns: Sequence[str]) -> Rows:
    """The values given to ``columns``. Rows that are given ``NULL`` are left out."""
    found = []
    for row in rows:
        values = [row.get(column) for column in columns]
        if ["null"] in values and len(columns) == 1:
            continue
        if not all(value and len(value) == 1 and isinstance(value[0], int) for value in values):
            return None
        found.append(tuple(value[0] for value in values if value))
    return found


def _any_of(condition: Tree, columns: Sequence[str]) -> _Partial:
    # In MySQL, || and XOR bind less tightly than AND.
    if (
        not condition
        or condition[0] in ("select", "with", "case")
        or "||" in condition
        or "xor" in condition
    ):
        return [{}]
    return [row for branch in split(condition, "or") for row in _all_of(branch, columns)]


def _all_of(condition: Tree, columns: Sequence[str]) -> _Partial:
    """Any term may be ignored, which only lets more rows match."""
    rows: _Partial = [{}]
    previous: Tree = []
    for term in split(condition, "and"):
        if "between" not in previous:
            found = _term(term, columns)
            if all(found) and (len(rows) == 1 or len(found) == 1):
                rows = [row | more for row in rows for more in found]
        previous = term
    return rows


def _term(term: Tree, columns: Sequence[str]) -> _Partial:
    match term:
        case [list(inner)]:
            return _any_of(inner, columns)
        case [*left, "=", right]:
            candidates = [[right]]
        case [*left, "in", list(listed)]:
            candidates = split(listed, ",")
        case _:
            return [{}]
    is_tuple = len(left) == 1 and isinstance(left[0], list)
    names = [name_of(part) for part in (split(left[0], ",") if is_tuple else [left])]
    rows = []
    for candidate in candidates:
        values = [candidate]
        if is_tuple and len(candidate) == 1 and isinstance(candidate[0], list):
            values = split(candidate[0], ",")
        if len(values) != len(names) or any(
            len(v) != 1 or not isinstance(v[0], int) for v in values
        ):
            return [{}]
        rows.append({n: v[0] for n, v in zip(names, values, strict=True) if n and n in columns})
    return rows
