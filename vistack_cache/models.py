class CachedModelMixin:
    pass
