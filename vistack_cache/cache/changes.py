"""What writes have made untrue, gathered until it can be sent."""

from collections.abc import Iterable

from . import names

#: Past this many rows of one table, all of them are dropped, and likewise for a filter's adds.
MOST_ROWS = 10_000


class Changes:
    __slots__ = ("members", "versions")

    def __init__(self, versions: Iterable[str] = ()) -> None:
        #: The versions to delete, by wide name.
        self.versions: dict[str, set[str]] = {}
        #: What to add to each Bloom filter.
        self.members: dict[str, set[str]] = {}
        self.retire(versions)

    def __bool__(self) -> bool:
        return bool(self.versions or self.members)

    def __len__(self) -> int:
        return sum(map(len, self.versions.values())) + sum(map(len, self.members.values()))

    def retire(self, versions: Iterable[str]) -> None:
        for name in versions:
            wide = names.wide(name)
            group = self.versions.setdefault(wide, {wide})
            everything = names.every_row(wide)
            if everything not in group:
                group.add(name)
                if len(group) > MOST_ROWS + 1 and names.is_table(wide):
                    self.versions[wide] = {wide, everything}

    def add(self, bloom: str, members: Iterable[str]) -> None:
        if bloom not in self.versions:
            pending = self.members.setdefault(bloom, set())
            pending.update(members)
            if len(pending) > MOST_ROWS:
                del self.members[bloom]
                self.retire([bloom])

    def merge(self, other: "Changes") -> None:
        self.retire(other.names())
        for bloom, members in other.members.items():
            self.add(bloom, members)

    def names(self) -> list[str]:
        return [name for group in self.versions.values() for name in group]
