"""``Model.cached``."""

from collections.abc import Hashable, Iterable, Sequence
from typing import Any, Generic, Self, TypeVar

from django.core.exceptions import FieldDoesNotExist
from django.db import DEFAULT_DB_ALIAS, connections, router
from django.db.models import ForeignKey, Model, OneToOneRel, QuerySet
from django.utils.connection import ConnectionDoesNotExist

from ..cache.context import current_scope
from ..cache.local import MISS, tier
from ..cache.read import check_batch, read
from ..exceptions import UnsupportedLookup
from ..lifetime import PerProcess
from ..store import Call, Op, arun, run
from .dependencies import family
from .lookups import Lookup, field_named, is_unfiltered, manager_of, unique_fields, unsupported
from .sources import ListSource, RowSource

M = TypeVar("M", bound=Model)
S = TypeVar("S", RowSource, ListSource)

_sources: PerProcess[dict[tuple[type, Lookup, str], Any]] = PerProcess(dict)


def _source(kind: type[S], lookup: Lookup, alias: str) -> S:
    sources = _sources()
    if (kind, lookup, alias) not in sources:
        sources[kind, lookup, alias] = kind(lookup, alias)
    return sources[kind, lookup, alias]  # type: ignore[no-any-return]


class CachedRows(Generic[M]):
    """Reads a model's rows through the cache. Each call returns instances of the caller's own."""

    def __init__(self, model: type[M]) -> None:
        self.model = model
        self._alias: str | None = None
        self._related: tuple[tuple[Any, ...], ...] = ()
        #: By the names that callers have used: the lookup, and the names in its columns' order.
        self._by_terms: dict[tuple[str, ...], tuple[Lookup, list[str]]] = {}
        self._by_fields: dict[tuple[Any, ...], Lookup] = {}
        #: The same for one name, when an integer is its own key.
        self._by_integer: dict[str, Lookup] = {}

    def __repr__(self) -> str:
        return f"<{self.model._meta.label}.cached>"

    def using(self, alias: str | None) -> Self:
        """Read from this database, instead of the one that the model is written to."""
        if alias is not None and alias not in connections.settings:
            raise ConnectionDoesNotExist(f"The connection {alias!r} doesn't exist.")
        return self._changed(alias, self._related)

    def select_related(self, *fields: str) -> Self:
        """Attach the rows behind these foreign keys and one-to-ones, from the cache too."""
        if not fields:
            raise UnsupportedLookup("cached.select_related() needs the names of the relations.")
        return self._changed(
            self._alias, (*self._related, *(_path(self.model, each) for each in fields))
        )

    def get(self, /, *conditions: object, **terms: Any) -> M:
        """The row with this pk, unique field or unique constraint. Raises ``DoesNotExist``."""
        row: M = self._peek(conditions, terms)
        return run(self._get(terms)) if row is MISS else row

    async def aget(self, /, *conditions: object, **terms: Any) -> M:
        row: M = self._peek(conditions, terms)
        return await arun(self._get(terms)) if row is MISS else row

    def in_bulk(self, id_list: Iterable[Any], *, field_name: str = "pk") -> dict[Any, M]:
        """The rows that exist, by their value of the field, in the order asked for."""
        return run(self._in_bulk(id_list, field_name))

    async def ain_bulk(self, id_list: Iterable[Any], *, field_name: str = "pk") -> dict[Any, M]:
        return await arun(self._in_bulk(id_list, field_name))

    def list_by(self, /, **term: Any) -> list[M]:
        """The rows with this foreign key, in pk order."""
        return run(self._list_by(term))

    async def alist_by(self, /, **term: Any) -> list[M]:
        return await arun(self._list_by(term))

    def _peek(self, conditions: Sequence[object], terms: dict[str, Any]) -> Any:
        """The row from the local tier, or ``MISS``."""
        if conditions:
            raise unsupported(self.model, ["Q objects or positional arguments"])
        if self._related:
            return MISS
        lookup = None
        if len(terms) == 1:
            [(name, key)] = terms.items()
            if type(key) is int:
                lookup = self._by_integer.get(name)
        if lookup is None:
            lookup, key = self._parse(terms)
        row = tier.get(lookup.spaces[self._database()], key)
        if row is None:
            raise self._does_not_exist()
        return row

    def _get(self, terms: dict[str, Any]) -> Op[M]:
        lookup, key = self._parse(terms)
        alias = self._database()
        row: M | None = (yield from read(_source(RowSource, lookup, alias), [key]))[key]
        if row is None:
            raise self._does_not_exist()
        if self._related:
            yield from self._attach([row], alias)
        return row

    def _in_bulk(self, values: Iterable[Any], field_name: str) -> Op[dict[Any, M]]:
        if isinstance(values, QuerySet):
            values = yield Call(list, values)
        lookup, _ = self._lookup((field_name,))
        keys = lookup.keys(check_batch(values, "id_list"))
        rows = yield from self._fetch(lookup, keys, self._database())
        if lookup.is_plain and lookup.columns[0].exact:
            return rows
        name = "pk" if lookup.is_pk else lookup.columns[0].field.attname
        return {getattr(row, name): row for row in rows.values()}

    def _list_by(self, term: dict[str, Any]) -> Op[list[M]]:
        fields = [field_named(self.model, name) for name in term]
        if len(fields) != 1 or not isinstance(fields[0], ForeignKey):
            raise unsupported(self.model, list(term))
        lookup, alias = self._lookup_on(fields, manager_of(self.model)), self._database()
        source = _source(ListSource, lookup, alias)
        [value] = term.values()
        key = lookup.key([value])
        pks: Any = False if value is None else (yield from read(source, [key]))[key]
        if pks is False:
            if load := current_scope().load:
                yield from load.depend_on(source.family.whole)
            rows: list[M] = yield Call(list, source.in_order(lookup.manager.all(), key))
            yield from self._attach(rows, alias)
            return rows
        by_pk, _ = self._lookup(("pk",))
        rows = list((yield from self._fetch(by_pk, by_pk.keys(pks), alias)).values())
        if not source.column.exact:
            return rows
        # Writers do not know which list a row has left, so the reader checks.
        name = fields[0].attname
        return [
            row for row in rows if (now := getattr(row, name)) == key or lookup.key([now]) == key
        ]

    def _fetch(self, lookup: Lookup, keys: list[Hashable], alias: str) -> Op[dict[Any, M]]:
        found = (yield from read(_source(RowSource, lookup, alias), keys)) if keys else {}
        rows = {key: row for key in keys if (row := found[key]) is not None}
        if self._related:
            yield from self._attach(list(rows.values()), alias)
        return rows

    def _attach(self, rows: Sequence[Model], alias: str) -> Op[None]:
        for path in self._related:
            level = rows
            for relation in path:
                yield from _join(
                    [row for row in level if not relation.is_cached(row)], relation, alias
                )
                level = [other for row in level if (other := relation.get_cached_value(row, None))]

    def _parse(self, terms: dict[str, Any]) -> tuple[Lookup, Hashable]:
        lookup, order = self._lookup(tuple(terms))
        values = [terms[name] for name in order]
        if any(value is None for value in values):
            if lookup.is_pk:
                raise self._does_not_exist()
            raise unsupported(self.model, [f"{name}=None" for name in order if terms[name] is None])
        return lookup, lookup.key(lookup.parts(values[0]) if len(values) == 1 else values)

    def _lookup(self, terms: tuple[str, ...]) -> tuple[Lookup, list[str]]:
        if terms not in self._by_terms:
            named = {field_named(self.model, term): term for term in terms}
            if len(named) != len(terms) or not terms:
                raise unsupported(self.model, terms)
            fields = unique_fields(self.model, list(named))
            lookup = self._lookup_on(fields, manager_of(self.model))
            order = list(terms) if len(terms) == 1 else [named[field] for field in fields]
            self._by_terms[terms] = lookup, order
            if lookup.is_integer:
                self._by_integer[terms[0]] = lookup
        return self._by_terms[terms]

    def _lookup_on(self, fields: Sequence[Any], manager: Any) -> Lookup:
        slot = (manager.name, *fields)
        if slot not in self._by_fields:
            self._by_fields[slot] = Lookup(self.model, fields, manager)
        return self._by_fields[slot]

    def _database(self) -> str:
        return self._alias or (
            router.db_for_write(self.model) if router.routers else DEFAULT_DB_ALIAS
        )

    def _does_not_exist(self) -> Exception:
        error: type[Exception] = self.model.DoesNotExist  # type: ignore[attr-defined]
        return error(f"{self.model._meta.object_name} matching query does not exist.")

    def _changed(self, alias: str | None, related: tuple[tuple[Any, ...], ...]) -> Self:
        changed = object.__new__(type(self))
        changed.__dict__.update(vars(self), _alias=alias, _related=related)
        return changed


