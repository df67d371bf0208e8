"""Reads a LoRA file into RAM, or says what is wrong with it."""

import json
import struct
from pathlib import Path
from typing import Any

import comfy.utils
import torch
from torch import Tensor

from warmstart.base.errors import summary

MAX_HEADER_BYTES = 100_000_000  # the safetensors format's own limit
_ALIGNMENT = 256
_AGAIN = "Download or copy it again."


class BadLora(ValueError):
    """The message names the file, the cause and the remedy."""


def read(path: Path, name: str) -> tuple[dict[str, Any], Tensor, Any]:
    """The file's tensors, the one buffer that they are all views of, and its metadata.

    Nothing refers to the file afterwards, so a trainer may overwrite it.
    """
    try:
        problem = _problem(path)
        if problem is None:
            content, metadata = comfy.utils.load_torch_file(
                str(path), safe_load=True, return_metadata=True
            )
            return *_pack(content), metadata
    except OSError as error:
        problem = f"cannot be read ({error.strerror or error})."
    except Exception as error:
        problem = f"is damaged or cut off ({summary(error)}). {_AGAIN}"
    raise BadLora(f"Warmstart: the LoRA {name!r} {problem}")


def _problem(path: Path) -> str | None:
    """Under dynamic VRAM, ComfyUI maps a file without checking its length."""
    size = path.stat().st_size
    with path.open("rb") as file:
        start = file.read(64)
        if not start:
            return f"is empty. {_AGAIN}"
        if start.startswith(b"version https://git-lfs"):
            return "is a Git LFS pointer, not the file itself. Run `git lfs pull`, or download it."
        if path.suffix.lower() not in (".safetensors", ".sft"):
            return None
        if len(start) < 9:
            return f"is cut off after {size} bytes. {_AGAIN}"
        (length,) = struct.unpack("<Q", start[:8])
        if length > MAX_HEADER_BYTES or start[8:].lstrip()[:1] != b"{":
            page = start.lstrip(b"\xef\xbb\xbf \t\r\n").startswith((b"<", b"{"))
            what = "a web page or an error message" if page else "some other kind of file"
            return f"is not a safetensors file, but {what}. {_AGAIN}"
        if size < 8 + length:
            return f"is cut off inside its header, after {size:,} bytes. {_AGAIN}"
        file.seek(8)
        header = json.loads(file.read(length))
    ends = [entry["data_offsets"][1] for key, entry in header.items() if key != "__metadata__"]
    if size < (whole := 8 + length + max(ends, default=0)):
        return f"is cut off: it has {size:,} of {whole:,} bytes. {_AGAIN}"
    return None


def _pack(content: dict[str, Any]) -> tuple[dict[str, Any], Tensor]:
    tensors = {key: value for key, value in content.items() if isinstance(value, Tensor)}
    sizes = [-(-tensor.nbytes // _ALIGNMENT) * _ALIGNMENT for tensor in tensors.values()]
    buffer = torch.empty(sum(sizes), dtype=torch.uint8, device="cpu")
    packed = dict(content)
    for (key, tensor), part in zip(tensors.items(), buffer.split(sizes), strict=False):
        view = part[: tensor.nbytes].view(tensor.dtype).view(tensor.shape)
        packed[key] = view.copy_(tensor.detach())
    return packed, buffer
