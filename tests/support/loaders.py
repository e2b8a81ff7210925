import threading
import time

from vistack_cache import trace
from vistack_cache.cache.local import tier
from vistack_cache.cache.runtime import current


class Loader:
    """Counts its calls, and returns or raises each of ``results`` in turn, the last for ever."""

    def __init__(self, *results):
        self.results = list(results)
        self.calls = 0

    def __call__(self):
        self.calls += 1
        result = self.results[min(self.calls, len(self.results)) - 1]
        if isinstance(result, BaseException):
            raise result
        return result


class HeldLoader(Loader):
    """Its first call stops, after it has taken its result, until the test lets it go."""

    def __init__(self, *results):
        super().__init__(*results)
        self.entered = threading.Event()
        self.go = threading.Event()

    def __call__(self):
        first = not self.calls
        try:
            return super().__call__()
        finally:
            if first:
                self.entered.set()
                assert self.go.wait(30)


def origins(function, *args, **kwargs):
    with trace() as answers:
        function(*args, **kwargs)
    return [answer.origin for answer in answers]


def forget_locally():
    tier.retire(["all"])


def advance(monkeypatch, seconds):
    """Move the cache's view of Redis's clock forward. Redis itself keeps the keys."""
    backend = current().backend
    now = backend.now
    monkeypatch.setattr(backend, "now", lambda: now() + seconds)
    forget_locally()


def slowly(value, seconds):
    time.sleep(seconds)
    return value
