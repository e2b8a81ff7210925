"""Run the Python examples of one page of the manual, in order, in a project of their own.

Usage: ``python -m tests.support.examples PAGE REDIS_PORT``

Blocks share one namespace, and each model gets its table when its block ends. A block that sets
``CACHES`` or ``VISTACK_CACHE`` must pass the system checks, and ``VISTACK_CACHE`` then stays in
force. A comment that begins ``.. hidden`` holds code that runs but that readers do not see.
"""

import re
import sys
import tempfile
import textwrap
import types
from pathlib import Path

import django
from django.conf import settings

from .topologies import alias

MODULE = "tests.support.example"
BLOCK = re.compile(
    r"^( *)\.\. (?:code-block:: python|hidden)\n(?:\1 +:.*\n)*((?:\n|\1 +.*\n)+)", re.MULTILINE
)


def blocks_of(page):
    text = Path(page).read_text()
    for match in BLOCK.finditer(text):
        # Padded, so that a traceback gives the line of the page.
        yield "\n" * text.count("\n", 0, match.start(2)) + textwrap.dedent(match[2])


def run(page, port, folder):
    settings.configure(
        ALLOWED_HOSTS=["testserver"],
        CACHES={
            "default": alias(f"redis://127.0.0.1:{port}/0"),
            "state": alias(f"redis://127.0.0.1:{port}/1"),
        },
        DATABASES={"default": {"ENGINE": "django.db.backends.sqlite3", "NAME": f"{folder}/db"}},
        DEFAULT_AUTO_FIELD="django.db.models.BigAutoField",
        INSTALLED_APPS=[
            "django.contrib.auth",
            "django.contrib.contenttypes",
            "django.contrib.sessions",
            "vistack_cache",
            "tests.support",
        ],
        MIDDLEWARE=[
            "django.contrib.sessions.middleware.SessionMiddleware",
            "django.contrib.auth.middleware.AuthenticationMiddleware",
        ],
        ROOT_URLCONF=MODULE,
        SECRET_KEY="only for examples",
        VISTACK_CACHE={"REDIS_TIMEOUT_MS": 5000},
    )
    django.setup()
    from django.apps import apps
    from django.core.management import call_command
    from django.db import connection
    from django.test import override_settings

    call_command("migrate", verbosity=0)
    sys.modules[MODULE] = module = types.ModuleType(MODULE)
    module.urlpatterns = []
    created = set()
    for block in blocks_of(page):
        exec(compile(block, page, "exec"), vars(module))
        with connection.schema_editor() as editor:
            for model in apps.get_app_config("support").get_models():
                if model not in created:
                    created.add(model)
                    editor.create_model(model)
        given = {
            name: vars(module).pop(name)
            for name in ("CACHES", "VISTACK_CACHE")
            if name in vars(module)
        }
        if given:
            with override_settings(**given):
                call_command("check", tags=["caches"], fail_level="ERROR")
            if "CACHES" not in given:
                override_settings(
                    VISTACK_CACHE=settings.VISTACK_CACHE | given["VISTACK_CACHE"]
                ).enable()
    connection.close()


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as folder:
        run(*sys.argv[1:], folder)
