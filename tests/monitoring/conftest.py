import pytest

from vistack_cache.cache.runtime import current


@pytest.fixture
def backend():
    return current().backend


@pytest.fixture
def dead(server):
    """A Redis that was never reached."""
    server.kill()
    return server
