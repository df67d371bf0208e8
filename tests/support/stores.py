"""Store entries that are whole but hold no real code, for tests of the store itself."""

import json
import os
import random
from pathlib import Path

from warmstart.base.checksum import digest
from warmstart.store.store import save_kernel_file

FIXTURES = Path(__file__).parents[1] / "fixtures"
_SAMPLE = json.loads(next((FIXTURES / "store-1/v1/regions").glob("*.json")).read_bytes())


def add(store, number, size=1000, used=None, **environment):
    """The same number gives the same entry, in any process."""
    fields = {"digests": True, "environment": _SAMPLE["environment"] | environment}
    entry = save(store, number, random.Random(number).randbytes(size), **fields)
    if used is not None:
        os.utime(entry.path.with_suffix(".bin"), (used, used))
    return entry.path.stem


def save(store, number, code=b"code", **fields):
    """Unless `fields` say otherwise, its manifest spells out values, as those of 0.1.0 do."""
    manifest = {k: v for k, v in _SAMPLE.items() if k not in ("key", "code_sha256")}
    return store.save(digest(str(number)), manifest | fields, code)


def add_kernel(store, number, size=1000, used=None):
    path = save_kernel_file(store.kernel_folder, f"{number}.cubin", bytes(size))
    if used is not None:
        os.utime(path, (used, used))
    return path.name


def files(folder):
    return {
        path.relative_to(folder).as_posix(): path.read_bytes()
        for path in Path(folder).rglob("*")
        if path.is_file()
    }
