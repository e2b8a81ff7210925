"""What the processes do.

Each row has one writer, which counts its ``plays`` upwards and, once a write has returned, notes
the number in shared memory. A reader looks there first, so it knows the least that it may get.
"""

import asyncio
import logging
import os
import traceback
from collections import Counter
from dataclasses import dataclass, field
from random import Random
from time import monotonic, sleep
from uuid import UUID

from django.conf import settings
from django.db import connection, transaction
from django.test import override_settings

from tests.support.waiting import in_thread
from tests.testapp.models import Token, Video
from vistack_cache import cached_get_or_load, signals
from vistack_cache.cache import stats

from .judge import Suspect, Window, Write
from .ledger import ROWS, WRITERS

# Writes race with fills on the hot rows. On the others, a lost invalidation stays to be seen.
HOT_ROWS = ROWS[:8]
ORIGINS = ["local_hits", "redis_hits", "shared_hits", "bloom_refusals", "misses"]


@dataclass
class History:
    counts: Counter = field(default_factory=Counter)
    writes: dict = field(default_factory=dict)
    suspects: list = field(default_factory=list)
    exceptions: list = field(default_factory=list)
    outages: list = field(default_factory=list)

    def merge(self, other):
        self.counts.update(other.counts)
        self.writes |= other.writes
        self.suspects += other.suspects
        self.exceptions += other.exceptions
        self.outages += other.outages


def create_rows():
    Video.objects.bulk_create(Video(pk=pk, slug=f"v{pk}") for pk in ROWS)


def token_id(writer, number):
    return UUID(int=writer << 64 | number)


class Reader:
    def __init__(self, ledger, seed):
        self.ledger = ledger
        self.random = Random(seed)
        self.history = History()
        self.mix = [
            *[self.get] * 60,
            *[self.get_by_slug] * 10,
            *[self.in_bulk] * 5,
            *[self.declared] * 10,
            *[self.nested] * 5,
            self.discovered,
            *[self.token] * 9,
        ]

    def work(self):
        while self.ledger.running.value:
            try:
                self.step()
            except Exception:
                self.history.exceptions.append(traceback.format_exc())
        return self.history

    def step(self):
        self.random.choice(self.mix)(self.pick())

    def pick(self):
        return self.random.choice(HOT_ROWS if self.random.random() < 0.5 else ROWS)

    def get(self, pk):
        self.check("get", [pk], lambda: {pk: Video.cached.get(pk=pk).plays})

    def get_by_slug(self, pk):
        self.check("get by slug", [pk], lambda: {pk: Video.cached.get(slug=f"v{pk}").plays})

    def in_bulk(self, pk):
        pks = [pk, self.pick(), self.pick()]
        rows = Video.cached.in_bulk
        self.check("in_bulk", pks, lambda: {pk: row.plays for pk, row in rows(pks).items()})

    def declared(self, pk):
        self.helper("declared", pk, lambda: Video.objects.get(pk=pk), depends_on=[(Video, pk)])

    def discovered(self, pk):
        self.helper("discovered", pk, lambda: Video.objects.get(pk=pk))

    def nested(self, pk):
        self.helper("nested", pk, lambda: Video.cached.get(pk=pk))

    def helper(self, name, pk, row, **options):
        def load():
            plays = row().plays
            sleep(0.001)  # Room for a write between the query and the fill.
            return plays

        self.check(name, [pk], lambda: {pk: cached_get_or_load(f"{name}:{pk}", load, **options)})

    def token(self, _):
        writer = self.random.randrange(WRITERS)
        inserted = self.ledger.tokens[writer]
        # The newest, and those about to be inserted, whose absence is then on record.
        number = max(inserted + self.random.randrange(-20, 3), 0)
        began_at = monotonic()
        found = Token.cached.in_bulk([token_id(writer, number)])
        self.history.counts["reads"] += 1
        if number < inserted and not found:
            self.suspect("in_bulk", f"token {writer}/{number}", None, 0, began_at)

    def check(self, call, pks, read):
        floors = {pk: self.ledger.plays[pk] for pk in pks}
        began_at = monotonic()
        try:
            answers = read()
        except Video.DoesNotExist:
            answers = {}
        self.compare(call, floors, answers, began_at)

    def compare(self, call, floors, answers, began_at):
        self.history.counts["reads"] += 1
        for pk, floor in floors.items():
            got = answers.get(pk)
            if got is None or got < floor:
                self.suspect(call, f"video {pk}", got, floor, began_at)

    def suspect(self, *details):
        self.history.suspects.append(Suspect(os.getpid(), *details))


