"""Finds the compiled code for a block's call: in memory, in the store, or by compiling it."""

import time
from collections import Counter
from collections.abc import Hashable, Sequence
from concurrent.futures import wait
from typing import Any

from torch import Tensor

from . import callouts, checks, fingerprint, memory, toolchain, upkeep
from .compile_queue import CompileFailed, CompileQueue, Job
from .errors import Damaged, Unsupported, is_out_of_memory, summary
from .provenance import Provenance, Recorder
from .request import Replay, Request
from .signature import Call
from .status import Status
from .store import Entry, Store
from .variant import Variant

# A value that changes on every call would otherwise compile on every call.
MAX_VARIANTS = 8


class NoCode(Unsupported):
    """There is no compiled code, though nothing is wrong with the block itself."""

    def __init__(self, reason: str, *, for_now: bool = False) -> None:
        super().__init__(reason)
        self.for_now = for_now


class Regions:
    """All compiled code of a process. It holds no weights and no modules."""

    def __init__(self, store: Store, queue: CompileQueue, status: Status) -> None:
        self._store, self._queue, self._status = store, queue, status
        self._variants: dict[Hashable, list[Variant]] = {}
        self._compiled: Counter[Hashable] = Counter()

    def run(self, request: Request, replay: Replay | None = None) -> tuple[Any, Provenance]:
        """The block's result, and what it depends on. `Unsupported` leaves the inputs untouched."""
        if request.run.diverged and (reason := request.run.diverged.get(request.signature)):
            raise callouts.Diverged(reason)
        variants = self._variants.get(request.signature, [])
        variant = self._known(variants, request)
        if variant is None:
            variant = self._from_store(request) or self._compile(request, variants)
            self._variants[request.signature] = [*variants, variant]
        if variant.job is not None:
            self._collect(variant, variant.job, request)
        if variant.problem is None and not variant.checked:
            self._check(variant, request)
        if variant.problem is not None:
            if variant.manifest is None and not variant.retry:
                raise Unsupported(variant.problem)
            raise NoCode(variant.problem, for_now=variant.retry)
        request.run.tally.note_use(variant.from_store)
        try:
            return request.execute(variant, replay), variant.provenance
        except callouts.Diverged as error:
            request.run.diverged[request.signature] = str(error)
            raise
        except Exception as error:
            if isinstance(error, Unsupported) or is_out_of_memory(error) or variant.mutated:
                raise
            reason = f"its compiled code failed ({summary(error)})"
        self._fail(variant, reason, request)
        raise NoCode(reason)

    def _known(self, variants: list[Variant], request: Request) -> Variant | None:
        variants[:] = [v for v in variants if not v.retry or v.skipped_in is request.run]
        for variant in variants:
            if variant.covers(request.sizes) and variant.provenance.changed_global() is None:
                return variant
        return None

    def _from_store(self, request: Request) -> Variant | None:
        environment = request.environment()
        for entry in self._store.entries(request.key()):
            miss = fingerprint.first_difference(entry.manifest["environment"], environment)
            if miss is None:
                provenance = Provenance(entry.manifest["sources"], entry.manifest["globals"])
                variant = Variant(provenance, entry.manifest, entry=entry, from_store=True)
                miss = provenance.changed_source() or provenance.changed_global()
                if miss is None and not variant.covers(request.sizes):
                    miss = "the stored code is not valid for these sizes"
                miss = miss or self._load_entry(variant, entry, request)
                if miss is None:
                    return variant
            request.cause = miss
        return None

    def _load_entry(self, variant: Variant, entry: Entry, request: Request) -> str | None:
        try:
            code = entry.read_code()
        except Unsupported as error:
            if isinstance(error, Damaged):
                entry.remove()
            return str(error)
        try:
            variant.load(entry.manifest, code)
        except Exception as error:
            if not is_out_of_memory(error):
                return f"the stored code did not load ({summary(error)})"
            self._fail(variant, "loading its code ran out of memory", request, retry=True)
            return None
        entry.note_use()
        self._status.count({"cache_loads": 1})
        return None

    def _compile(self, request: Request, siblings: list[Variant]) -> Variant:
        if lack := toolchain.missing(request.host.device):
            return self._fail(Variant(Provenance({}, {}), _ANY_SIZE), lack, request)
        if self._queue.cancels != request.run.cancels:
            raise NoCode("compiling was cancelled", for_now=True)
        if max(self._compiled[request.kind], request.run.traces[request.kind]) >= MAX_VARIANTS:
            raise NoCode(f"it needed over {MAX_VARIANTS} variants, since a value keeps changing")
        if siblings:
            changed = siblings[-1].provenance.changed_global()
            request.cause = changed or "the code so far is not valid for these sizes"

        from .tracing import trace

        request.host.show_progress(f"Tracing {request.label}")
        self._status.count({"traces": 1})
        request.run.traces[request.kind] += 1
        recorder = Recorder(request.host, request.structure.packages)
        try:
            traced = trace(
                request.structure, request.call, request.weights, request.layouts,
                request.host, recorder,
            )  # fmt: skip
        except Exception as error:
            reason = next(iter(recorder.refusals), summary(error))
            failed = Variant(recorder.provenance())
            if not recorder.refusals and not isinstance(error, Unsupported):
                # It may be the input's fault, as with another model's text encoder.
                reason, failed.failed_for = f"tracing failed ({reason})", request.sizes
            return self._fail(failed, reason, request, retry=is_out_of_memory(error))

        provenance = recorder.provenance()
        manifest = {
            **request.description(),
            "environment": request.environment(),
            "sources": provenance.sources,
            "globals": provenance.reads,
            "guards": {"trace": traced.guards, "compiler": "True"},
            "size_arguments": traced.size_arguments,
            "mutated": traced.mutated,
            "output": traced.output,
        }
        key, kind, label, cause = request.key(), request.kind, request.label, request.cause

        def finish(code: bytes, guards: str, seconds: float) -> Any:
            whole = {**manifest, "guards": {"trace": traced.guards, "compiler": guards}}
            self._compiled[kind] += 1
            self._status.note_compile(label, cause, seconds)
            return whole, code, self._save(key, whole, code)

        job = Job(traced.job, finish)
        if not request.run.background:
            memory.make_room_for_compiler(request.host)
        self._queue.submit(job)
        job.cancelled |= self._queue.cancels != request.run.cancels  # during the trace
        return Variant(provenance, manifest, job=job)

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
            upkeep.evict(self._store, upkeep.limit(), spare=[entry.path.stem])
        except (OSError, ValueError) as error:
            self._status.say_once(f"nothing is removed from the store: {error}.")
        return entry

    def _collect(self, variant: Variant, job: Job, request: Request) -> None:
        request.run.tally.note_job(job)
        if request.run.background and (variant.skipped_in is request.run or not job.result.done()):
            variant.skipped_in = request.run
            raise NoCode("it is being compiled in the background", for_now=True)
        try:
            _wait_for(job, request)
        except BaseException:
            job.cancelled = True
            variant.job, variant.retry, variant.skipped_in = None, True, None
            raise
        variant.job = None
        try:
            manifest, code, variant.entry = job.result.result()
            variant.load(manifest, code)
        except CompileFailed as error:
            self._fail(variant, str(error), request, retry=error.passing)
        except Exception as error:
            reason = f"its code did not load ({summary(error)})"
            self._fail(variant, reason, request, retry=is_out_of_memory(error))
        else:
            if not variant.covers(request.sizes):  # it was traced for other sizes
                raise NoCode("it is being compiled in the background", for_now=True)

    def _check(self, variant: Variant, request: Request) -> None:
        def fast(call: Call) -> Any:
            return request.with_call(call).execute(variant)

        try:
            with callouts.rehearsing():
                variant.checked = checks.check_on_copies(
                    request.call, fast, lambda call: _eager(request, call, request.weights)
                )
        except checks.Mismatch as error:
            if variant.entry is not None:
                variant.entry.remove()
            self._fail(variant, f"the compiled code was dropped: {error}", request)
        except Exception as error:
            reason = f"the first call of its compiled code failed ({summary(error)})"
            self._fail(variant, reason, request, retry=is_out_of_memory(error))

    @staticmethod
    def _fail(variant: Variant, reason: str, request: Request, retry: bool = False) -> Variant:
        variant.code, variant.problem = None, reason
        variant.retry, variant.skipped_in = retry, request.run
        return variant


_ANY_SIZE = {"guards": {"trace": "True", "compiler": "True"}, "size_arguments": []}


def _eager(request: Request, call: Call, weights: Sequence[Tensor]) -> Any:
    args, kwargs = call.rebuild()
    return request.structure.twin(weights).forward(*args, **kwargs)


def _wait_for(job: Job, request: Request) -> None:
    started, shown = time.monotonic(), -1
    while not job.result.done():
        request.host.check_cancelled()
        if (seconds := int(time.monotonic() - started)) != shown:
            request.host.show_progress(f"Compiling {request.label}, once only: {seconds} s")
            shown = seconds
        wait([job.result], timeout=0.1)
