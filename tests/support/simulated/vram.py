"""ComfyUI's dynamic VRAM on a CPU: its real loader, patcher and casts, on a simulated comfy-aimdo.

The device `cpu` plays the card, and a model file is read to `cpu:1`, which plays RAM. Torch takes
those for two devices, so a weight that was never uploaded fails as it would on a GPU. Memory that
holds no weight reads as NaN. Transfers end at once, so only the GPU tests can show a missing wait.
"""

import ctypes
import itertools
import math
import mmap
import weakref
from collections import Counter
from contextlib import contextmanager, nullcontext
from functools import partial
from types import ModuleType, SimpleNamespace
from unittest import mock

import psutil
import pytest
import safetensors
import torch

CARD, RAM = torch.device("cpu"), torch.device("cpu", 1)
PAGE = 2**18  # bytes; as on a card, small layers share a page and large ones span several
ROOMY = 24 * 2**30
_POISON = 0xFF  # a NaN in each floating-point type that weights have


class Card:
    """Has `capacity` bytes for the pages of all models."""

    def __init__(self, capacity):
        self.capacity = capacity
        #: Pages `filled` and `evicted`, and requests for pages that were `refused`.
        self.counted = Counter()
        self._ranges = weakref.WeakKeyDictionary()
        self.pinnable, self.pinned_ram = math.inf, weakref.WeakSet()  # its limit in bytes; buffers

    @property
    def pinned_bytes(self):
        return sum(buffer.size for buffer in self.pinned_ram)

    @property
    def ranges(self):
        """In the order in which they lose pages."""
        return list(self._ranges)

    @property
    def used(self):
        return sum(weights.loaded_size() for weights in self.ranges)

    @property
    def free(self):
        return max(self.capacity - self.used, 0)

    @property
    def pinned_pages(self):
        return sum(len(+weights.pins) for weights in self.ranges)

    def resize(self, capacity):
        """As if another program took VRAM, or gave it back."""
        self.capacity = capacity
        self.evict(self.used - capacity)

    def evict(self, size=math.inf):
        """As an allocation does that finds no free VRAM."""
        for weights in self.ranges:
            size -= weights.free_memory(size)

    def prefer(self, weights):
        self._ranges.pop(weights, None)
        self._ranges[weights] = None

    def lift_limits(self):
        for weights in self.ranges:
            weights.set_watermark_limit(0)


