"""Store entries that are whole but hold no real code, for tests of the store itself."""

import json
import os
import random
from pathlib import Path

from warmstart.checksum import digest

FIXTURES = Path(__file__).parents[1] / "fixtures"
_SAMPLE = json.loads(next((FIXTURES / "store-1/v1/regions").glob("*.json")).read_bytes())


def add(store, number, size=1000, used=None, **environment):
    """The same number gives the same entry, in any process."""
    manifest = {k: v for k, v in _SAMPLE.items() if k not in ("key", "code_sha256")}
    manifest["environment"] = manifest["environment"] | environment
    entry = store.save(digest(str(number)), manifest, random.Random(number).randbytes(size))
    if used is not None:
        os.utime(entry.path.with_suffix(".bin"), (used, used))
    return entry.path.stem


def files(folder):
    return {
        path.relative_to(folder).as_posix(): path.read_bytes()
        for path in Path(folder).rglob("*")
        if path.is_file()
    }
