"""Decides, through one sampling run, which way each call of attention takes."""

import weakref
from collections import Counter
from collections.abc import Callable
from contextlib import suppress
from dataclasses import dataclass, field, replace
from functools import partial
from typing import NamedTuple, TypeVar

import torch
from torch import Tensor, nn

from ...base.errors import Unsupported, is_out_of_memory, summary
from ...base.options import Options
from ...host import Host
from ...kernels import Kernels
from ...ops import context
from ...ops.attention_backends import Attention, AttentionBackend
from ...ops.library import Holding
from ...ops.own_kernels import RunKernels
from ...runtime.engine import Engine
from ...torchutil import devices
from ...torchutil.compare import compare
from . import low_bit, sparse
from .layout import Layout
from .sparse import SparseAttention

_Result = TypeVar("_Result")


class Thinning(NamedTuple):
    start: float  # in the whole denoising; the steps before it settle the composition
    share: float  # of the blocks


LEVELS = {
    "light": Thinning(0.25, 1 / 2),
    "medium": Thinning(0.15, 1 / 3),
    "strong": Thinning(0.1, 1 / 4),
}
# Tokens of the picture. With fewer, attention is too small a part of a step.
LEAST_FOR_LOW_BIT, LEAST_FOR_SPARSE = 4096, 16384
_SPARSE_OVERHEAD = 1.5  # its time over its share of the exact one's work
_WIDEST_HEAD = 128
_NO_CHANCE = "Attention stayed dense, as it does with a mask, many references or another's kernel"


class Plan(NamedTuple):
    """All that decides how a model call attends."""

    layout: Layout
    share: float
    low_bit: bool


@dataclass
class _Known:
    """About one model. A replay runs no Python, so this outlasts a run."""

    used: dict[Plan, set[str]] = field(default_factory=dict)
    longest: dict[Layout, int] = field(default_factory=dict)  # a UNet's is far below its latent's
    checked: set[object] = field(default_factory=set)
    fails_in_low_bit: bool = False


_known = weakref.WeakKeyDictionary[nn.Module, _Known]()


