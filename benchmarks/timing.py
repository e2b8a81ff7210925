"""Turn a call into a trial: a function that times one round and returns seconds per call."""

import asyncio
from collections.abc import Awaitable, Callable
from itertools import repeat
from time import perf_counter

Trial = Callable[[], float]

ROUND = 0.05  # Seconds. Short rounds, so that a disturbance meets every contender alike.

_runner = asyncio.Runner()


def repeated(call: Callable[[], object]) -> Trial:
    def time(count: int) -> float:
        started = perf_counter()
        for _ in repeat(None, count):
            call()
        return perf_counter() - started

    return _calibrated(time)


def awaited(call: Callable[[], Awaitable[object]]) -> Trial:
    async def time(count: int) -> float:
        started = perf_counter()
        for _ in repeat(None, count):
            await call()
        return perf_counter() - started

    return _calibrated(lambda count: _runner.run(time(count)))


def prepared(prepare: Callable[[], object], call: Callable[[], object]) -> Trial:
    """Only ``call`` is timed."""

    def time(count: int) -> float:
        total = 0.0
        for _ in range(count):
            prepare()
            started = perf_counter()
            call()
            total += perf_counter() - started
        return total

    return _calibrated(time)


def once(call: Callable[[], object], units: int = 1) -> Trial:
    def trial() -> float:
        started = perf_counter()
        call()
        return (perf_counter() - started) / units

    return trial


def _calibrated(time: Callable[[int], float]) -> Trial:
    time(2)
    count = 1
    while (spent := time(count)) < ROUND / 10:
        count *= 4
    count = max(round(count * ROUND / spent), 1)
    return lambda: time(count) / count
