"""Sort statements into reads, writes and transaction control."""

from dataclasses import dataclass, field
from typing import Literal, TypeAlias

from .tokens import Tree, before, name_of, parse, split, words

_ROW_VERBS = ("insert", "update", "delete", "merge", "replace")
_TABLE_VERBS = ("truncate", "alter", "drop", "rename", "load", "copy", "refresh")
_NOT_A_VERB_AFTER = ("for", "key", "do", "on", ".", "as")
_END_OF_TARGET = ("set", "where", "values", "value", "select", "with", "returning", "default")


@dataclass(slots=True)
class Write:
    #: ``other`` may do anything to its tables, and ``delete`` may cascade.
    verb: Literal["insert", "update", "delete", "other"]
    #: Names among which are the tables written. ``None`` stands for every table.
    tables: set[str] | None
    where: Tree = field(default_factory=list)
    #: The expression for each column, of each inserted row or of an update's ``SET``.
    rows: list[dict[str, Tree]] = field(default_factory=list)
    #: The parameters are whole columns, as in PostgreSQL's bulk ``UNNEST``.
    by_column: bool = False
    #: How many parameters the statement takes. With any other number the indexes mean nothing.
    placeholders: int = -1


@dataclass(slots=True, frozen=True)
class Control:
    action: Literal["begin", "end", "savepoint", "undo", "isolate"]
    savepoint: str = ""


Statement: TypeAlias = Write | Control


def classify(sql: str, vendor: str) -> list[Statement]:
    """The writes and controls in ``sql``, in order. A read has none."""
    tree, placeholders = parse(sql, vendor)
    trees = [each for each in split(tree, ";") if each]
    if trees and trees[0][0] == "do":  # Its code is a string, which may hold anything.
        return [Write("other", set(words(parse(sql.replace("'", " ").replace("$", " "), "")[0])))]
    if len(trees) == 1 and (write := _simple_write(trees[0])):
        write.placeholders = placeholders
        return [write]
    return [statement for each in trees for statement in _statements(each)]


def _statements(tree: Tree) -> list[Statement]:
    found: list[Statement] = []
    verb = tree[0]
    if verb in ("set", "begin", "start") and ("isolation" in tree or "snapshot" in tree):
        found.append(Control("isolate"))
    if verb == "begin" or tree[:2] == ["start", "transaction"]:
        found.append(Control("begin"))
    elif verb == "savepoint" or (verb == "rollback" and "to" in tree):
        found.append(
            Control("undo" if verb == "rollback" else "savepoint", name_of(tree[-1:]) or "")
        )
    elif verb in ("commit", "end", "rollback", "abort"):
        found.append(Control("end"))
        found += [Control("begin")] if tree[-2:] == ["and", "chain"] else []
    elif (
        verb in _ROW_VERBS
        or verb == "with"
        or (verb in ("explain", "analyze") and "analyze" in words(tree))
    ) or (verb == "copy" and "from" not in tree):
        found += _embedded_writes(tree)
    elif verb in _TABLE_VERBS or tree[:3] == ["create", "or", "replace"]:
        found.append(
            Write("other", None if verb == "truncate" and "cascade" in tree else set(words(tree)))
        )
    elif verb == "create":
        found.append(Write("other", set(words(_target(tree))) if "table" in tree[:3] else set()))
    elif verb in ("call", "execute", "exec"):
        found.append(Write("other", set()))  # What it writes is hidden, but it may well write.
    return found


def _embedded_writes(tree: Tree) -> list[Statement]:
    found: list[Statement] = []
    for index, token in enumerate(tree):
        if isinstance(token, list):
            found += _embedded_writes(token)
        elif token in _ROW_VERBS and not (index and tree[index - 1] in _NOT_A_VERB_AFTER):
            following = tree[index + 1 : index + 2]
            # REPLACE( is a function, and a column may be called "merge" or "replace".
            is_call = (
                token in ("insert", "replace") and following and isinstance(following[0], list)
            )
            if not is_call and (
                index == 0 or token in ("update", "delete") or following in (["into"], ["or"])
            ):
                found.append(Write("other", set(words(before(tree[index:], _END_OF_TARGET)))))
    return found


def _target(tree: Tree) -> Tree:
    return [
        token for token in before(tree, ("as", "like", "select")) if not isinstance(token, list)
    ]


def _simple_write(tree: Tree) -> Write | None:
    """A write to one table in one of the shapes that the ORM uses."""
    match tree:
        case (
            ["insert", "into", *rest]
            | ["insert", "ignore", "into", *rest]
            | ["insert", "or", "ignore", "into", *rest]
        ):
            return _insert(rest)
        case ["update", *rest] if "set" in rest and "from" not in rest:
            target = before(rest, ("set",))
            assignments = before(rest[len(target) + 1 :], ("where", "returning", "order", "limit"))
            row = {}
            for assignment in split(assignments, ","):
                left = before(assignment, ("=",))
                if (column := name_of(left)) is None:
                    return None
                row[column] = assignment[len(left) + 1 :]
            table = name_of(target)
            return Write("update", {table}, _where(rest), [row]) if table else None
        case ["delete", "from", *rest]:
            table = name_of(before(rest, ("where", "returning")))
            return Write("delete", {table}, _where(rest)) if table else None
    return None


def _where(tree: Tree) -> Tree:
    if "where" not in tree:
        return []
    return before(tree[tree.index("where") + 1 :], ("returning", "order", "limit"))


def _insert(tree: Tree) -> Write | None:
    if "update" in tree:  # An upsert.
        return None
    head = before(tree, ("values", "select", "default"))
    body = before(tree[len(head) :], ("on", "returning"))
    listed = head.pop() if head and isinstance(head[-1], list) else None
    table = name_of(head)
    if table is None:
        return None
    columns = [name_of(column) or "" for column in split(listed or [], ",")]
    write = Write("insert", {table}, rows=[{}])  # One row of which nothing is known.
    match body:
        case ["values", *groups] if all(isinstance(group, list) for group in groups[::2]):
            write.rows = [
                dict(zip(columns, split(group, ","), strict=False)) for group in groups[::2]
            ]
        case ["select", "*", "from", "unnest", list(arrays)]:
            values = [
                array[0] if array and isinstance(array[0], list) and array[1:2] == [":"] else []
                for array in split(arrays, ",")
            ]
            write.rows, write.by_column = [dict(zip(columns, values, strict=False))], True
    return write
