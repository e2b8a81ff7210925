from django.apps import AppConfig


class VistackCacheConfig(AppConfig):
    name = "vistack_cache"
    verbose_name = "Vistack cache"
    default_auto_field = "django.db.models.BigAutoField"

    def ready(self) -> None:
        from . import checks  # noqa: F401
        from .monitoring import reporter
        from .orm.install import install

        install()
        reporter.install()
