"""Orders the compile of a block's call, and saves what comes of it."""

from collections import Counter
from collections.abc import Callable, Hashable
from functools import partial
from typing import Any

from ..base.errors import NoCode, Unsupported, is_out_of_memory, summary
from ..base.status import Status
from ..compiler.queue import Cancelled, CompileFailed, CompileQueue, Job
from ..compiler.trace_input import TraceInput
from ..guards.provenance import Provenance
from ..store import prune
from ..store.store import Entry, Store
from ..torchutil import precision, toolchain
from .request import Request
from .variant import Stage, Variant

# A value that changes on every call would otherwise compile on every call.
MAX_VARIANTS = 8
_MAX_CRASHES = 3
_ANY_SIZE = {"guards": {"trace": "True", "compiler": "True"}, "size_arguments": []}


class Builder:
    def __init__(self, store: Store, queue: CompileQueue, status: Status) -> None:
        self._store, self._queue, self._status = store, queue, status
        self._compiled: Counter[Hashable] = Counter()
        self._attempts: Counter[Hashable] = Counter()  # since the last one that succeeded
        #: Kinds of call whose code or settings are different outside a run.
        self._only_in_step: set[Hashable] = set()

    def order(self, request: Request, siblings: list[Variant]) -> Variant:
        """A variant whose job is in the queue. In the background it is not even traced yet."""
        kind, run = request.kind, request.run
        if lack := toolchain.missing(request.host.device):
            return Variant(Provenance({}, {}), _ANY_SIZE, stage=Stage.FAILED, problem=lack)
        if self._queue.cancels != run.cancels:
            raise NoCode(str(Cancelled()), for_now=True)
        if max(self._compiled[kind], run.traces[kind]) >= MAX_VARIANTS:
            raise NoCode(f"it needed over {MAX_VARIANTS} variants, since a value keeps changing")
        if siblings:
            changed = siblings[-1].provenance.changed_state()
            request.cause = changed or "the code so far is not valid for these sizes"
            if changed and siblings[-1].stage is not Stage.READY:
                self._only_in_step.add(kind)
        run.traces[kind] += 1
        self._attempts[kind] += 1

        variant = Variant(Provenance({}, {}))
        classes, flags = request.classes, request.flags
        try:
            source = request.trace_input()
        except Exception as error:  # its attributes can be any Python at all
            variant.fail(f"tracing failed ({summary(error)})")
            return variant
        manifest = {**request.description(), "environment": request.environment()}
        if request.host.family:
            manifest["family"] = request.host.family

        def prepare() -> dict[str, Any]:
            if classes.changed() or precision.flags() != flags:
                self._only_in_step.add(kind)
                raise CompileFailed("its code or settings changed after the run", passing=True)
            return self._trace(source, variant, manifest)

        note = partial(self._status.note_compile, request.label, request.cause, model=run.model)
        finish = partial(self._finish, variant, request.key(), kind, note)
        job = variant.job = Job(request.host, prepare, finish)
        job.may_crash = self._attempts[kind] < _MAX_CRASHES
        job.result.add_done_callback(partial(self._tell, job, request.label))
        self._queue.submit(job)
        if run.options.background and kind in self._only_in_step:
            self._queue.prepare(job)
        return variant

    def _tell(self, job: Job, label: str, _: object) -> None:
        """A run that waits reports a failure itself. Otherwise nothing would until the next one."""
        if type(job.failure) is CompileFailed and not job.urgent:
            self._status.say_once(f"{label} has no compiled code: {job.failure}.")

    def _trace(
        self, source: TraceInput, variant: Variant, manifest: dict[str, Any]
    ) -> dict[str, Any]:
        from ..compiler.trace import trace

        self._status.count({"traces": 1})
        recorder, reason = source.recorder, None
        try:
            traced = trace(source)
        except Exception as error:
            reason = next(iter(recorder.refusals), summary(error))
            if not recorder.refusals and not isinstance(error, Unsupported):
                # It may be the input's fault, as with another model's text encoder.
                reason, variant.failed_for = f"tracing failed ({reason})", source.call.sizes()
            variant.retry = is_out_of_memory(error)
        provenance = variant.provenance = recorder.provenance()
        if reason is not None:
            raise Unsupported(reason)
        variant.manifest = manifest | {
            "sources": provenance.sources,
            "globals": provenance.reads,
            "attributes": sorted(provenance.names),
            "digests": True,
            "guards": {"trace": traced.guards, "compiler": "True"},
            "size_arguments": traced.size_arguments,
            "mutated": traced.mutated,
            "output": traced.output,
        }
        return traced.job | {"kernel_folder": str(self._store.kernel_folder)}

    def _finish(
        self, variant: Variant, key: str, kind: Hashable, note: Callable[[float], None],
        code: bytes, guards: str, seconds: float,
    ) -> tuple[dict[str, Any], bytes, Entry | None]:  # fmt: skip
        traced = variant.manifest or {}
        manifest = traced | {"guards": traced["guards"] | {"compiler": guards}}
        entry = self._save(key, manifest, code)
        self._compiled[kind] += 1
        del self._attempts[kind]
        note(seconds)
        return manifest, code, entry

    def _save(self, key: str, manifest: dict[str, Any], code: bytes) -> Entry | None:
        try:
            entry = self._store.save(key, manifest, code)
        except OSError as error:
            self._status.say_once(
                f"compiled code could not be saved in {self._store.root} ({error.strerror}), so it "
                "will be compiled again after a restart. WARMSTART_CACHE_DIR picks another folder."
            )
            return None
        try:
            prune.evict(self._store, prune.limit(), spare=[entry.path.stem])
        except (OSError, ValueError) as error:
            self._status.say_once(f"nothing is removed from the store: {error}.")
        return entry
