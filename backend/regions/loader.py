"""Loads compiled code from the store, or says exactly why no entry will do."""

from contextlib import suppress
from typing import Any

import torch

from ..base.checksum import digest
from ..base.errors import Damaged, Unsupported, is_out_of_memory, summary
from ..base.status import Status
from ..compiler import stored_code
from ..guards.provenance import Provenance
from ..model.settings import misfit
from ..store import prune
from ..store.store import Entry, Store
from ..torchutil import environment
from .request import Request
from .variant import Variant

# The parts of a key, in the order in which a difference is worth telling.
_KEY_PARTS = {
    "structure": "the layers", "weights": "the weights", "inputs": "the inputs",
    "arguments": "the arguments", "fusions": "the fusions",
}  # fmt: skip
_CONTEXT = 60  # characters shown on each side of a difference


class Loader:
    def __init__(self, store: Store, status: Status) -> None:
        self._store, self._status = store, status
        #: By checksum and device. Inductor would hand out the code again, but not its wrappers.
        self._loaded: dict[tuple[str, torch.device], tuple[Any, list[dict[str, Any]]]] = {}

    def find(self, request: Request) -> Variant | None:
        """Otherwise `request.cause` has the reason, if the store has any entry of this key."""
        now = request.environment()
        reasons: list[str] = []
        for entry in self._store.entries(request.key()):
            built = entry.manifest["environment"]
            if difference := environment.first_difference(built, now):
                reasons.insert(0, difference)  # an entry that comes closer says more
                continue
            asked = Provenance.from_fields(entry.manifest).asked
            if difference := misfit(_settings(entry), request.structure.settings, asked):
                reasons.append(difference)
                continue
            try:
                return self.load(entry, request.host.device, request.sizes)
            except Unsupported as error:
                reasons.append(str(error))
        request.cause = reasons[-1] if reasons else request.cause
        return None

    def load(
        self, entry: Entry, device: torch.device, sizes: tuple[int, ...] | None = None
    ) -> Variant:
        """The environment must fit. Without `sizes` it is loaded ahead, and checked when found."""
        manifest = entry.manifest
        provenance = Provenance.from_fields(manifest)
        variant = Variant(provenance, manifest, entry=entry, from_store=True)
        variant.settings = _settings(entry)
        if change := provenance.changed_source():
            raise Unsupported(change)
        if sizes is not None and (change := provenance.changed_state()):
            raise Unsupported(change)
        if sizes is not None and not variant.covers(sizes):
            raise Unsupported("the stored code is not valid for these sizes")
        if loaded := self._loaded.get((manifest["code_sha256"], device)):
            variant.install(*loaded)
        else:
            self._read(variant, entry, device)
        return variant

    def _read(self, variant: Variant, entry: Entry, device: torch.device) -> None:
        try:
            code = entry.read_code()
        except Damaged:
            entry.remove()
            raise
        try:
            self.install(variant, code, device)
        except Exception as error:
            if not is_out_of_memory(error):
                raise Unsupported(f"the stored code did not load ({summary(error)})") from error
            variant.fail("loading its code ran out of memory", retry=True)
            return
        entry.note_use()
        self._status.count({"cache_loads": 1})

    def install(self, variant: Variant, code: bytes, device: torch.device) -> None:
        if (key := (digest(code), device)) not in self._loaded:
            self._loaded[key] = stored_code.load(code, device)
        variant.install(*self._loaded[key])

    def nearest_difference(self, request: Request) -> str:
        """For a key that the store lacks: how the most similar entry differs."""
        wanted, found = request.description(), []
        with suppress(OSError, Damaged):  # another process may be pruning
            for item in prune.listing(self._store):
                if item.block == wanted["block"]:
                    found.append(_differences(self._store.entry(item.id).manifest, wanted))
        nearest = min(filter(None, found), key=len, default=None)
        return nearest[0] if nearest else f"it has no {wanted['block']} at all"


def _settings(entry: Entry) -> dict[str, str]:
    settings = entry.manifest.get("settings")
    return {k: str(v) for k, v in settings.items()} if isinstance(settings, dict) else {}


def _differences(built: dict[str, Any], wanted: dict[str, Any]) -> list[str]:
    if not built.get("digests"):  # it spells values out, which no message may repeat
        return ["an earlier Warmstart built what there is"]
    texts = []
    for part, name in _KEY_PARTS.items():
        old, new = (_lines(manifest.get(part)) for manifest in (built, wanted))
        if len(old) != len(new):
            texts.append(f"{name} differ: built with {len(old)} of them, this has {len(new)}")
        for before, now in zip(old, new, strict=False):
            if before != now:
                same = next((i for i, c in enumerate(before) if now[i : i + 1] != c), len(before))
                shown = slice(max(same - _CONTEXT, 0), same + _CONTEXT)
                texts.append(f"{name} differ: built with {before[shown]}, this is {now[shown]}")
    return texts


def _lines(part: object) -> list[str]:
    return list(map(str, part)) if isinstance(part, list) else [str(part)]
