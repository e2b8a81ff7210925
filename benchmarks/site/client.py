"""Send a local server a fixed run of requests, and check every title that it returns."""

import asyncio
import json
import re
from collections import defaultdict
from collections.abc import Iterator
from dataclasses import dataclass, field
from itertools import accumulate, islice
from random import Random
from statistics import quantiles
from time import perf_counter, time_ns

VIDEOS = 1000
CONNECTIONS = 8
REQUESTS = 4000
WRITES, UNKNOWN = 0.05, 0.05

_PKS = range(1, VIDEOS + 1)
_ZIPF = list(accumulate(1 / rank for rank in _PKS))


@dataclass
class Tally:
    latencies: list[float] = field(default_factory=list)
    queries: int = 0
    stale: int = 0
    seconds: float = 0

    @property
    def rate(self) -> float:
        return len(self.latencies) / self.seconds

    @property
    def p99(self) -> float:
        return quantiles(self.latencies, n=100)[-1]


class Visitors:
    def __init__(self, port: int, seed: int) -> None:
        self.port = port
        self.random = Random(seed)
        self.tally = Tally()
        #: For each video, when each edit was acknowledged and the title that it set.
        self.edits: dict[int, list[tuple[float, str]]] = defaultdict(list)
        self.editing: set[int] = set()

    def traffic(self, requests: int) -> Iterator[tuple[int, bool]]:
        """Which video each request is for, and whether it edits it."""
        for pk in self.random.choices(_PKS, cum_weights=_ZIPF, k=requests):
            luck = self.random.random()
            yield self.random.randrange(10**8, 10**9) if luck > 1 - UNKNOWN else pk, luck < WRITES

    async def crowd(self, requests: Iterator[tuple[int, bool]]) -> Tally:
        self.tally = Tally()
        started = perf_counter()
        await asyncio.gather(*(self.visitor(requests) for _ in range(CONNECTIONS)))
        self.tally.seconds = perf_counter() - started
        return self.tally

    async def visitor(self, requests: Iterator[tuple[int, bool]]) -> None:
        # New connections now and then, or one worker might keep most of them by chance.
        while visit := list(islice(requests, 20)):
            reader, writer = await asyncio.open_connection("127.0.0.1", self.port)
            for pk, edits in visit:
                await self.request(reader, writer, pk, edits)
            writer.close()

    async def request(
        self, reader: asyncio.StreamReader, writer: asyncio.StreamWriter, pk: int, edits: bool
    ) -> None:
        sent = perf_counter()
        # One edit of a video at a time, so that their order is known. Later titles sort later.
        if edits and pk not in self.editing:
            title = f"~{time_ns()}"
            self.editing.add(pk)
            page = await _exchange(reader, writer, f"POST /{pk}?title={title}")
            self.edits[pk].append((perf_counter(), title))
            self.editing.remove(pk)
        else:
            page = await _exchange(reader, writer, f"GET /{pk}")
        self.tally.latencies.append(perf_counter() - sent)
        self.tally.queries += page["queries"]
        missing = pk <= VIDEOS and not page["videos"]
        self.tally.stale += missing or any(self.is_stale(*row[:2], sent) for row in page["videos"])

    def is_stale(self, pk: int, title: str, sent: float) -> bool:
        return title < next((new for done, new in reversed(self.edits[pk]) if done < sent), "")


async def _exchange(reader: asyncio.StreamReader, writer: asyncio.StreamWriter, line: str) -> dict:
    writer.write(f"{line} HTTP/1.1\r\nHost: 127.0.0.1\r\nContent-Length: 0\r\n\r\n".encode())
    head = await reader.readuntil(b"\r\n\r\n")
    if not head.startswith(b"HTTP/1.1 200"):
        raise RuntimeError(f"{line} failed: {head.decode()}")
    return json.loads(
        await reader.readexactly(int(re.search(rb"(?i)content-length: (\d+)", head)[1]))
    )


async def _wait_for(port: int) -> None:
    while True:
        try:
            reader, writer = await asyncio.open_connection("127.0.0.1", port)
        except OSError:
            await asyncio.sleep(0.1)
        else:
            await _exchange(reader, writer, "GET /1")
            writer.close()
            await asyncio.sleep(1)  # For the other worker, or the first would get every connection.
            return


async def load(port: int, seed: int) -> tuple[Tally, Tally]:
    """A first visit to every video, with the cache empty, and then ordinary traffic."""
    async with asyncio.timeout(180):
        await _wait_for(port)
        visitors = Visitors(port, seed)
        cold = await visitors.crowd((pk, False) for pk in _PKS)
        return cold, await visitors.crowd(visitors.traffic(REQUESTS))
