"""Turn SQL into nested lists, one for each pair of brackets and each ``CASE … END``.

A word is lower-cased. A quoted name also gets a leading ``"``, so that it is never taken for a
keyword. A placeholder is its index among the parameters, and any string is ``'``.
"""

import re
from collections.abc import Collection, Iterator
from typing import Any, TypeAlias

Tree: TypeAlias = list[Any]

_NAMES = r'"(?:[^"]|"")*"|`(?:[^`]|``)*`'
_REST = r"%s|%%|%\(\w+\)s|/\*.*?\*/|\w[\w$]*|\|\||[<>!=]+|\S"
_PLAIN_STRING = r"'[^']*'"
_ESCAPED_STRING = r"'(?:[^'\\]|\\.)*'"
_LEXERS = {
    vendor: re.compile(f"{_NAMES}|{own}|{_REST}", re.DOTALL).findall
    for vendor, own in {
        "mysql": rf"{_ESCAPED_STRING}|(?:#|--\s)[^\n]*|/\*M?!\d*",
        "postgresql": rf"[eE]{_ESCAPED_STRING}|{_PLAIN_STRING}|--[^\n]*|\$\$.*?\$\$",
        "sqlite": rf"{_PLAIN_STRING}|--[^\n]*|\[[^\]]*\]",
    }.items()
}
_TAGGED_STRING = re.compile(r"(\$[A-Za-z_]\w*\$).*?\1", re.DOTALL)


def parse(sql: str, vendor: str) -> tuple[Tree, int]:
    """The tree, and the number of placeholders."""
    if vendor == "postgresql" and "$" in sql and "'" not in _TAGGED_STRING.sub("", sql):
        sql = _TAGGED_STRING.sub("''", sql)
    root: Tree = []
    stack = [root]
    placeholders = 0
    for token in _LEXERS.get(vendor, _LEXERS["sqlite"])(sql):
        if token == "%s":
            stack[-1].append(placeholders)
            placeholders += 1
            continue
        token = token.lower()
        if token in ("(", "case"):
            group: Tree = [] if token == "(" else [token]
            stack[-1].append(group)
            stack.append(group)
        elif len(stack) > 1 and token == ("end" if stack[-1][:1] == ["case"] else ")"):
            stack.pop()
        elif len(token) > 1 and token[0] in '"`[':
            stack[-1].append('"' + token[1:-1])
        elif token[-1] == "'" or token.startswith("$$"):
            stack[-1].append("'")
        elif not token.startswith(("--", "#", "/*")):
            stack[-1].append(token)
    return root, placeholders


def split(tree: Tree, separator: str) -> list[Tree]:
    parts: list[Tree] = [[]]
    for token in tree:
        if token == separator:
            parts.append([])
        else:
            parts[-1].append(token)
    return parts


def before(tree: Tree, keywords: Collection[str]) -> Tree:
    for index, token in enumerate(tree):
        if isinstance(token, str) and token in keywords:
            return tree[:index]
    return tree


def name_of(tokens: Tree) -> str | None:
    """The last part of ``name`` or ``qualifier.name``, if that is all there is."""
    if len(tokens) % 2 and all(dot == "." for dot in tokens[1::2]) and isinstance(tokens[-1], str):
        return tokens[-1].removeprefix('"')
    return None


def words(tree: Tree) -> Iterator[str]:
    """Every word and name, at any depth."""
    pending = [tree]
    while pending:
        for token in pending.pop():
            if isinstance(token, list):
                pending.append(token)
            elif isinstance(token, str):
                yield token.removeprefix('"')