class WeightRange:
    """One model's addresses, as `ModelVBAR`. Only pages below the watermark can be brought in.

    An eviction lowers the watermark, past pinned pages too, but not below its limit.
    """

    def __init__(self, card, size):
        self._card, self._pages = card, _pages(size)
        self._memory = mmap.mmap(-1, self._pages * PAGE)
        self._serials, self._next_serial = {}, itertools.count(1)  # of the resident pages
        self._watermark, self._limit, self.pins = self._pages, 0, Counter()
        self.max_size, self.offset, self.base_addr = size, 0, _address(self._memory)
        card.prefer(self)

    def alloc(self, size):
        start = math.ceil(self.offset / 512) * 512
        self.offset = start + size
        return self, self.base_addr + start, size

    def fault(self, address, size):
        """Pins the pages, and returns a signature that changes when one was gone meanwhile."""
        pages = self._span(address, size)
        absent = [page for page in pages if page not in self._serials]
        missing = len(absent) * PAGE - self._card.free
        for weights in self._card.ranges:
            while missing > 0 and pages.stop <= self._watermark and weights.can_shrink:
                missing -= weights.shrink()
        if missing > 0 or pages.stop > self._watermark:
            self._card.counted["refused"] += 1
            return None
        for page in absent:
            self._poison(page)
            self._serials[page] = next(self._next_serial)
            self._card.counted["filled"] += 1
        self.pins.update(pages)
        return (ctypes.c_uint32 * len(pages))(*(self._serials[page] for page in pages))

    def unpin(self, address, size):
        for page in self._span(address, size):
            self.pins[page] = max(self.pins[page] - 1, 0)
            if page >= self._watermark:
                self._drop(page)

    def free_memory(self, size):
        freed = 0
        while freed < size and self.can_shrink:
            freed += self.shrink()
        return freed

    @property
    def can_shrink(self):
        return self._watermark > self._limit

    def shrink(self):
        """Lowers the watermark by a page, and returns the bytes that this freed."""
        self._watermark -= 1
        return self._drop(self._watermark)

    def loaded_size(self):
        return len(self._serials) * PAGE

    def prioritize(self):
        self._watermark = self._pages
        self._card.prefer(self)

    def set_watermark(self, size):
        self._watermark = min(_pages(size), self._pages)
        for page in [page for page in self._serials if page >= self._watermark]:
            self._drop(page)

    def set_watermark_limit(self, size):
        self._limit = _pages(size)

    def _span(self, address, size):
        start = address - self.base_addr
        return range(start // PAGE, _pages(start + size))

    def _drop(self, page):
        if page not in self._serials or self.pins[page]:
            return 0
        del self._serials[page]
        self._poison(page)
        self._card.counted["evicted"] += 1
        return PAGE

    def _poison(self, page):
        ctypes.memset(self.base_addr + page * PAGE, _POISON, PAGE)


class UploadBuffer:
    """As `VRAMBuffer`. All layers that stream on one stream share it, and overwrite each other."""

    def __init__(self, *_):
        self._memory = mmap.mmap(-1, 2**28)
        self.base_addr = _address(self._memory)

    def get(self, size, offset=0):
        return self, self.base_addr + offset, size


class _PinnedRam:
    """As `HostBuffer`. What is cut off its end reads as NaN."""

    def __init__(self, card, size, prewarm=0, most=0):
        self._memory, self.size = mmap.mmap(-1, most + PAGE), size
        card.pinned_ram.add(self)

    def get_raw_address(self):
        return _address(self._memory)

    def extend(self, size, register):
        if self.size + size > len(self._memory):
            raise RuntimeError("HostBuffer.extend failed")
        self.size += size

    def truncate(self, size, do_unregister):
        ctypes.memset(self.get_raw_address() + size, _POISON, self.size - size)
        self.size = size


class _Stream(nullcontext):
    def wait_stream(self, other):
        pass

    def synchronize(self):
        pass


class _Wrapper(torch.Tensor):
    __torch_dispatch__ = classmethod(lambda *_: NotImplemented)


class _TorchWithRam(ModuleType):
    """For ComfyUI's patcher, which refuses dynamic VRAM on what it calls the CPU."""

    def __getattr__(self, name):
        return getattr(torch, name)

    def device(self, *args):
        return RAM if args == ("cpu",) else torch.device(*args)


def in_ram(tensor):
    """The same memory, on the device `RAM`. Like a mapped file's, torch does not own it."""
    owner = tensor.untyped_storage()
    storage = torch._C._construct_storage_from_data_pointer(owner.data_ptr(), RAM, owner.nbytes())
    storage.owner = owner
    # Only a wrapper can be made on a numbered CPU. An alias of it is a plain tensor.
    wrapper = torch.Tensor._make_wrapper_subclass(_Wrapper, (0,), dtype=tensor.dtype, device=RAM)
    with torch._C._DisableTorchDispatch():
        wrapper.set_(storage, tensor.storage_offset(), tensor.shape, tensor.stride())
        return torch.ops.aten.alias(wrapper)


def layers_with_weights():
    """Otherwise a new layer of ComfyUI's has no weights until a file is loaded into it."""
    return mock.patch("comfy.memory_management.aimdo_enabled", False)


def _read_to_ram(path):
    with safetensors.safe_open(path, "pt") as file:
        tensors = {key: in_ram(file.get_tensor(key)) for key in file.offset_keys()}
        return tensors, file.metadata() or {}


def _pages(size):
    return math.ceil(size / PAGE)


def _address(memory):
    return ctypes.addressof(ctypes.c_char.from_buffer(memory))


def _as_tensor(place, device):
    owner, address, size = place
    memory = (ctypes.c_uint8 * size).from_address(address)
    memory.owner = getattr(owner, "_memory", None)
    return torch.frombuffer(memory, dtype=torch.uint8)


@contextmanager
def simulated_vram(capacity=ROOMY):
    """Yields the `Card`. Models that ComfyUI loads meanwhile are dynamic, and go at the end."""
    import comfy.model_management as mm

    card = Card(capacity)
    with pytest.MonkeyPatch.context() as patch:
        _replace_aimdo(patch, card)
        _convince_comfyui(patch, card)
        _convince_warmstart(patch, card)
        try:
            yield card
        finally:
            mm.unload_all_models()


def _replace_aimdo(patch, card):
    from comfy_aimdo import host_buffer, model_vbar, vram_buffer

    patch.setattr(model_vbar, "ModelVBAR", lambda size, _: WeightRange(card, size))
    patch.setattr(model_vbar, "vbars_analyze", lambda _=None: card.used)
    patch.setattr(model_vbar, "vbars_reset_watermark_limits", card.lift_limits)
    patch.setattr(vram_buffer, "VRAMBuffer", UploadBuffer)
    patch.setattr(host_buffer, "HostBuffer", partial(_PinnedRam, card))
    patch.setattr("comfy_aimdo.torch.aimdo_to_tensor", _as_tensor)


def _convince_comfyui(patch, card):
    import comfy.model_management as mm
    from comfy import model_patcher

    def partially_load(patcher, *args, **kwargs):
        """The weights that a loader has copied or converted begin in RAM too."""
        for layer in () if patcher.model.dynamic_vbars else patcher.model.modules():
            for name, weight in list(layer.named_parameters(recurse=False)):
                if weight.device != RAM:
                    setattr(layer, name, torch.nn.Parameter(in_ram(weight), requires_grad=False))
        return own_load(patcher, *args, **kwargs)

    def virtual_memory():
        return psutil.virtual_memory()._replace(available=card.free)

    def ensure_pin_budget(size, **tiers):
        """ComfyUI's asks how much RAM is free, which here is the answer for the card."""
        missing = card.pinned_bytes + size - card.pinnable
        return missing <= 0 or mm.free_pins(missing, **tiers) >= missing

    runtime = SimpleNamespace(cudaHostRegister=lambda *_: 0, cudaHostUnregister=lambda _: 0)
    own_load = model_patcher.ModelPatcherDynamic.partially_load
    patch.setattr(model_patcher.ModelPatcherDynamic, "partially_load", partially_load)
    patch.setattr("comfy.memory_management.aimdo_enabled", True)
    patch.setattr(torch.cuda, "cudart", lambda: runtime)
    patch.setattr(mm, "ensure_pin_budget", ensure_pin_budget)
    patch.setattr(mm, "MAX_PINNED_MEMORY", ROOMY)
    patch.setattr("comfy.utils.load_safetensors", _read_to_ram)
    patch.setattr(model_patcher, "CoreModelPatcher", model_patcher.ModelPatcherDynamic)
    patch.setattr(model_patcher, "torch", _TorchWithRam("torch"))
    patch.setattr(mm, "is_device_cpu", lambda device: device == RAM)
    patch.setattr(mm, "psutil", SimpleNamespace(virtual_memory=virtual_memory))
    patch.setattr(mm, "NUM_STREAMS", 2)
    patch.setattr(mm, "STREAMS", {CARD: [_Stream(), _Stream()]})
    patch.setattr(mm, "STREAM_AIMDO_CAST_BUFFERS", {})
    patch.setattr(mm, "current_stream", lambda _: _Stream())


def _convince_warmstart(patch, card):
    from warmstart.torchutil import devices

    patch.setattr(devices, "free_bytes", lambda _: card.free)
