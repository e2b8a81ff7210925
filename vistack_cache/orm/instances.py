"""Make model instances from stored column values."""

from collections.abc import Sequence
from inspect import getattr_static
from sys import getsizeof
from typing import Any

from django.db.models import Model, signals
from django.db.models.base import ModelState
from django.db.models.fields.files import FileDescriptor, ImageFileDescriptor
from django.db.models.fields.related_descriptors import ForeignKeyDeferredAttribute

from ..cache.copies import Copier, copier

_CONSTRUCTION = ("__new__", "__init__", "__setattr__", "from_db")
# On a new instance, assigning through these only fills __dict__.
_PASSIVE_DESCRIPTORS = (ForeignKeyDeferredAttribute, FileDescriptor, ImageFileDescriptor)
_CLOSURE_BYTES = 350


class Instances:
    """Fills ``__dict__`` directly, which beats ``from_db``, unless the model could tell."""

    def __init__(self, model: type[Model], alias: str, annotations: Sequence[str]) -> None:
        self.model = model
        self.alias = alias
        self.fields = [field.attname for field in model._meta.concrete_fields]
        self.columns = [*self.fields, *annotations]
        self._shared_bytes = sum(map(getsizeof, self.columns))
        descriptors = [type(getattr_static(model, name, None)) for name in self.columns]
        self._is_ordinary = all(
            getattr_static(model, name) is getattr_static(Model, name) for name in _CONSTRUCTION
        ) and not any(
            hasattr(kind, "__set__") and kind not in _PASSIVE_DESCRIPTORS for kind in descriptors
        )

    def make(self, values: Sequence[Any]) -> Model:
        attributes = dict(zip(self.columns, values, strict=True))
        return self._maker(lambda: attributes)()  # type: ignore[no-any-return]

    def copier(self, values: Sequence[Any]) -> tuple[Copier, int]:
        # With a place for _state already, so that no copy has to grow to take it.
        attributes, size = copier(dict(zip(self.columns, values, strict=True), _state=None))
        return self._maker(attributes), max(size - self._shared_bytes, size // 2) + _CLOSURE_BYTES

    def _maker(self, attributes: Copier) -> Copier:
        model, alias, new = self.model, self.alias, object.__new__
        if (
            not self._is_ordinary
            or signals.pre_init.has_listeners(model)
            or signals.post_init.has_listeners(model)
        ):
            return lambda: self._through_from_db(attributes())

        def make() -> Model:
            instance = new(model)
            instance.__dict__ = own = attributes()
            own["_state"] = state = ModelState()
            state.db, state.adding, state.fields_cache = alias, False, {}
            return instance

        return make

    def _through_from_db(self, attributes: dict[str, Any]) -> Model:
        instance = self.model.from_db(
            self.alias, self.fields, [attributes[name] for name in self.fields]
        )
        for name in self.columns[len(self.fields) :]:
            setattr(instance, name, attributes[name])
        return instance
