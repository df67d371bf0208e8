"""Reads a LoRA file into RAM, or says what is wrong with it."""

import re
from pathlib import Path
from typing import Any

import comfy.utils
import torch
from torch import Tensor

from warmstart.base.errors import summary

_SAFETENSORS = re.compile(rb".{4}\0{4}\s*\{", re.DOTALL)  # a length in eight bytes, and then JSON
_ALIGNMENT = 256
_AGAIN = "Download or copy it again."


class BadLora(ValueError):
    """The message names the file, the cause and the remedy."""


def read(path: Path, name: str) -> tuple[dict[str, Any], Tensor, Any]:
    """The file's tensors, the one buffer that they are all views of, and its metadata.

    Nothing refers to the file afterwards, so a trainer may overwrite it.
    """
    try:
        with path.open("rb") as file:
            problem = _other_kind_of_file(file.read(64), path.suffix.lower())
        if problem is None:
            content, metadata = comfy.utils.load_torch_file(
                str(path), safe_load=True, return_metadata=True
            )
            return *_pack(content), metadata
    except OSError as error:
        problem = f"cannot be read ({error.strerror or error})."
    except Exception as error:
        problem = f"is cut off or damaged ({summary(error)}). {_AGAIN}"
    raise BadLora(f"Warmstart: the LoRA {name!r} {problem}")


def _other_kind_of_file(start: bytes, suffix: str) -> str | None:
    """Names what failed downloads leave behind, which a loader would only call damaged."""
    if not start:
        return f"is empty. {_AGAIN}"
    if start.startswith(b"version https://git-lfs"):
        return "is a Git LFS pointer, not the file itself. Run `git lfs pull`, or download it."
    if suffix not in (".safetensors", ".sft") or len(start) <= 8 or _SAFETENSORS.match(start):
        return None
    page = start.lstrip(b"\xef\xbb\xbf \t\r\n").startswith((b"<", b"{"))
    what = "a web page or an error message" if page else "some other kind of file"
    return f"is not a safetensors file, but {what}. {_AGAIN}"


def _pack(content: dict[str, Any]) -> tuple[dict[str, Any], Tensor]:
    tensors = {key: value for key, value in content.items() if isinstance(value, Tensor)}
    sizes = [-(-tensor.nbytes // _ALIGNMENT) * _ALIGNMENT for tensor in tensors.values()]
    buffer = torch.empty(sum(sizes), dtype=torch.uint8, device="cpu")
    packed = dict(content)
    for (key, tensor), part in zip(tensors.items(), buffer.split(sizes), strict=False):
        view = part[: tensor.nbytes].view(tensor.dtype).view(tensor.shape)
        packed[key] = view.copy_(tensor.detach())
    return packed, buffer
