"""Writes seeded random model files that ComfyUI's stock loaders accept.

No layer is left at zero, so every weight takes part in every comparison.
"""

import json
import math
import os
import re
import struct
import subprocess
import sys
import zlib
from concurrent.futures import ThreadPoolExecutor
from functools import partial
from pathlib import Path

import torch

from .. import import_comfyui
from . import vaes
from .architectures import ARCHITECTURES, SAME_FILE

_CODES = {
    torch.float32: "F32", torch.float16: "F16", torch.bfloat16: "BF16", torch.int8: "I8",
    torch.uint8: "U8", torch.float8_e4m3fn: "F8_E4M3", torch.float8_e5m2: "F8_E5M2",
}  # fmt: skip
_META = torch.device("meta")


def _shapes(module, prefix=""):
    return {prefix + name: tuple(tensor.shape) for name, tensor in module.state_dict().items()}


def _ops():
    import comfy.ops

    return comfy.ops.disable_weight_init


def _unet_settings(mult, res_blocks, depths, middle, xl):
    heads = {"num_head_channels": 64} if xl else {"num_heads": 8}
    labels = {"num_classes": "sequential", "adm_in_channels": 2816} if xl else {}
    return dict(
        image_size=32, in_channels=4, model_channels=320, channel_mult=mult,
        num_res_blocks=[res_blocks] * len(mult), use_spatial_transformer=True, legacy=False,
        transformer_depth=[d for d in depths for _ in range(res_blocks)],
        transformer_depth_output=[d for d in depths for _ in range(res_blocks + 1)],
        transformer_depth_middle=middle, context_dim=2048 if xl else 768,
        use_linear_in_transformer=xl, device=_META, operations=_ops(), **heads, **labels,
    )  # fmt: skip


def _unet(*shape, xl=False):
    from comfy.ldm.modules.diffusionmodules.openaimodel import UNetModel

    return _shapes(
        UNetModel(out_channels=4, **_unet_settings(*shape, xl)), "model.diffusion_model."
    )


def _controlnet(*shape, xl=False):
    from comfy.cldm.cldm import ControlNet

    return _shapes(ControlNet(hint_channels=3, **_unet_settings(*shape, xl)), "control_model.")


def _clip(prefix, config="sd1_clip_config.json"):
    import comfy.clip_model

    settings = json.loads(Path(comfy.clip_model.__file__).with_name(config).read_text())
    return _shapes(comfy.clip_model.CLIPTextModel(settings, None, _META, _ops()), prefix)


def _t5():
    import comfy.text_encoders.t5 as t5

    settings = json.loads(Path(t5.__file__).with_name("t5_config_xxl.json").read_text())
    return _shapes(t5.T5(settings, None, _META, _ops()))


def _vae(latent=4, prefix="first_stage_model."):
    from comfy.ldm.models.autoencoder import AutoencoderKL

    settings = dict(
        double_z=True, z_channels=latent, resolution=256, in_channels=3, out_ch=3, ch=128,
        ch_mult=[1, 2, 4, 4], num_res_blocks=2, attn_resolutions=[], dropout=0.0,
    )  # fmt: skip
    with _META:
        shapes = _shapes(AutoencoderKL(ddconfig=settings, embed_dim=latent), prefix)
    # Those of SD3 and Flux have no convolution around their latent.
    return {name: s for name, s in shapes.items() if latent == 4 or "quant_conv" not in name}


def _wan_vae(width):
    from comfy.ldm.wan.vae import WanVAE

    with _META:
        return _shapes(WanVAE(width, 16, temperal_downsample=[False, True, True]))


def _wan22_vae():
    from comfy.ldm.wan.vae2_2 import WanVAE

    with _META:
        return _shapes(WanVAE(z_dim=48, temperal_downsample=[False, True, True]))


def _flux(width, double, single):
    from comfy.ldm.flux.model import Flux

    model = Flux(
        in_channels=16, out_channels=16, vec_in_dim=768, context_in_dim=4096, hidden_size=width,
        mlp_ratio=4.0, num_heads=width // 128, depth=double, depth_single_blocks=single,
        axes_dim=[16, 56, 56], theta=10000, patch_size=2, qkv_bias=True, guidance_embed=True,
        txt_ids_dims=[], device=_META, operations=_ops(),
    )  # fmt: skip
    return _shapes(model)


def _wan():
    from comfy.ldm.wan.model import WanModel

    return _shapes(
        WanModel(dim=128, ffn_dim=256, num_heads=1, num_layers=3, device=_META, operations=_ops())
    )


