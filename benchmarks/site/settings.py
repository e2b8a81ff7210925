import json
import os

from django.apps import AppConfig

from demo_project import settings as demo
from demo_project.settings import *  # noqa: F403

LIBRARY = os.environ["BENCH_LIBRARY"]

DEBUG = False
ROOT_URLCONF = "benchmarks.site.views"
DATABASES = {"default": json.loads(os.environ["BENCH_DATABASE"])}
DATABASES["default"]["OPTIONS"]["pool"] = {"min_size": 8}
MIDDLEWARE = [each for each in demo.MIDDLEWARE if each.startswith("django.")]
INSTALLED_APPS = list(demo.INSTALLED_APPS)


class Dormant(AppConfig):
    """The demo's models import our app. Under a peer it must watch nothing."""

    name = "vistack_cache"


if LIBRARY != "vistack_cache":
    INSTALLED_APPS[INSTALLED_APPS.index("vistack_cache")] = f"{__name__}.Dormant"
if LIBRARY == "django-cacheops":
    INSTALLED_APPS.append("cacheops")
    CACHEOPS_REDIS = demo.REDIS_URL
    CACHEOPS = {"videos.*": {"ops": {"get", "fetch"}, "timeout": 600}}
