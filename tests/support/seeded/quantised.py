"""Writes the seeded models in the quantised formats that people download."""

import json
import math
import os
import re
import subprocess
import sys
import zlib
from functools import cache, partial
from pathlib import Path

import torch

from .. import load_plugin
from . import models
from .architectures import ARCHITECTURES, SAME_FILE


def _fp8(weight, *, dtype=torch.float8_e4m3fn, input_bound=None, **settings):
    most = torch.finfo(dtype).max
    scale = weight.abs().max() / most
    parts = {"weight": (weight / scale).to(dtype), "weight_scale": scale}
    if input_bound:
        parts["input_scale"] = torch.full_like(scale, input_bound / most)
    return parts, {"format": str(dtype).removeprefix("torch."), **settings}


def _int8(weight, *, rotate=False, **settings):
    from warmstart.kernels.quantised.rounding import rotated

    group = next((n for n in (256, 64, 16) if rotate and weight.shape[1] % n == 0), 0)
    weight = rotated(weight, group)
    scale = (weight.abs().amax(1, keepdim=True) if rotate else weight.abs().max()) / 127
    settings |= {"convrot": True, "convrot_groupsize": group} if group else {}
    parts = {"weight": (weight / scale).round().to(torch.int8), "weight_scale": scale}
    return parts, {"format": "int8_tensorwise", **settings}


def _by_comfyui(name, layout, weight):
    """In a layout that Warmstart does not know."""
    from comfy.quant_ops import QuantizedTensor

    if weight.is_meta:
        return _shapes_by_comfyui(name, layout, weight.shape)
    parts = QuantizedTensor.from_float(weight.bfloat16(), layout).state_dict("weight")
    stored = {k: p.view(torch.uint8) if "e8m0" in str(p.dtype) else p for k, p in parts.items()}
    return stored, {"format": name}


@cache
def _shapes_by_comfyui(name, layout, shape):
    ones = torch.ones(shape, device="cuda" if torch.cuda.is_available() else "cpu")
    parts, description = _by_comfyui(name, layout, ones)
    return {key: part.to("meta") for key, part in parts.items()}, description


_SCALED = partial(_fp8, input_bound=32)
_ROTATED = partial(_int8, rotate=True)
_FULL = {"full_precision_matrix_mult": True}
#: The layers of a block take turns among a format's ways. None leaves one in 16 bits.
FORMATS = {
    "scaled": [_SCALED],
    "scaled_full": [partial(_SCALED, **_FULL)],  # as every card before the RTX 40 series runs it
    "int8": [_int8],
    "convrot": [_ROTATED],
    "mixed": [
        _SCALED, _ROTATED, None, partial(_SCALED, **_FULL), _fp8, partial(_ROTATED, **_FULL), _int8,
        partial(_SCALED, dtype=torch.float8_e5m2, **_FULL),  # no GPU multiplies two of that type
    ],
    "nvfp4": [partial(_by_comfyui, "nvfp4", "TensorCoreNVFP4Layout")],
    "mxfp8": [partial(_by_comfyui, "mxfp8", "TensorCoreMXFP8Layout")],
    "w4a4": [partial(_by_comfyui, "convrot_w4a4", "TensorCoreConvRotW4A4Layout")],
}  # fmt: skip
#: All of a model's layers take turns among these types.
GGUF = {
    "gguf": ["Q8_0", "Q4_K", "Q4_0", "F16", "Q5_K", "BF16", "Q6_K"],
    "gguf_rare": ["Q5_1", "Q8_0", "Q4_1"],
    "gguf_q8": ["Q8_0"],
    "gguf_q4k": ["Q4_K"],
}
# Where a block of each K type has its fp16 factors, and the spread of its values if the first is 1.
_K_TYPES = {"Q4_K": ({0: 1, 2: 7.5}, 260), "Q5_K": ({0: 1, 2: 15.5}, 530), "Q6_K": ({208: 1}, 1370)}


def _is_packed(key, shape):
    in_block = re.search(r"(blocks?|layers)\.\d.*\.weight$", key)
    return in_block and len(shape) == 2 and shape[1] % 16 == 0


def _pack(ways, key, tensor, dense="$^"):
    layer = re.sub(r"(blocks?|layers)\.\d+", "", key)
    way = ways[zlib.crc32(layer.encode()) % len(ways)]
    if way is None or re.search(dense, key) or not _is_packed(key, tensor.shape):
        return {key: tensor}
    parts, description = way(tensor.float())
    text = json.dumps(description)
    text += " " * (-len(text) % 4)  # so that all that follows it in the file stays aligned
    parts["comfy_quant"] = torch.tensor(bytearray(text.encode())).byte()
    return {key.removesuffix("weight") + name: part for name, part in parts.items()}