class ApproximateAttention:
    """One run's, for one model."""

    def __init__(
        self, level: str, engine: Engine, model: nn.Module, host: Host, options: Options
    ) -> None:
        self._thinning, self._status = LEVELS[level], engine.status
        self._device = devices.indexed(host.device)
        self._known, self._tuner = _known.setdefault(model, _Known()), engine.tuner
        self._has_low_bit = options.uses("attention") and low_bit.can_be_timed(host.device)
        self._calls: Counter[str] = Counter()  # of the model, by the ways that they took
        self._all_calls, self._was_due = 0, False
        self._ways: dict[object, AttentionBackend | None] = {}
        self._failures: int | None = None
        self._kernels: RunKernels | None = None
        self._ordering: RunKernels | None = None
        self._lack: str | None = None
        try:
            self._on_hopper = _capability(host.device) == (9, 0)
            orders = engine.kernel_builds.for_run(host, options)
            self._ordering = engine.kernels.for_run(self._device, options, orders)
            self._kernels = engine.kernels.for_run(self._device, options, None)
        except Unsupported as error:
            self._lack = str(error)

    def applies_to(self, layout: Layout, *, only_sparse: bool = False) -> bool:
        least = LEAST_FOR_LOW_BIT if self._has_low_bit and not only_sparse else LEAST_FOR_SPARSE
        return max(layout.counts, default=0) >= least

    def call(self, progress: float, layout: Layout, model: Callable[[], _Result]) -> _Result:
        """Calls `model`, and once more if its low-bit attention went wrong."""
        if not self.applies_to(layout):
            return model()
        is_long = self._known.longest.get(layout, layout.counts[0]) >= LEAST_FOR_SPARSE
        is_thin = progress >= self._thinning.start and is_long
        in_low_bit = self._has_low_bit and not self._known.fails_in_low_bit
        plan = Plan(layout, self._thinning.share if is_thin else 1.0, in_low_bit)
        used = self._known.used.setdefault(plan, set())
        if in_low_bit and self._failures is None:
            self._failures = int(low_bit.failures(self._device))
        with Holding(context.attention, context.AttentionChoice(plan, partial(self._choose, plan))):
            result = model()
        libraries = used - {SparseAttention.name}
        if libraries and int(low_bit.failures(self._device)) != self._failures:
            self._known.fails_in_low_bit = True
            self._status.say_once(
                f"low-bit attention by {min(libraries)} gave wrong values, so the step was "
                "repeated without it. This model no longer uses it."
            )
            del result
            return self.call(progress, layout, model)
        self._calls.update(used)
        self._all_calls, self._was_due = self._all_calls + 1, self._was_due or is_thin
        return result

    def summary(self) -> str | None:
        """For the status, once the run has ended."""
        ways = [
            f"{'sparse' if name == SparseAttention.name else f'in 8 bits by {name}'} in {count}"
            for name, count in sorted(self._calls.items())
        ]
        if ways:
            return f"Attention was {', and '.join(ways)} of {self._all_calls} model calls"
        return _NO_CHANCE if self._was_due else None

    def _choose(self, plan: Plan, call: Attention) -> AttentionBackend | None:
        longest = self._known.longest
        longest[plan.layout] = max(longest.get(plan.layout, 0), call.q.shape[2])
        if call.q.device != self._device or not _is_self_attention(call):
            return None
        if (kind := (plan, call.q.dtype, call.q.shape)) not in self._ways:
            self._ways[kind] = self._cheapest(plan, call)
        if (way := self._ways[kind]) is not None:
            self._known.used[plan].add(way.name)
        return way

    def _cheapest(self, plan: Plan, call: Attention) -> AttentionBackend | None:
        tokens, rounded = call.q.shape[2], None
        picture = plan.layout.picture_in(tokens)
        if plan.low_bit and tokens >= LEAST_FOR_LOW_BIT:
            rounded = low_bit.fastest(self._tuner, call)
        time = _SPARSE_OVERHEAD * sparse.work(tokens, picture, self._thinning.share)
        if len(picture) < LEAST_FOR_SPARSE or time >= (rounded.time if rounded else 1):
            return rounded
        if plan.share == 1:  # a worker builds the kernels while the first steps run
            with suppress(Unsupported):
                self._sparse(self._ordering, call, picture)
            return rounded
        try:  # If they are not there yet it waits, which is quicker than going on densely.
            return self._checked(self._sparse(self._kernels, call, picture), call.q)
        except Unsupported as error:
            self._status.say_once(f"attention is not made sparse: {error}.")
            return rounded

    def _sparse(
        self, kernels: RunKernels | None, call: Attention, picture: range
    ) -> SparseAttention:
        if kernels is None:
            raise Unsupported(str(self._lack))
        dtype, width = call.q.dtype, call.q.shape[3]
        if width > _WIDEST_HEAD or width % 16:
            raise Unsupported(f"its kernels take no heads of {width} channels")
        way = SparseAttention(kernels.own, self._thinning.share, picture, self._on_hopper)

        def rehearse(stand_ins: Kernels) -> None:
            replace(way, kernels=stand_ins).try_out(dtype, width, torch.device("cpu"))

        kernels.require(SparseAttention, (dtype, width, way.on_hopper), rehearse)
        return way

    def _checked(self, way: SparseAttention, q: Tensor) -> SparseAttention:
        """Triton builds other code for each card, and most of those builds were never tested."""
        if (kind := (q.dtype, q.shape[3], q.device)) not in self._known.checked:
            try:
                compare(*way.try_out(*kind))
            except Exception as error:
                if is_out_of_memory(error):
                    raise
                raise Unsupported(f"its kernels fail on this card ({summary(error)})") from error
            self._known.checked.add(kind)
        return way


def _capability(device: torch.device) -> tuple[int, int]:
    if device.type == "cpu":
        return 0, 0
    if not devices.is_nvidia(device) or torch.cuda.get_device_capability(device) < (8, 0):
        raise Unsupported("it needs an RTX 30 series card or later")
    return torch.cuda.get_device_capability(device)


def _is_self_attention(call: Attention) -> bool:
    """Without a mask, and in a type that the kernels take."""
    q, k, v = call[:3]
    alike = q.shape[2:] == k.shape[2:] and k.shape == v.shape and q.dtype == k.dtype == v.dtype
    alike = alike and len(q) == len(k) and q.shape[1] % k.shape[1] == 0
    return alike and call.mask is None and not call.causal and (q.is_cpu or q.itemsize == 2)
