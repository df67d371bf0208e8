"""The time to list a store of 1,000 entries, beside that of only reading their manifests."""

import tempfile
import timeit
from pathlib import Path

import support

support.load_plugin()

from support import stores  # noqa: E402
from warmstart.store import prune  # noqa: E402
from warmstart.store.store import Store  # noqa: E402

with tempfile.TemporaryDirectory() as folder:
    store = Store(Path(folder))
    for number in range(1000):
        stores.add(store, number, padding="x" * 7000)  # as long as a real manifest

    def read():
        return [path.read_bytes() for path in store.regions.glob("*.json")]

    for name, work in (("reading", read), ("listing", lambda: prune.listing(store))):
        print(f"{name}: {min(timeit.repeat(work, number=1, repeat=5)):.3f} s")
