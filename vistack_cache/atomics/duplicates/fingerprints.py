"""Tell a repeat of a request from another request with the same key."""

import json
from hashlib import sha256
from typing import Any

from django.http import HttpRequest, RawPostDataException


def fingerprint(request: Any) -> str:
    query = request.META.get("QUERY_STRING", "")
    return sha256(json.dumps(query).encode() + _content(request)).hexdigest()


def _content(request: Any) -> bytes:
    is_api = not isinstance(request, HttpRequest)
    is_multipart = request.META.get("CONTENT_TYPE", "").lower().startswith("multipart/form-data")
    if is_multipart and (is_api or request.method == "POST"):
        # Each sending has a boundary of its own, so the raw bodies differ.
        files = {name: list(map(_file, files)) for name, files in request.FILES.lists()}
        return _json([dict(request.POST.lists()), files])
    try:
        return bytes(request.body)
    except RawPostDataException:
        if not is_api:
            raise
        # REST framework's CSRF check has had the stream parsed.
        data = request.data
        return _json(dict(data.lists()) if hasattr(data, "lists") else data)


def _file(upload: Any) -> str:
    content = sha256()
    for chunk in upload.chunks():
        content.update(chunk)
    upload.seek(0)
    return f"{content.hexdigest()} {upload.name}"


def _json(value: object) -> bytes:
    def spell(item: object) -> str:
        return _file(item) if hasattr(item, "chunks") else str(item)

    return json.dumps(value, sort_keys=True, default=spell).encode()
