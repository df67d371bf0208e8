"""One compiled form of a region, with the guards that say where it is valid."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from enum import Enum, auto
from typing import Any

from torch import Tensor

from ..compiler.queue import CompileFailed, Job
from ..compiler.size_guards import guards_hold
from ..guards.provenance import Provenance
from ..model.settings import misfit
from ..model.structure import Structure
from ..store.store import Entry
from ..torchutil.arguments import fill


class Stage(Enum):
    COMPILING = auto()  # it has a `job`
    UNCHECKED = auto()  # it has `code`, which has not been compared with the host's block
    READY = auto()
    FAILED = auto()  # it has a `problem`


@dataclass(eq=False)
class Variant:
    provenance: Provenance
    manifest: dict[str, Any] | None = None  # None before the trace, and if that failed
    failed_for: tuple[int, ...] | None = None  # the sizes, if others might trace
    stage: Stage = Stage.COMPILING
    job: Job | None = None
    code: Callable[..., Sequence[Tensor]] | None = None
    scopes: list[dict[str, Any]] = field(default_factory=list)  # the globals of that code
    problem: str = ""
    retry: bool = False  # the problem may pass, so it holds for one run only
    entry: Entry | None = None
    from_store: bool = False
    settings: Mapping[str, str] = field(default_factory=dict)  # of the block that was traced
    ordered_by: object = None  # stands for the plan of that block
    is_noted: bool = False  # plans know which settings it reads
    _misfits: dict[str, str | None] = field(default_factory=dict)
    _covered: dict[tuple[int, ...], bool] = field(default_factory=dict)

    @property
    def mutated(self) -> list[int]:
        """The positions of the input tensors that the code writes to."""
        return list(self.manifest["mutated"]) if self.manifest else []

    @property
    def is_worth_retrying(self) -> bool:
        failure = self.job and self.job.failure
        return self.retry or (isinstance(failure, CompileFailed) and failure.retryable)

    def fail(self, reason: str, *, retry: bool = False) -> None:
        self.stage, self.code, self.problem, self.retry = Stage.FAILED, None, reason, retry

    def install(self, code: Callable[..., Sequence[Tensor]], scopes: list[dict[str, Any]]) -> None:
        self.stage, self.code, self.scopes = Stage.UNCHECKED, code, scopes

    def misfit(self, structure: Structure) -> str | None:
        """Why it does not serve a block of its outline. Until it is traced, it stands for all."""
        if self.manifest is None and self.stage is Stage.COMPILING:
            return None
        if structure.key not in self._misfits:
            asked = self.provenance.asked
            self._misfits[structure.key] = misfit(self.settings, structure.settings, asked)
        return self._misfits[structure.key]

    def covers(self, sizes: tuple[int, ...]) -> bool:
        if self.manifest is None:
            return self.failed_for in (None, sizes)
        if sizes not in self._covered:
            guards = self.manifest["guards"]
            self._covered[sizes] = guards_hold(guards["trace"], sizes) and guards_hold(
                guards["compiler"], [sizes[index] for index in self.manifest["size_arguments"]]
            )
        return self._covered[sizes]

    def complete(self, manifest: dict[str, Any], entry: Entry | None) -> None:
        """The compiler has added guards of its own."""
        self.manifest, self.entry, self._covered = manifest, entry, {}

    def execute(self, sizes: tuple[int, ...], tensors: Sequence[Tensor]) -> Any:
        if self.code is None or self.manifest is None:
            raise RuntimeError("the variant is not loaded")
        numbers = [sizes[index] for index in self.manifest["size_arguments"]]
        return fill(self.manifest["output"], self.code(*numbers, *tensors))