def _path(model: type[Model], path: str) -> tuple[Any, ...]:
    relations = []
    for name in path.split("__"):
        try:
            relation = model._meta.get_field(name)
        except FieldDoesNotExist:
            relation = None
        if not isinstance(relation, ForeignKey | OneToOneRel):
            raise UnsupportedLookup(
                f"cached.select_related() follows foreign keys and one-to-ones, and {name!r} is "
                f"neither on {model._meta.label}."
            )
        model = relation.related_model
        family(model)  # Raises unless it is watched.
        relations.append(relation)
    return tuple(relations)


def _join(rows: Sequence[Model], relation: Any, alias: str) -> Op[None]:
    forward = isinstance(relation, ForeignKey)
    field = relation if forward else relation.field
    here, there = (field, field.target_field) if forward else (field.target_field, field)
    model = relation.related_model
    # A join pays no heed to a manager's filter.
    manager = model._default_manager
    if getattr(model, "cache_manager", None) or not is_unfiltered(manager):
        manager = model._base_manager
    lookup = rows_of[model]._lookup_on([there], manager)
    values = [getattr(row, here.attname) for row in rows]
    found = yield from rows_of[model]._fetch(lookup, lookup.keys(values), alias)
    for row, value in zip(rows, values, strict=True):
        other = None if value is None else found.get(lookup.key([value]))
        if other is not None or value is None or not forward:
            relation.set_cached_value(row, other)
        if other is not None and field.one_to_one:
            relation.remote_field.set_cached_value(other, row)


class _RowsOf(dict[type[Model], CachedRows[Any]]):
    def __missing__(self, model: type[Model]) -> CachedRows[Any]:
        return self.setdefault(model, CachedRows(model))


rows_of = _RowsOf()


class CachedDescriptor:
    """Not a manager, which would take the place of ``objects``."""

    def __get__(self, instance: object, owner: type[M]) -> CachedRows[M]:
        if instance is not None:
            raise AttributeError(
                f"cached is for the model, not its instances: {owner.__name__}.cached."
            )
        return rows_of[owner]
