"""Who sent a request."""

import re
from ipaddress import IPv6Address, IPv6Network, ip_address
from typing import Any

from django.core.exceptions import ImproperlyConfigured
from django.db.models import Model

from ..conf import config

_with_port = re.compile(r"\[(.+)\](?::\d+)?|([\d.]+):\d+").fullmatch


def user_of(request: Any) -> str | None:
    """The authenticated user. It may query the database."""
    user = getattr(request, "user", None)
    if user is None or not user.is_authenticated:
        return None
    # An API's authentication may yield rows of several tables, and objects that are no rows.
    kind = user._meta.db_table if isinstance(user, Model) else ""
    pk = getattr(user, "pk", None)
    return f"user:{kind}:{user.get_username() if pk is None else pk}"


def address_of(request: Any) -> str:
    """The client's address, or for IPv6 its /64, since one subscriber has all of that."""
    address = request.META.get("REMOTE_ADDR") or ""
    proxies = config().TRUSTED_PROXIES
    if proxies and (forwarded := request.META.get("HTTP_X_FORWARDED_FOR", "").strip()):
        # Each proxy appends its peer. Whatever stands further left is the client's own claim.
        address = forwarded.rsplit(",", proxies)[-proxies:][0].strip() or "unknown"
    if not address:
        raise ImproperlyConfigured(
            "The request has no address, as happens behind a Unix socket. Have the proxy send "
            "X-Forwarded-For, and set VISTACK_CACHE['TRUSTED_PROXIES'] to the number of proxies."
        )
    if match := _with_port(address):
        address = match[1] or match[2]
    try:
        parsed = ip_address(address)
    except ValueError:
        return "ip:unknown"
    if isinstance(parsed, IPv6Address):
        return f"ip:{parsed.ipv4_mapped or IPv6Network((int(parsed), 64), strict=False)}"
    return f"ip:{parsed}"
