"""Keep a project's tests out of its development cache, and parallel workers out of each other's."""

from secrets import token_hex

from django.core import mail
from django.db import connections

from .names import digest

_salt = token_hex(8)


def under_test() -> bool:
    # setup_test_environment() adds the outbox, under Django's runner and under pytest-django.
    return hasattr(mail, "outbox")


def partition() -> str:
    """Part of every Redis key under tests. Forked workers differ in their databases' names."""
    if not under_test():
        return ""
    databases = [str(connections[alias].settings_dict["NAME"]) for alias in connections]
    return "-test-" + digest(repr([_salt, databases]))[:12]


def move_on() -> None:
    """Leave behind all that tests have cached so far, in any Redis, reachable or not."""
    global _salt
    _salt = token_hex(8)