class BusyReader(Reader):
    """Reads the hot rows so often that a late notice could not slip between two reads."""

    def step(self):
        self.get(self.random.choice(HOT_ROWS))


class AsyncReader(Reader):
    def step(self):
        async def crowd():
            await asyncio.gather(*(self.read_on() for _ in range(4)))

        asyncio.run(crowd())

    async def read_on(self):
        while self.ledger.running.value:
            pk = self.pick()
            floors, began_at = {pk: self.ledger.plays[pk]}, monotonic()
            self.compare("aget", floors, {pk: (await Video.cached.aget(pk=pk)).plays}, began_at)
            await asyncio.sleep(0)


class Writer(Reader):
    def __init__(self, ledger, seed, number):
        super().__init__(ledger, seed)
        self.number = number
        self.ways = [self.save, self.update, self.bulk_update, self.raw, self.atomic]

    def step(self):
        pk = self.pick()
        if pk % WRITERS != self.number:
            return
        chance = self.random.random()
        if chance < 0.1:
            self.insert_token()
        elif chance < 0.15:
            self.roll_back(pk)
        else:
            plays = self.ledger.plays[pk] + 1
            self.random.choice(self.ways)(pk, plays)
            self.record(f"video {pk}", plays)
            self.ledger.plays[pk] = plays
        self.history.counts["writes"] += 1
        self.get(pk)
        sleep(0.002)

    def record(self, subject, version):
        self.history.writes[subject, version] = Write(os.getpid(), monotonic())

    def save(self, pk, plays):
        Video(pk=pk, slug=f"v{pk}", plays=plays).save()

    def update(self, pk, plays):
        Video.objects.filter(pk=pk).update(plays=plays)

    def bulk_update(self, pk, plays):
        Video.objects.bulk_update([Video(pk=pk, plays=plays)], ["plays"])

    def raw(self, pk, plays):
        with connection.cursor() as cursor:
            cursor.execute("UPDATE testapp_video SET plays = %s WHERE id = %s", [plays, pk])

    def atomic(self, pk, plays):
        with transaction.atomic():
            self.update(pk, -1)
            Video.cached.get(pk=pk)
            self.update(pk, plays)

    def roll_back(self, pk):
        with transaction.atomic():
            self.update(pk, -1)
            Video.cached.get(pk=pk)
            transaction.set_rollback(True)

    def insert_token(self):
        number = self.ledger.tokens[self.number]
        Token.objects.create(pk=token_id(self.number, number))
        self.record(f"token {self.number}/{number}", 0)
        self.ledger.tokens[self.number] = number + 1


#: When this process took each server to be down.
_down_since = {}
_outages = []


def prepare(ledger, keys):
    """Run once in each process, before it first uses the cache."""
    override_settings(VISTACK_CACHE=settings.VISTACK_CACHE | keys).enable()
    logging.getLogger("vistack_cache").setLevel(logging.ERROR)
    signals.redis_down.connect(_note_down)
    signals.redis_up.connect(_note_up)
    Video.cached.get(pk=ROWS[0])


def _note_down(server, **kwargs):
    _down_since[server] = monotonic()


def _note_up(server, **kwargs):
    _outages.append(Window(_down_since.pop(server), monotonic()))


def work(ledger, roles):
    """Play each ``(class, *arguments)`` on a thread, until the ledger says to stop."""
    history = History()
    for future in [in_thread(kind(ledger, *arguments).work) for kind, *arguments in roles]:
        history.merge(future.result())
    while _outages:
        history.outages.append(_outages.pop())
    return history


def origins(ledger):
    families = list(stats.families().values())
    return {name: sum(getattr(counts, name) for counts in families) for name in ORIGINS}
