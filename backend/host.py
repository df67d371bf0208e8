"""What the engine asks of the program that owns the model. The defaults suit plain PyTorch."""

from collections.abc import Callable, Hashable, Sequence
from contextlib import AbstractContextManager, nullcontext
from typing import TYPE_CHECKING, Any, NamedTuple

import torch
from torch import Tensor, nn

from . import devices
from .callouts import Exchange

if TYPE_CHECKING:
    from .backlog import Backlog
    from .ops.int8 import HostLinear
    from .weights.formats import Weight

Arguments = tuple[tuple[Any, ...], dict[str, Any]]


class Slot(NamedTuple):
    """Where a weight lives: a parameter, a buffer or a tensor attribute."""

    module: nn.Module
    name: str

    def stored(self) -> Tensor:
        tensor: Tensor = getattr(self.module, self.name)
        return tensor


class Host:
    """One model on one device, for one sampling run."""

    #: Packages whose code belongs to the model. Any other code in a block is somebody's patch.
    packages: frozenset[str] = frozenset()
    #: Changes when the host's stand-ins or decompositions do. It is part of every key.
    version = ""
    #: What users call this kind of model. It names entries in the store, and is no part of a key.
    family = ""

    def __init__(self, device: torch.device, compute_dtype: torch.dtype | None = None) -> None:
        """`compute_dtype` is what the model's layers cast fp8 weights to, if they do."""
        self.device, self.compute_dtype = device, compute_dtype
        self.planned_steps: int | None = None  # of this run, if known

    def is_bookkeeping(self, attribute: str) -> bool:
        """Whether a module attribute only says where weights are, not what is computed."""
        return False

    def weight_attributes(self, module: nn.Module) -> Sequence[str]:
        """The part of that bookkeeping whose change means that `lend` would give other weights."""
        return ()

    def plain_layer(self, module: nn.Module) -> nn.Module:
        """The layer that does the same as `module`, given the weights that are lent for `module`.

        That is how an adapter around a layer is compiled without being taken out of the model.
        """
        return module

    def twin_class(self, module: nn.Module) -> type[nn.Module]:
        """Classes that differ only in that bookkeeping may have one class of twin, and one key."""
        return type(module)

    def twin_attributes(self, module: nn.Module) -> dict[str, object]:
        """What a weight-free twin of `module` needs in place of the bookkeeping."""
        return {}

    def unsupported(self, module: nn.Module) -> str | None:
        """Why the weights of this one module cannot be lent, if so."""
        return None

    def is_opaque(self, module: nn.Module) -> bool:
        """Whether compiled code must call it instead of computing it.

        It maps one tensor to one of its `out_features`, or without those to one of the same shape.
        """
        return False

    def is_packed(self, module: nn.Module) -> bool:
        """Whether it is a linear layer whose weight is lent in a format that says what it does.

        Its own code is never traced. It has `in_features`, `out_features`, `weight` and `bias`.
        """
        return False

    def is_plain_linear(self, module: nn.Module) -> bool:
        """Whether it does no more than torch's, so that it may be given a packed weight."""
        return isinstance(module, nn.Linear) and type(module).forward is nn.Linear.forward

    def stand_in_attributes(self) -> dict[str, object]:
        """What a twin needs on the module that stands for a packed or an opaque layer."""
        return {}

    def int8_linear(self) -> "HostLinear | None":
        """The host's own operator for int8 weights, against which ours is measured."""
        return None

    def cannot_be_traced(self, module_name: str) -> bool:
        """Whether a module's functions launch kernels behind torch's back."""
        return False

    def is_plumbing(self, module_name: str, function: str) -> bool:
        """Whether a function's globals cannot change a result, and so need no guard."""
        return module_name.partition(".")[0] == "einops"

    def is_adapter(self, module_name: str) -> bool:
        """Whether a module is part of this host object, and so covered by `version`."""
        return False

    def decompositions(self) -> dict[Any, Callable[..., Any]]:
        """Plain PyTorch for the host's opaque operators, so that they fuse."""
        return {}

    def tracing(self) -> AbstractContextManager[None]:
        """Meanwhile the host's functions that cannot be traced give way to equal ones that can."""
        return nullcontext()

    def block_arguments(
        self, block: nn.Module, arguments: Arguments, exchange: Exchange
    ) -> Arguments:
        """A block's arguments as a region takes them.

        Each patch becomes a callout of `exchange`, or else this raises `Unsupported`.
        """
        return arguments

    def step_arguments(self, arguments: Arguments) -> Arguments:
        """A step's arguments as a replay takes them. Raises `Unsupported` if it is patched."""
        return arguments

    def shows_activations(self, arguments: Arguments) -> bool:
        """Whether this step hands feature maps to other code, which may expect the usual layout."""
        return False

    def hold_weights(self) -> AbstractContextManager[Hashable | None]:
        """Keep all weights in place for a step. Yields their epoch, or None if they do not fit."""
        return nullcontext(0)

    def weights_epoch(self) -> Hashable:
        """For copies that replace the weights: it changes with their values, not their places."""
        return 0

    def is_steady(self, slots: Sequence[Slot]) -> bool:
        """Whether `lend` gives the same values throughout that epoch."""
        return True

    def streaming(self) -> AbstractContextManager[None]:
        """If the host can, it takes the weights out of VRAM, and `lend` leaves none there."""
        return nullcontext()

    def arriving_weights(self) -> AbstractContextManager[bool]:
        """True if this step should `lend` each block its weights, as they reach the device."""
        return nullcontext(False)

    def in_place(self, slots: Sequence[Slot]) -> "Sequence[Weight] | None":
        """The weights, if they stay valid and current for as long as the epoch lasts."""
        return [slot.stored() for slot in slots]

    def lend(self, slots: Sequence[Slot]) -> "AbstractContextManager[Sequence[Weight]]":
        """The weights as eager would compute with them, on the device, for one call."""
        return nullcontext([slot.stored() for slot in slots])

    def origins(self, slot: Slot) -> Sequence[Tensor]:
        """The plain tensors through which other code can change this weight within an epoch."""
        return [slot.stored()]

    def is_current(self, slots: Sequence[Slot]) -> bool:
        """In the middle of a step: whether the copies that the host made for them still hold."""
        return True

    def moves_between_runs(self, slot: Slot, tensor: Tensor) -> bool:
        """Of a tensor that `in_place` gave. Also true if it is a copy, made for this run."""
        return False

    def free_memory(self) -> float:
        """Bytes that can be allocated without pushing anything out."""
        return float(devices.free_bytes(self.device) + devices.cached_bytes(self.device))

    def reclaim(self, size: float) -> None:
        """Free this many bytes of what other models left in VRAM, if there are that many."""

    def evictable_memory(self) -> float:
        """Bytes of weights that leave VRAM by themselves when an allocation needs the room."""
        return 0.0

    def step_memory(self) -> float:
        """An estimate of the bytes that the current step needs besides weights."""
        return 0.0

    def attend(self, backlog: "Backlog") -> bool:
        """True if the host will have it catch up between jobs. Else the run itself traces."""
        return False

    def check_cancelled(self) -> None:
        """Raise the host's own exception if the user has cancelled."""

    def show_progress(self, text: str) -> None:
        """Tell the user what the wait is for."""
