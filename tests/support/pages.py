"""Dynamic VRAM without a GPU: ComfyUI's real patcher and casts, on pages that lie in RAM.

It lets CI reach code that otherwise only the GPU tests do. It does not replace those.
"""

import ctypes
import itertools
from unittest.mock import Mock

import torch

#: ComfyUI takes it for another device than the one that a file's weights are on.
DEVICE = torch.device("cpu", 0)
_PAGE = 2**12
_serials = itertools.count(1)


class Pages:
    """As comfy-aimdo's `ModelVBAR`."""

    def __init__(self, size, device):
        self._memory = torch.zeros(size, dtype=torch.uint8)
        self._serials, self._watermark = {}, size
        self.max_size, self.offset, self.base_addr = size, 0, self._memory.data_ptr()

    def alloc(self, size):
        start, self.offset = self.offset, self.offset + size
        return self, self.base_addr + start, size

    def fault(self, address, size):
        start = address - self.base_addr
        if start + size > self._watermark:
            return None
        pages = range(start // _PAGE, (start + size - 1) // _PAGE + 1)
        serials = [self._serials.setdefault(page, next(_serials)) for page in pages]
        return (ctypes.c_uint32 * len(serials))(*serials)

    def free_memory(self, size):
        freed, self._serials = self.loaded_size(), {}
        self._memory.fill_(255)
        return freed

    def loaded_size(self):
        return len(self._serials) * _PAGE

    def set_watermark(self, size):
        self._watermark = size

    def prioritize(self):
        self._watermark = self.max_size

    def unpin(self, address, size):
        pass

    def set_watermark_limit(self, size):
        pass


def _to_tensor(slot, device):
    pages, address, size = slot
    return pages._memory[address - pages.base_addr :][:size]


def simulate(monkeypatch):
    import comfy.model_management as mm
    import comfy.ops
    import comfy.pinned_memory
    import comfy_aimdo.host_buffer
    import comfy_aimdo.model_vbar
    import comfy_aimdo.torch

    from plugin.nodes.weights import source

    def cast(layer, *args, device=None, **kwargs):
        return own_cast(layer, *args, device=DEVICE if hasattr(layer, "_v") else device, **kwargs)

    held, own_cast = source._held, comfy.ops.cast_bias_weight
    monkeypatch.setattr(comfy.ops, "cast_bias_weight", cast)
    monkeypatch.setattr(
        source, "_held", lambda slot, _, dtype: held(slot, torch.device("cpu"), dtype)
    )
    monkeypatch.setattr(mm, "is_device_cpu", lambda device: device == torch.device("cpu"))
    monkeypatch.setattr(comfy_aimdo.model_vbar, "ModelVBAR", Pages)
    monkeypatch.setattr(comfy_aimdo.torch, "aimdo_to_tensor", _to_tensor)
    monkeypatch.setattr(comfy_aimdo.host_buffer, "HostBuffer", lambda *_: Mock(size=0))
    monkeypatch.setattr(comfy.pinned_memory, "pin_memory", lambda *_, **__: None)
