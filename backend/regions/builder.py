"""Orders the compile of a block's call, and saves what comes of it."""

import logging
from collections import Counter
from collections.abc import Callable, Hashable
from contextlib import suppress
from functools import partial
from typing import Any

from ..base.errors import NoCode, Unsupported, is_out_of_memory, summary
from ..base.status import Status
from ..compiler import selftest
from ..compiler.queue import Cancelled, CompileFailed, CompileQueue, Job, RemoteTrace
from ..compiler.trace_input import TraceInput
from ..compiler.tracing import places
from ..compiler.worker import most_workers
from ..guards.provenance import Provenance
from ..model.settings import is_asked
from ..store import prune
from ..store.store import Entry, Store
from ..torchutil import internals, precision, toolchain
from .guess import with_other_batch
from .request import Request
from .variant import Stage, Variant

# A value that changes on every call would otherwise compile on every call.
MAX_VARIANTS = 8
_MAX_CRASHES = 3
_WORKERS_TO_GUESS = 4  # with fewer, a guess would hold up code that is needed
_ANY_SIZE = {"guards": {"trace": "True", "compiler": "True"}, "size_arguments": []}


class Builder:
    def __init__(self, store: Store, queue: CompileQueue, status: Status) -> None:
        self._store, self._queue, self._status = store, queue, status
        self._compiled: Counter[Hashable] = Counter()
        self._attempts: Counter[Hashable] = Counter()  # since the last one that succeeded
        self._ordered: set[str] = set()  # keys
        self._guesses: dict[str, Variant] = {}  # by their manifests

    def order(self, request: Request, siblings: list[Variant]) -> Variant:
        """A variant whose job is in the queue. In the background it is not even traced yet."""
        kind, run = request.kind, request.run
        if lack := toolchain.missing(request.host.device):
            return Variant(Provenance({}, {}), _ANY_SIZE, stage=Stage.FAILED, problem=lack)
        if self._queue.cancels != run.cancels:
            raise NoCode(str(Cancelled()), for_now=True)
        if max(self._compiled[kind], run.traces[kind]) >= MAX_VARIANTS:
            raise NoCode(f"it needed over {MAX_VARIANTS} variants, since a value keeps changing")
        in_run = Provenance({}, {})
        if siblings:
            last = siblings[-1].provenance
            changed = last.changed_state()
            request.cause = changed or "the code so far is not valid for these sizes"
            if changed:  # perhaps only for as long as a run lasts
                in_run = Provenance.as_of_now({}, last.reads, last.names, {})
        run.traces[kind] += 1
        self._attempts[kind] += 1

        try:
            if guessed := self._guessed(request):
                return guessed
            source = request.trace_input()
        except Exception as error:  # its attributes can be any Python at all
            variant = Variant(Provenance({}, {}))
            variant.fail(f"tracing failed ({summary(error)})")
            return variant
        variant, job = self._variant(request, source, request.label, in_run)
        self._ordered.add(request.key())
        self._queue.submit(job)
        if job.remote is not None and not siblings and most_workers() >= _WORKERS_TO_GUESS:
            with suppress(Exception):  # a guess is owed to nobody
                self._guess(request)
        return variant

    def _guess(self, request: Request) -> None:
        if (likely := with_other_batch(request)) is None:
            return
        other, source = likely
        if (key := other.key()) not in self._ordered and not any(self._store.entries(key)):
            self._ordered.add(key)
            other.cause = "another batch size may follow"
            variant, job = self._variant(other, source, request.label, Provenance({}, {}))
            if job.remote is not None:
                job.guessed, self._guesses[repr(_manifest(other))] = True, variant
                self._queue.submit(job)

    def _guessed(self, request: Request) -> Variant | None:
        """One that is still under way. The others are in the store."""
        self._guesses = {
            k: v for k, v in self._guesses.items() if v.job and not v.job.result.done()
        }
        variant = self._guesses.pop(repr(_manifest(request)), None) if self._guesses else None
        if variant is None or variant.job is None:
            return None
        if not variant.covers(request.sizes) or variant.provenance.changed_state():
            return None
        variant.job.guessed = False
        return variant

    def _variant(
        self, request: Request, source: TraceInput, label: str, in_run: Provenance
    ) -> tuple[Variant, Job]:
        """`in_run` is state that the block is known to read, as the run has it.

        The functions of the job outlive the request, and so must not refer to it.
        """
        variant, manifest = Variant(Provenance({}, {})), _manifest(request)
        kind, run, classes, flags = request.kind, request.run, request.classes, request.flags

        def is_current() -> bool:
            changed = classes.changed() or precision.flags() != flags or in_run.changed_state()
            return not (job.cancelled or changed)

        here = places.TraceHere(source, is_current)

        def prepare() -> dict[str, Any]:
            try:
                return self._task(variant, manifest, *self._trace(here, source, variant))
            except places.Outdated:
                if job.cancelled:
                    raise Cancelled from None
                variant.provenance = Provenance({}, {})
                cause = "its code or settings changed after the run"
                raise CompileFailed(cause, retryable=True) from None

        def accept(answer: bytes) -> dict[str, Any]:
            traced, provenance = places.accepted(answer, manifest["environment"])
            if change := in_run.changed_state():  # so it was compared with the wrong state
                raise Unsupported(change)
            self._status.count({"traces": 1})
            return self._task(variant, manifest, traced, provenance)

        note = partial(self._status.note_compile, label, request.cause, model=run.model)
        finish = partial(self._finish, variant, request.key(), kind, note)
        job = variant.job = Job(request.host, prepare, finish, vram=0)
        job.urgent = not run.options.background
        job.retry_after_crash = self._attempts[kind] < _MAX_CRASHES
        job.can_go_on = here.can_go_on
        if run.options.background:
            declined = partial(self._tell_slow, label)
            try:
                job.remote = RemoteTrace(places.task_for_worker(source), accept, declined)
            except Exception as error:  # it can hold any Python at all
                declined(summary(error))
        job.result.add_done_callback(partial(self._tell, job, label))
        return variant, job

    def _tell(self, job: Job, label: str, _: object) -> None:
        """A run that waits reports a failure itself. Otherwise nothing would until the next one."""
        if type(job.failure) is CompileFailed and not (job.urgent or job.guessed):
            subject = "no block has" if internals.is_blamed(job.failure) else f"{label} has no"
            self._status.say_once(f"{subject} compiled code: {job.failure}.")

    def _tell_slow(self, label: str, reason: str) -> None:
        self._status.say_once(
            f"{label} takes longer to compile while jobs run, since no other process can read it "
            f"({reason}).",
            logging.INFO,
        )

    def _trace(
        self, here: places.TraceHere, source: TraceInput, variant: Variant
    ) -> tuple[places.Traced, Provenance]:
        reason = None
        try:
            traced = here.run()
        except Exception as error:
            reason = next(iter(source.refusals), summary(error))
            if not source.refusals and (changed := selftest.blame_torch(error)):
                reason = changed
            elif not source.refusals and not isinstance(error, Unsupported):
                # It may be the input's fault, as with another model's text encoder.
                reason, variant.failed_for = f"tracing failed ({reason})", source.call.sizes()
            variant.retry = is_out_of_memory(error)
        self._status.count({"traces": 1})
        provenance = variant.provenance = source.recorder.provenance()
        if reason is not None:
            raise Unsupported(reason)
        return traced, provenance

    def _task(
        self, variant: Variant, manifest: dict[str, Any], traced: places.Traced,
        provenance: Provenance,
    ) -> dict[str, Any]:  # fmt: skip
        variant.provenance = provenance
        # A setting that no code reads guards nothing, and must not go out in a bundle.
        settings = manifest["settings"].items()
        read = {n: text for n, text in settings if is_asked(n.partition(":")[2], provenance.asked)}
        variant.manifest = manifest | provenance.fields() | {
            "settings": read,
            "digests": True,
            "guards": {"trace": traced["guards"], "compiler": "True"},
            **{name: traced[name] for name in ("size_arguments", "mutated", "output")},
        }  # fmt: skip
        return {**traced["task"], "kernel_folder": str(self._store.kernel_folder)}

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


def _manifest(request: Request) -> dict[str, Any]:
    """As far as it is known before the trace."""
    manifest = request.description() | {"settings": request.structure.settings}
    manifest["environment"] = request.environment()
    return manifest | ({"family": request.host.family} if request.host.family else {})
