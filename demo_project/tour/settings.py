"""The demo's settings, as the tour's two processes run it."""

from ..settings import *  # noqa: F403
from ..settings import MIDDLEWARE, VISTACK_CACHE

MIDDLEWARE = [*MIDDLEWARE, "demo_project.tour.latency.slow_database"]
# The site shares a machine with its own crowd, and a pause for breath is not an outage.
VISTACK_CACHE = {**VISTACK_CACHE, "REDIS_TIMEOUT_MS": 5000, "LOCK_WAIT_MS": 5000}