def _transformer(architecture):
    import comfy.supported_models
    from comfy.ldm.audio.embedders import NumberConditioner

    beside = {}
    if architecture.config == "StableAudio":  # its file also has what embeds a clip's length
        for name in ("start", "total"):
            prefix = f"conditioner.conditioners.seconds_{name}."
            beside |= NumberConditioner(768).state_dict(prefix=prefix)
    config = getattr(comfy.supported_models, architecture.config)(architecture.settings)
    config.set_inference_dtype(torch.bfloat16, None)
    device = "cpu" if architecture.config == "ACEStep15" else _META  # it reads its own buffers
    model = config.get_model(dict(beside), device=device).diffusion_model
    return _shapes(model) | {name: tuple(tensor.shape) for name, tensor in beside.items()}


def _transformer_lora(architecture):
    """On every linear layer that is in a list."""
    lora = {}
    for name, shape in _transformer(architecture).items():
        if len(shape) == 2 and re.search(r"\d\..*\.weight$", name):
            stem = f"diffusion_model.{name.removesuffix('.weight')}"
            lora[f"{stem}.lora_down.weight"] = (architecture.rank, shape[1])
            lora[f"{stem}.lora_up.weight"] = (shape[0], architecture.rank)
    return lora


def _lora():
    """For the small SD1.5: attention, a convolution, and a norm small enough to be reallocated."""
    shapes = {}
    for name, shape in _unet(*_SMALL_SD15).items():
        stem = name.removeprefix("model.").removesuffix(".weight")
        if name.endswith(("to_q.weight", "to_v.weight", "in_layers.2.weight")):
            shapes[f"{stem}.lora_down.weight"] = (4, *shape[1:])
            shapes[f"{stem}.lora_up.weight"] = (shape[0], 4, *(1 for _ in shape[2:]))
        elif name.endswith(("norm1.weight", "out_layers.0.weight")):
            shapes[f"{stem}.diff_b"] = shape
    return shapes


def _linear_lora(shapes, rank, prefix="model.diffusion_model."):
    """With kohya's keys, on every linear layer of every transformer block."""
    lora = {}
    for name, shape in shapes.items():
        if len(shape) == 2 and ("transformer_blocks" in name or "e_blocks" in name):
            stem = name.removeprefix(prefix).removesuffix(".weight").replace(".", "_")
            lora[f"lora_unet_{stem}.lora_down.weight"] = (rank, shape[1])
            lora[f"lora_unet_{stem}.lora_up.weight"] = (shape[0], rank)
    return lora


def _sd15(*shape):
    return _unet(*shape) | _clip("cond_stage_model.transformer.") | _vae()


def _sdxl():
    second = _clip("conditioner.embedders.1.model.transformer.", "clip_config_bigg.json")
    first = _clip("conditioner.embedders.0.transformer.")
    return _unet(*_SDXL, xl=True) | first | second | _vae()


_SMALL_SD15 = ([1, 1], 1, [1, 1], 1)
_SD15 = ([1, 2, 4, 4], 2, [1, 1, 1, 0], 1)
_SDXL = ([1, 2, 4], 2, [0, 2, 10], 10)
# name: folder, shapes, dtype
FILES = {
    "small_sd15": ("checkpoints", lambda: _sd15(*_SMALL_SD15), torch.float16),
    "small_sd15_other": ("diffusion_models", lambda: _unet(*_SMALL_SD15), torch.float16),
    "small_sdxl": (
        "diffusion_models",
        lambda: _unet([1, 1, 1], 2, [0, 1, 2], 1, xl=True),
        torch.float16,
    ),
    "small_wide": ("diffusion_models", lambda: _unet([1, 2], 1, [1, 0], -1), torch.float16),
    "small_flux": ("diffusion_models", lambda: _flux(128, 2, 2), torch.bfloat16),
    "small_wan": ("diffusion_models", _wan, torch.bfloat16),
    "small_controlnet": ("controlnet", lambda: _controlnet(*_SMALL_SD15), torch.float16),
    "small_lora": ("loras", _lora, torch.float16),
    "small_lora_other": ("loras", _lora, torch.float16),
    "small_lora_linear": ("loras", lambda: _linear_lora(_unet(*_SMALL_SD15), 8), torch.float16),
    "small_flux_lora": ("loras", lambda: _linear_lora(_flux(128, 2, 2), 4), torch.bfloat16),
    "small_flux_vae": ("vae", lambda: _vae(16, ""), torch.bfloat16),
    "small_wan_vae": ("vae", lambda: _wan_vae(16), torch.bfloat16),
    "sd_vae": ("vae", lambda: _vae(4, ""), torch.float16),
    "wan_vae": ("vae", lambda: _wan_vae(96), torch.bfloat16),
    "wan22_vae": ("vae", _wan22_vae, torch.bfloat16),
    "sd15": ("checkpoints", lambda: _sd15(*_SD15), torch.float16),
    "sdxl": ("checkpoints", _sdxl, torch.float16),
    "flux": ("diffusion_models", lambda: _flux(3072, 19, 38), torch.bfloat16),
    "clip_l": ("text_encoders", lambda: _clip(""), torch.float16),
    "t5xxl": ("text_encoders", _t5, torch.float16),
}
FILES |= vaes.FILES
FILES["sdxl_2"] = FILES["sdxl"]
FILES["sdxl_controlnet"] = ("controlnet", lambda: _controlnet(*_SDXL, xl=True), torch.float16)
for _name in ("a", "b"):
    FILES[f"sd15_lora_{_name}"] = ("loras", lambda: _linear_lora(_unet(*_SD15), 32), torch.float16)
    FILES[f"sdxl_lora_{_name}"] = (
        "loras", lambda: _linear_lora(_unet(*_SDXL, xl=True), 64), torch.float16,
    )  # fmt: skip
    FILES[f"flux_lora_{_name}"] = (
        "loras", lambda: _linear_lora(_flux(3072, 19, 38), 64), torch.bfloat16,
    )  # fmt: skip
