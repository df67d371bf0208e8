"""The shipped workflows, and how to run them on small models."""

import json
import os

from safetensors.torch import load_file, save_file

from .. import CHECKOUT
from ..seeded import models
from ..seeded.architectures import ARCHITECTURES
from ..seeded.popular import JOBS

FOLDER = CHECKOUT / "workflows"
# SD1.5 first, since it fills the store for the one that only loads.
NAMES = sorted((path.stem for path in FOLDER.glob("*.json")), key=lambda n: (n != "SD1.5", n))
# By the start of a file's name. SDXL's checkpoint cannot be small, so SD1.5's stands in for it.
_STAND_INS = {
    "checkpoints": {"ltx": "tiny_ltx23_whole", "": "small_sd15"},
    "controlnet": {"": "small_controlnet"},
    "loras": {
        "Qwen": "tiny_qwen_edit_2509_lora", "wan": "tiny_wan22_lora", "pixel": "small_lora_other",
        "": "small_lora",
    },
    "diffusion_models": {
        "flux": "small_flux", "wan2.1": "small_wan", "wan2.2": "tiny_wan22_scaled",
        "z_image": "tiny_z_image", "qwen": "tiny_qwen_edit_2509_fp8", "minimax": "tiny_h3_convrot",
    },
    "vae": {"ae": "small_flux_vae", "wan": "small_wan_vae", "qwen": "small_wan_vae"},
}  # fmt: skip
#: The families in `JOBS`, by the start of their models' names.
_POPULAR = {
    "z_image": "z_image", "qwen": "qwen_edit_2509", "wan2.2": "wan22", "minimax": "h3",
    "ltx": "ltx23",
}  # fmt: skip
_SMALLER = {
    "width": 64, "height": 64, "length": 5, "frames_number": 5, "megapixels": 0.01, "steps": 2,
}  # fmt: skip


def read(name, folder=FOLDER):
    return json.loads((folder / f"{name}.json").read_text(encoding="utf-8"))


def models_of(template):
    return [model for node in template["nodes"] for model in node["properties"].get("models", ())]


def _by_start(table, name):
    return next((value for start, value in table.items() if name.startswith(start)), None)


def provide_models(target, small_models):
    """Under the names that the templates ask for. `shrunk` replaces those that stay empty."""
    for family in _POPULAR.values():
        JOBS[family].write(small_models, JOBS[family].tiny, lora=family != "ltx23")
    _write_ltx_checkpoint(small_models)
    for model in (model for name in NAMES for model in models_of(read(name))):
        folder, path = model["directory"], target / model["directory"] / model["name"]
        path.parent.mkdir(parents=True, exist_ok=True)
        if not (small := _by_start(_STAND_INS.get(folder, {}), path.name)):
            path.touch()
        elif not path.exists():
            path.symlink_to(small_models / folder / f"{small}.safetensors")


def _write_ltx_checkpoint(root):
    parts = {
        "model.diffusion_model.": root / "diffusion_models" / "tiny_ltx23_scaled.safetensors",
        "vae.": models.write(root, "small_ltx2_vae"),
    }
    tensors = {at + key: it for at, path in parts.items() for key, it in load_file(path).items()}
    described = [models.metadata(name)["config"] for name in ("tiny_ltx23", "small_ltx2_vae")]
    config = json.dumps(json.loads(described[0]) | json.loads(described[1]))
    save_file(tensors, root / "checkpoints" / "tiny_ltx23_whole.safetensors", {"config": config})


def comparable(prompt):
    """Each node's class and inputs. Save Video's `codec` is `format.codec` from 0.33.0 on."""
    return {
        node: (
            spec["class_type"],
            {name.removeprefix("format."): value for name, value in spec["inputs"].items()},
        )
        for node, spec in prompt.items()
    }


def _family(prompt):
    """Its name in `JOBS`, or None."""
    inputs = [spec["inputs"] for spec in prompt.values()]
    files = [it[name] for it in inputs for name in ("unet_name", "ckpt_name") if name in it]
    return _by_start(_POPULAR, files[0]) if files else None


def compiles(prompt):
    """The popular families take long to compile, and so do only with ALL_FAMILIES."""
    return not _family(prompt) or bool(os.environ.get("ALL_FAMILIES"))


def shrunk(prompt):
    """An API workflow with a tiny picture, few steps, and seeded noise for a large text encoder."""
    kinds = {spec["class_type"] for spec in prompt.values()}
    # Approximate Model skips nothing in a short run, and each of two experts needs a step.
    steps = 12 if "WarmstartApproximateModel" in kinds else 4 if "KSamplerAdvanced" in kinds else 2
    smaller, family = _SMALLER | {"steps": steps}, _family(prompt)
    architecture = ARCHITECTURES[JOBS[family].tiny if family else "tiny_kontext"]
    result = {}
    for node, spec in prompt.items():
        inputs = {name: smaller.get(name, value) for name, value in spec["inputs"].items()}
        kind, inputs = _stand_in(spec["class_type"], inputs, architecture, family)
        if kind == "WarmstartCompileModel" and not compiles(prompt):
            kind, inputs = "WarmstartLoadCompiledCache", {"model": inputs["model"], "cache": "auto"}
        result[node] = {"class_type": kind, "inputs": inputs}
    return result


def _stand_in(kind, inputs, architecture, family):
    match kind, inputs:
        case (("CLIPLoader" | "DualCLIPLoader" | "LTXAVTextEncoderLoader"), _):
            options = architecture.options if family else {"pooled_output": (1, 768)}
            if family == "qwen_edit_2509":
                options = architecture.pictures(architecture.latent(64, 64, 1), 1)
            return "SeededClip", {"width": architecture.text, "options": json.dumps(options)}
        case "TextEncodeQwenImageEditPlus", _:  # it would give the VAE a megapixel
            return kind, {name: value for name, value in inputs.items() if name != "vae"}
        case "UNETLoader", {"unet_name": name} if not architecture.detected:
            settings = json.dumps(architecture.settings)
            return "NarrowLoader", {"unet_name": name, "settings": settings}
        case "VAELoader", {"vae_name": name} if family == "h3":
            return "NoiseVae" if "audio" in name else "NarrowH3Vae", {}
        case "WarmstartVaeSpeedup", _:  # its timing would run the VAE several times
            return kind, inputs | {"measure": False}
        case "LTXVAudioVAELoader", _:
            return "NoiseVae", {}
    return kind, inputs
