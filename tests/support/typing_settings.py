"""The settings that django-stubs loads."""

INSTALLED_APPS = ["django.contrib.auth", "django.contrib.contenttypes", "vistack_cache"]
