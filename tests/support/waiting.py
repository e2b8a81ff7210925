import time
from concurrent.futures import ThreadPoolExecutor
from threading import Barrier

from django.db import connections


def eventually(condition, timeout=15):
    """Wait for something that a background thread or a clock brings about, and return it."""
    deadline = time.monotonic() + timeout
    while not (result := condition()):
        assert time.monotonic() < deadline, "The condition never held."
        time.sleep(0.01)
    return result


def in_thread(function, *args):
    """Start ``function`` on a thread with database connections of its own. Returns a future."""

    def work():
        try:
            return function(*args)
        finally:
            connections.close_all()

    pool = ThreadPoolExecutor(1)
    future = pool.submit(work)
    pool.shutdown(wait=False)
    return future


def together(count, function, barrier=None):
    """The results of ``count`` threads that call ``function`` at the same moment."""
    barrier = barrier or Barrier(count)

    def work():
        barrier.wait(60)
        return function()

    return [future.result(60) for future in [in_thread(work) for _ in range(count)]]
