"""What versions are called.

A name is ``wide`` or ``wide:detail``. Deleting one always deletes its wide name too, so the wide
version tells whether anything at all under it has changed.

=====================  ==========================================================
``all``                every entry and filter
``k:<key>``            a helper's key, or a tag
``t/<table>``          any write to the table
``t/<table>:*``        every row and list of the table
``t/<table>:7``        one row
``t/<table>:fk=3``     the rows with this foreign key; ``fk=*`` is every such list
``b/<filter>``         a Bloom filter
=====================  ==========================================================
"""

import re
from hashlib import blake2b

NAMESPACE = "all"

_MOST_VERSIONS = 2000
_MOST_VERSIONS_PER_BATCH = 20_000

_is_plain = re.compile(r"[\w:.,/=-]{0,120}", re.ASCII).fullmatch


def digest(text: str) -> str:
    return blake2b(text.encode(errors="surrogatepass"), digest_size=16).hexdigest()


def safe(text: str) -> str:
    """``text`` where it is short and harmless, so that keys stay readable, and else its digest."""
    return text if _is_plain(text) else "#" + digest(text)


def tag(key: str) -> str:
    return "k:" + safe(key)


def table(name: str) -> str:
    return "t/" + _without_detail(name)


def bloom(name: str) -> str:
    return "b/" + _without_detail(name)


def every_row(table: str) -> str:
    return table + ":*"


def wide(name: str) -> str:
    return name.partition(":")[0]


def few_enough(versions: list[str], keys: int) -> list[str]:
    """The versions, or their wide names where each of so many entries cannot carry them all."""
    count = len(versions)
    if count > _MOST_VERSIONS or (count > 20 and count * keys > _MOST_VERSIONS_PER_BATCH):
        return list(set(map(wide, versions)))
    return versions


def is_table(name: str) -> bool:
    return name.startswith("t/")


def _without_detail(text: str) -> str:
    return "#" + digest(text) if ":" in text else safe(text)
