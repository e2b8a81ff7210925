"""Start the servers before Django reads its settings.

``TEST_DATABASE`` names a function of ``databases`` and ``TEST_REDIS`` one of ``topologies``. What
they yield reaches ``tests.settings``, in this process and its children, through the environment.
"""

import json
import os
from contextlib import ExitStack

import pytest

from . import databases, topologies


@pytest.hookimpl(wrapper=True)
def pytest_load_initial_conftests(early_config):
    servers = ExitStack()
    early_config.add_cleanup(servers.close)
    try:
        start = getattr(databases, os.environ.get("TEST_DATABASE", "sqlite"))
        database = servers.enter_context(start())
    except databases.NotInstalled as reason:
        if os.environ.get("CI"):
            raise
        print(f"Skipped: {reason}.")
        raise SystemExit(0) from None
    start = getattr(topologies, os.environ.get("TEST_REDIS", "single"))
    caches, ports = servers.enter_context(start())
    os.environ["TEST_SERVERS"] = json.dumps(
        {"database": database, "caches": caches, "ports": ports}
    )
    os.environ["DJANGO_SETTINGS_MODULE"] = "tests.settings"
    return (yield)
