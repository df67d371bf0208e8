"""The one checksum of keys, sources and stored files."""

import hashlib


def digest(data: str | bytes) -> str:
    raw = data.encode("utf-8", "backslashreplace") if isinstance(data, str) else data
    return hashlib.sha256(raw).hexdigest()