def convert(module, stored):
    """Puts ComfyUI's quantised layers in the place of a module's linear ones, as a loader would."""
    import comfy.ops

    kind = comfy.ops.mixed_precision_ops(
        compute_dtype=torch.float32, disabled=["mxfp8", "nvfp4"]
    ).Linear
    for path, layer in list(module.named_modules()):
        if isinstance(layer, torch.nn.Linear):
            packed = kind(layer.in_features, layer.out_features, layer.bias is not None, "cpu")
            prefix = f"blocks.0.{path}."
            content = _pack(FORMATS[stored], f"{prefix}weight", layer.weight.data)
            content = {key.removeprefix(prefix): tensor for key, tensor in content.items()}
            packed.load_state_dict(dict(layer.state_dict()) | content)
            module.set_submodule(path, packed.requires_grad_(False))
    return module


def gguf_bytes(kind, shape, generator, weight=None):
    """A matrix in one of GGUF's types. The package packs no K type, so those get random blocks."""
    import gguf

    (rows, width), device = shape, generator.device
    if kind in _K_TYPES:
        _, size = gguf.GGML_QUANT_SIZES[gguf.GGMLQuantizationType[kind]]
        blocks = torch.randint(
            256, (rows * width // 256, size), generator=generator, dtype=torch.uint8, device=device
        )
        factors, spread = _K_TYPES[kind]
        for place, factor in factors.items():
            value = torch.tensor([factor / spread / math.sqrt(width)], device=device)
            blocks[:, place : place + 2] = value.half().view(torch.uint8)
        return blocks.view(rows, -1).cpu()
    weight = torch.randn(shape, generator=generator) if weight is None else weight.float()
    if kind == "Q8_0" and weight.is_cuda:  # the package would take minutes over a large model
        blocks = weight.view(-1, 32)
        scales = blocks.abs().amax(1, keepdim=True) / 127
        parts = scales.half(), (blocks / scales).round().to(torch.int8)
        return torch.cat([part.view(torch.uint8) for part in parts], 1).view(rows, -1).cpu()
    packed = gguf.quants.quantize(weight.cpu().numpy(), gguf.GGMLQuantizationType[kind])
    return torch.from_numpy(packed)


def _write_gguf(path, name, kinds):
    import gguf

    path.parent.mkdir(parents=True, exist_ok=True)
    draft = path.with_suffix(f".{os.getpid()}.part")
    architecture = next((kind for kind in ("flux", "wan") if kind in name), "sd1")
    writer, (shapes, make) = gguf.GGUFWriter(draft, architecture), models.seeded(name)
    for index, (key, shape) in enumerate(shapes.items()):
        tensor, kind = make(key), kinds[index % len(kinds)] if _is_packed(key, shape) else "F32"
        kind = "Q8_0" if kind in _K_TYPES and shape[1] % 256 else kind
        data = (
            gguf_bytes(kind, shape, torch.Generator(tensor.device).manual_seed(index), tensor)
            if kind != "F32"
            else tensor.float().cpu()
        )
        stem = key.removeprefix("model.diffusion_model.")
        writer.add_tensor(stem, data.numpy(), raw_dtype=gguf.GGMLQuantizationType[kind])
    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.write_tensors_to_file()
    writer.close()
    draft.replace(path)


def write(root: Path, name: str, stored: str) -> None:
    """One file of `models.FILES` in one of the formats here, unless it is there."""
    load_plugin()
    name = SAME_FILE.get(name, name)
    if stored == "fp8":  # every tensor, and without scales
        models.write(root, name, "_fp8", lambda key, it: {key: it.to(torch.float8_e4m3fn)})
    elif stored in FORMATS:
        dense = {"dense": ARCHITECTURES[name].dense} if name in ARCHITECTURES else {}
        models.write(root, name, f"_{stored}", partial(_pack, FORMATS[stored], **dense))
    elif not (path := root / "diffusion_models" / f"{name}_{stored}.gguf").exists():
        _write_gguf(path, name, GGUF[stored])


def write_apart(root: Path, name: str, stored: str) -> None:
    """In a process of its own, which takes its CUDA context with it."""
    subprocess.run([sys.executable, "-m", __name__, str(root), name, stored], check=True)


if __name__ == "__main__":
    write(Path(sys.argv[1]), *sys.argv[2:])
