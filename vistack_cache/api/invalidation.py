"""Telling the cache about changes that it cannot see for itself."""

from collections.abc import Sequence

from ..cache.arguments import check_batch
from ..cache.changes import Changes
from ..cache.named_filters import NamedFilter, member_tag, member_text
from ..orm.dependencies import Dependency, changes_for
from ..orm.watcher import invalidate_after_commit
from ..store import Op, arun, run


def invalidate(*targets: Dependency) -> None:
    """Drop keys, tags, instances, ``(Model, pk)`` rows or models, and all that depends on them.

    Inside a transaction it takes effect when the transaction ends.
    """
    run(_invalidate(targets))


async def ainvalidate(*targets: Dependency) -> None:
    await arun(_invalidate(targets))


def bloom_add(name: str, *members: object) -> None:
    """Add members to a filter of ``BLOOM_FILTERS``, after the write that creates them."""
    run(_bloom_add(name, members))


async def abloom_add(name: str, *members: object) -> None:
    await arun(_bloom_add(name, members))


def _invalidate(targets: Sequence[Dependency]) -> Op[None]:
    return invalidate_after_commit(changes_for(check_batch(targets, "invalidate()")))


def _bloom_add(name: str, members: Sequence[object]) -> Op[None]:
    sieve = NamedFilter(name)
    texts = [member_text(member) for member in check_batch(members, "bloom_add()")]
    changes = Changes(member_tag(name, text) for text in texts)
    changes.add(sieve.name, texts)
    return invalidate_after_commit(changes)
