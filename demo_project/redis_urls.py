"""Where the demo's Redis is. Nothing here connects to it."""

import hashlib
import os
import tempfile
from pathlib import Path
from urllib.parse import parse_qsl, quote, urlencode, urlsplit

from django.core.exceptions import ImproperlyConfigured

_LONGEST_SOCKET_PATH = 100


def private_socket(data_dir: Path) -> Path:
    """Where the server that ``runserver`` starts listens.

    A socket beside the database, not a port: a command in a second terminal finds it without being
    told, and when the demo is not running it cannot reach somebody else's Redis instead.
    """
    path = data_dir / "redis.sock"
    if len(os.fsencode(path)) <= _LONGEST_SOCKET_PATH:
        return path
    digest = hashlib.sha256(os.fsencode(path)).hexdigest()[:16]
    return Path(os.environ.get("XDG_RUNTIME_DIR") or tempfile.gettempdir(), f"vistack-{digest}")


def socket_url(path: Path) -> str:
    return f"unix://{quote(str(path))}"


def next_database(url: str) -> str:
    """The same server's database with the next number."""
    parts = urlsplit(url)
    query = dict(parse_qsl(parts.query))
    in_path = "" if parts.scheme == "unix" else parts.path.strip("/")
    number = query.get("db") or in_path or "0"
    if parts.scheme not in {"redis", "rediss", "unix"} or not number.isdecimal():
        raise ImproperlyConfigured("REDIS_URL must look like redis://HOST:PORT/0.")
    query["db"] = str(int(number) + 1)
    path = parts.path if parts.scheme == "unix" else ""
    return f"{parts.scheme}://{parts.netloc}{path}?{urlencode(query)}"
