"""Writes the small models again in the quantised formats that people download."""

import json
import os
from pathlib import Path

import torch
from safetensors.torch import load_file, save_file

from . import models


def _fp8(weight):
    scale = weight.abs().max() / 448
    return "float8_e4m3fn", (weight / scale).to(torch.float8_e4m3fn), scale


def _int8(weight):
    scale = weight.abs().max() / 127
    return "int8_tensorwise", (weight / scale).round().to(torch.int8), scale


FORMATS = {
    "small_flux_scaled": ("small_flux", _fp8),
    "small_flux_int8": ("small_flux", _int8),
    "small_sd15_scaled": ("small_sd15_other", _fp8),
}


def _is_packed(key, tensor):
    return tensor.ndim == 2 and "_blocks." in key and tensor.shape[1] % 32 == 0


def write_all(root: Path):
    for name, (source, quantise) in FORMATS.items():
        path = root / "diffusion_models" / f"{name}.safetensors"
        if path.exists():
            continue
        tensors = load_file(models.write(root, source))
        for key, tensor in list(tensors.items()):
            if _is_packed(key, tensor):
                kind, tensors[key], tensors[f"{key}_scale"] = quantise(tensor.float())
                text = bytearray(json.dumps({"format": kind}).encode())
                tensors[key.replace(".weight", ".comfy_quant")] = torch.tensor(text).byte()
        save_file(tensors, draft := path.with_suffix(f".{os.getpid()}.part"))
        draft.replace(path)


def write_gguf(target: Path, root: Path, name: str, source: str, architecture: str):
    """Its layers take turns among several types, as in the mixed files that are published."""
    import gguf

    path = target / "diffusion_models" / f"{name}.gguf"
    path.parent.mkdir(parents=True, exist_ok=True)
    kinds = [gguf.GGMLQuantizationType[kind] for kind in ("Q8_0", "Q5_1", "Q4_0", "F16", "BF16")]
    writer = gguf.GGUFWriter(path, architecture)
    for index, (key, tensor) in enumerate(load_file(models.write(root, source)).items()):
        packed = _is_packed(key, tensor)
        kind = kinds[index % len(kinds)] if packed else gguf.GGMLQuantizationType.F32
        data = gguf.quants.quantize(tensor.float().numpy(), kind)
        writer.add_tensor(key.removeprefix("model.diffusion_model."), data, raw_dtype=kind)
    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.write_tensors_to_file()
    writer.close()
