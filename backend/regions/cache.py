"""Finds the compiled code for a block's call: in memory, in the store, or by compiling it."""

import os
import threading
import time
from collections import defaultdict
from collections.abc import Hashable
from concurrent.futures import wait
from contextlib import AbstractContextManager
from typing import Any

from torch import distributed

from ..base.errors import CacheMiss, NoCode, Unsupported, is_out_of_memory, summary
from ..base.status import IN_BACKGROUND, Status
from ..compiler.queue import Cancelled, CompileFailed, CompileQueue, Job
from ..guards.provenance import Provenance
from ..model import first_call
from ..model.structure import CHANGED, Structure
from ..ops import callouts, context, layer_callouts
from ..store.claims import Claim
from ..store.store import Store
from ..torchutil import compare
from . import builder
from .builder import Builder
from .loader import Loader
from .request import FIRST_USE, Replayer, Request
from .variant import Stage, Variant


class Unchecked(Unsupported):
    """The code is ready for its first call, for which the request needs the host's own block."""


class Regions:
    """All compiled code of a process. It holds no weights and no modules."""

    def __init__(self, store: Store, queue: CompileQueue, status: Status) -> None:
        self._store, self._queue = store, queue
        self.loader, self._builder = Loader(store, status), Builder(store, queue, status)
        #: By the store's key, flags and device. Blocks that differ only in settings share a list.
        self._variants: dict[Hashable, list[Variant]] = {}
        self._by_signature: dict[Hashable, list[Variant]] = {}  # the same lists, found quickly
        self._asked: defaultdict[str, set[str]] = defaultdict(set)  # by outline, of all variants
        self._lock = threading.RLock()  # threads that need the same code get it once

    def run(self, request: Request, replay: Replayer | None = None) -> tuple[Any, Provenance]:
        """The block's result, and what it depends on. `Unsupported` leaves the inputs untouched."""
        if request.run.diverged and (reason := request.run.diverged.get(request.signature)):
            raise callouts.Diverged(reason)
        if request.structure.callouts and request.host.device.type != "cpu":
            layer_callouts.require_a_gain(
                request.structure.callouts.values(), request.structure.size, request.tensors
            )
        with self._lock:
            variant = self._ready(request)
        for tensor in (*request.tensors, *request.weights.tensors):
            if vars(tensor) and (names := variant.provenance.names & vars(tensor).keys()):
                raise Unsupported(f"the code may read {min(names)} of a tensor, which has no guard")
        request.run.progress.note_use(variant.from_store)
        try:
            return request.execute(variant, replay), variant.provenance
        except callouts.Diverged as error:
            request.run.diverged[request.signature] = str(error)
            raise
        except Exception as error:
            if isinstance(error, Unsupported) or is_out_of_memory(error) or variant.mutated:
                raise
            reason = f"its compiled code failed ({summary(error)})"
        variant.fail(reason)
        raise NoCode(reason)

    def exclusively(self) -> AbstractContextManager[object]:
        """Inside it no other thread finds, loads or checks code, or is halfway through that."""
        return self._lock

    def _ready(self, request: Request) -> Variant:
        variant = self._known(request) or self._new(request)
        if variant.job is not None:
            self._collect(variant, variant.job, request)
            is_for_others = variant.stage is not Stage.FAILED and not variant.covers(request.sizes)
            if is_for_others or variant.misfit(request.structure):
                return self._ready(request)  # it was traced for other sizes or settings
        if variant.stage is not Stage.FAILED and variant in request.run.skipped:
            raise NoCode(IN_BACKGROUND, for_now=True)  # another run has collected it
        if variant.code is not None:
            self._note_reads(variant, request.structure)
        if variant.stage is Stage.UNCHECKED:
            _check(variant, request)
        if variant.stage is Stage.READY:
            return variant
        request.run.skipped.add(variant)
        request.structure.drift.suspect(request.structure.outline, variant.provenance.asked)
        if variant.manifest is None and not variant.retry:
            raise Unsupported(variant.problem)
        raise NoCode(variant.problem, for_now=variant.retry)

    def _note_reads(self, variant: Variant, structure: Structure) -> None:
        """A plan goes on without changes that no code reads, and this code may be the first to."""
        if not variant.is_noted:
            self._asked[structure.outline] |= variant.provenance.asked
            variant.is_noted = True
        structure.drift.follow(structure.outline, self._asked[structure.outline])
        if structure.drift.matters():
            raise Unsupported(CHANGED)

    def _siblings(self, request: Request) -> list[Variant]:
        if (variants := self._by_signature.get(request.signature)) is None:
            key = request.key(), request.flags, request.host.device
            variants = self._variants.setdefault(key, [])
            self._by_signature[request.signature] = variants
        return variants

    def _known(self, request: Request) -> Variant | None:
        variants, skipped = self._siblings(request), request.run.skipped
        for variant in variants.copy():
            if variant.is_worth_retrying and variant not in skipped:
                variants.remove(variant)
            elif variant.covers(request.sizes) and not variant.misfit(request.structure):
                provenance = variant.provenance
                if provenance in request.unchanged or provenance.changed_state() is None:
                    return variant
        return None

    def _new(self, request: Request) -> Variant:
        run = request.run
        if reason := run.misses.get((request.signature, request.sizes)):
            raise _miss(request, reason)
        variant = self.loader.find(request)
        if variant is None and run.options.on_miss != "compile":
            cause = request.cause
            cause = self.loader.nearest_difference(request) if cause == FIRST_USE else cause
            reason = f"the store has no code for {request.label} ({cause})"
            run.misses[request.signature, request.sizes] = reason
            raise _miss(request, reason)
        variant = variant or self._order_once(request)
        self._siblings(request).append(variant)
        return variant

    def _order_once(self, request: Request) -> Variant:
        """Another process, or an equal card in this one, may be compiling the same."""
        if any(variant.job for variant in self._siblings(request)):  # a claim would be our own
            return self._order(request)
        run, jobs = request.run, request.host.jobs
        # A background compile may take any time and shows its progress only where it runs. So no
        # run waits for one, and only the ranks and cards of one picture leave it to each other.
        peers = self._peers() if run.options.background else "all that wait"
        claim, variant = Claim(self._store.root, request.key(), request.environment(), peers), None
        while claim.is_anothers():
            if run.options.background:
                run.misses[request.signature, request.sizes] = IN_BACKGROUND
                raise _miss(request, IN_BACKGROUND)
            jobs.check_cancelled()
            jobs.show_progress(f"Waiting for another process to compile {request.label}")
            time.sleep(0.1)
        try:
            variant = self.loader.find(request) or self._order(request)
        finally:
            if variant is not None and variant.job is not None:
                variant.job.result.add_done_callback(lambda _: claim.release())
            else:
                claim.release()
        return variant

    def _peers(self) -> object:
        is_rank = distributed.is_available() and distributed.is_initialized()
        return "ranks" if is_rank else (os.getpid(), id(self))

    def _order(self, request: Request) -> Variant:
        structure = request.structure
        misfits = {variant: variant.misfit(structure) for variant in self._siblings(request)}
        if others := [variant for variant, reason in misfits.items() if reason]:
            request.cause = str(misfits[others[-1]])
            # The blocks of one plan may all differ. A slider makes a new plan for each value.
            plans = {variant.ordered_by for variant in others} - {None, structure.drift.token}
            if len(plans) > builder.MAX_VARIANTS:
                reason = (
                    f"it needed over {builder.MAX_VARIANTS} variants, since a value keeps changing"
                )
                request.run.misses[request.signature, request.sizes] = reason
                raise _miss(request, reason)
        variant = self._builder.order(request, [v for v, reason in misfits.items() if not reason])
        variant.settings, variant.ordered_by = structure.settings, structure.drift.token
        return variant

    def _collect(self, variant: Variant, job: Job, request: Request) -> None:
        run = request.run
        run.progress.note_job(job, request.label, request.cause)
        late = variant in run.skipped or not job.result.done()
        if run.options.background and late and job.failure is None:
            run.skipped.add(variant)
            if run.options.on_miss == "stop":
                raise CacheMiss(f"{request.label} is still being compiled")
            raise NoCode(IN_BACKGROUND, for_now=True)
        try:
            self._wait_for(job, request)
        except BaseException:
            job.cancelled = True
            variant.job = None
            variant.fail(str(Cancelled()), retry=True)
            raise
        variant.job = None
        if (failure := job.failure) is not None:
            passing = isinstance(failure, CompileFailed) and failure.retryable
            variant.fail(summary(failure), retry=variant.retry or passing)
            return
        manifest, code, entry = job.result.result()
        variant.complete(manifest, entry)
        try:
            self.loader.install(variant, code, request.host.device)
        except Exception as error:
            variant.fail(f"its code did not load ({summary(error)})", retry=is_out_of_memory(error))

    def _wait_for(self, job: Job, request: Request) -> None:
        if job.result.done():
            return
        request.host.jobs.show_progress(f"Tracing {request.label}")
        request.host.allocations.end()
        request.host.memory.make_room_for_compiler()
        self._queue.hurry(job)
        started, shown = time.monotonic(), -1
        while not job.result.done():
            request.host.jobs.check_cancelled()
            if (seconds := int(time.monotonic() - started)) != shown:
                request.host.jobs.show_progress(
                    f"Compiling {request.label}, once only: {seconds} s"
                )
                shown = seconds
            wait([job.result], timeout=0.1)


def _miss(request: Request, reason: str) -> Exception:
    return (
        CacheMiss(reason) if request.run.options.on_miss == "stop" else NoCode(reason, for_now=True)
    )


def _check(variant: Variant, request: Request) -> None:
    if request.own_block is None:
        raise Unchecked("its compiled code has not been checked yet")
    request.host.allocations.end()
    try:
        with callouts.rehearsing(), context.exact():
            first_call.check(
                request.call, lambda call: request.with_call(call).execute(variant),
                request.own_block, request.weights.given,
            )  # fmt: skip
        variant.stage = Stage.READY
    except first_call.Overflow as error:
        request.run.diverged[request.signature] = str(error)
        raise callouts.Diverged(str(error)) from None
    except compare.Mismatch as error:
        if variant.entry is not None:
            variant.entry.remove()
        variant.fail(f"the compiled code was dropped: {error}")
        variant.manifest = None  # its twin may be as wrong, so the host's own block runs
    except Exception as error:
        reason = f"the first call of its compiled code failed ({summary(error)})"
        variant.fail(reason, retry=is_out_of_memory(error))