for _name, _it in ARCHITECTURES.items():
    if _name not in SAME_FILE:
        FILES[_name] = ("diffusion_models", partial(_transformer, _it), torch.bfloat16)
    FILES.setdefault(f"{_name}_lora", ("loras", partial(_transformer_lora, _it), torch.bfloat16))
FOLDERS = sorted({folder for folder, _, _ in FILES.values()})
SMALL = [name for name in FILES if name.startswith("small_")]


def _values(file, name, shape, device):
    generator = torch.Generator(device).manual_seed(zlib.crc32(f"{file} {name}".encode()))
    noise = torch.randn(shape, generator=generator, device=device)
    if name.endswith(vaes.SPREADS):
        return 1 + 0.1 * noise
    if len(shape) == 1 or name.endswith("gamma"):
        return 1 + 0.1 * noise if name.endswith(("weight", "scale", "gamma")) else 0.1 * noise
    return noise.mul_((0.5 if "lora_up" in name else 1) / math.sqrt(math.prod(shape[1:])))


def _dtype(name, key):
    others = ARCHITECTURES[name].dtypes if name in ARCHITECTURES else {}
    found = (getattr(torch, kind) for pattern, kind in others.items() if re.search(pattern, key))
    return next(found, FILES[name][2])


def metadata(name: str) -> dict:
    if name in ARCHITECTURES and ARCHITECTURES[name].described:
        return {"config": json.dumps({"transformer": ARCHITECTURES[name].settings})}
    return vaes.METADATA.get(name, {})


def seeded(name: str):
    """The shapes of one file of `FILES`, and a function that makes each of its tensors."""
    import_comfyui()
    shapes, large = FILES[name][1](), not name.startswith(("small_", "tiny_"))
    device = "cuda" if large and torch.cuda.is_available() else "cpu"
    return shapes, lambda key: _values(name, key, shapes[key], device).to(_dtype(name, key))


def write(root: Path, name: str, suffix="", pack=lambda key, tensor: {key: tensor}) -> Path:
    """Write one file of `FILES` under `root`, a few tensors at a time, unless it is there.

    `pack` gives the tensors that are stored for one. It must also take those without values.
    """
    name = SAME_FILE.get(name, name)
    path = root / FILES[name][0] / f"{name}{suffix}.safetensors"
    if path.exists():
        return path
    (shapes, make), header, offset = seeded(name), {}, 0
    for key, shape in shapes.items():
        blank = torch.empty(shape, dtype=_dtype(name, key), device=_META)
        for stored, like in pack(key, blank).items():
            place = [offset, offset := offset + like.nbytes]
            header[stored] = dict(dtype=_CODES[like.dtype], shape=like.shape, data_offsets=place)
    if described := metadata(name):
        header["__metadata__"] = described
    text = json.dumps(header).encode()
    text += b" " * (-len(text) % 8)
    path.parent.mkdir(parents=True, exist_ok=True)
    draft = path.with_suffix(f".{os.getpid()}.part")  # another test process may be at it too
    draft.write_bytes(struct.pack("<Q", len(text)) + text)

    def write_tensor(key):
        with draft.open("r+b") as file:
            for stored, values in pack(key, make(key)).items():
                file.seek(8 + len(text) + header[stored]["data_offsets"][0])
                file.write(values.flatten().view(torch.uint8).cpu().numpy().data)

    with ThreadPoolExecutor(8) as pool:
        list(pool.map(write_tensor, shapes))
    return draft.replace(path)


def write_at_once(root: Path, names):
    """Each in a process of its own, which takes its CUDA context with it."""
    names = dict.fromkeys(SAME_FILE.get(name, name) for name in names)
    missing = [n for n in names if not (root / FILES[n][0] / f"{n}.safetensors").exists()]
    writers = [subprocess.Popen([sys.executable, "-m", __name__, str(root), n]) for n in missing]
    if any([writer.wait() for writer in writers]):  # noqa: C419  (it waits for all)
        raise RuntimeError(f"Not every model could be written to {root}.")


if __name__ == "__main__":
    for file_name in sys.argv[2:]:
        write(Path(sys.argv[1]), file_name)
