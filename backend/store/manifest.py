"""Reads an entry's manifest, and puts it in words. docs/reference.md lists its fields."""

import json
from collections.abc import Mapping
from typing import Any

from ..base.checksum import digest
from ..base.errors import Damaged

FORMAT = 1
NAME_DIGITS = 16
MAX_BYTES = 4 * 2**20
MAX_SHOWN = 200  # characters of any text of a manifest

_FIELDS = {
    "key": str, "code_sha256": str, "block": str, "weights": list, "environment": dict,
    "sources": dict, "globals": dict, "guards": dict, "size_arguments": list, "mutated": list,
    "output": list,
}  # fmt: skip


def entry_name(key: str, raw: bytes) -> str:
    """The name holds the manifest's own checksum, so an altered guard cannot go unnoticed."""
    return f"{key[:NAME_DIGITS]}-{digest(raw)[:NAME_DIGITS]}"


def serialise(manifest: dict[str, Any]) -> bytes:
    return json.dumps(manifest, indent=1).encode()


def parse(name: str, raw: bytes) -> dict[str, Any]:
    """Raises `Damaged` unless `raw` is the whole manifest of the entry called `name`."""
    if len(raw) > MAX_BYTES or name != entry_name(name, raw):
        raise Damaged("its manifest was altered or cut off")
    try:
        manifest = json.loads(raw)
    except (ValueError, RecursionError):
        manifest = None
    if not isinstance(manifest, dict) or manifest.get("format") != FORMAT:
        raise Damaged(f"its manifest is not one of format {FORMAT}")
    for field, kind in _FIELDS.items():
        if not isinstance(value := manifest.get(field), kind):
            raise Damaged(f"its manifest has no valid {field}")
        if isinstance(value, dict) and not set(map(type, value.values())) <= {str}:
            raise Damaged(f"its manifest has no valid {field}")
    if manifest["guards"].keys() != {"trace", "compiler"} or not manifest["key"].startswith(
        name[:NAME_DIGITS]
    ):
        raise Damaged("its manifest has no valid key or guards")
    return manifest


def title(manifest: dict[str, Any]) -> str:
    """Entries from before families were recorded go by their block."""
    family, weights = manifest.get("family"), manifest["weights"]
    family = family if isinstance(family, str) else manifest["block"]
    return cache_name(family, str(weights[0]) if weights else "", manifest["environment"])


def cache_name(family: str, dtype: str, environment: Mapping[str, str]) -> str:
    precision = dtype.partition(" ")[0].removeprefix("torch.")
    device = environment.get("GPU", "CPU").partition(" (")[0]
    return shown(", ".join(filter(None, (family, precision, device))))


def shown(text: str) -> str:
    return text if len(text) <= MAX_SHOWN else f"{text[: MAX_SHOWN - 3]}..."
