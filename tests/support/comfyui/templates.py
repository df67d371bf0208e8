"""The shipped workflows, and how to run them on small models."""

import json

from .. import CHECKOUT

FOLDER = CHECKOUT / "workflows"
# SD1.5 first, since it fills the store for the one that only loads.
NAMES = sorted((path.stem for path in FOLDER.glob("*.json")), key=lambda n: (n != "SD1.5", n))
# By the start of a file's name. SDXL's checkpoint cannot be small, so SD1.5's stands in for it.
_STAND_INS = {
    "checkpoints": {"": "small_sd15"},
    "controlnet": {"": "small_controlnet"},
    "loras": {"pixel": "small_lora_other", "": "small_lora"},
    "diffusion_models": {"flux": "small_flux", "wan": "small_wan"},
    "vae": {"ae": "small_flux_vae", "wan": "small_wan_vae"},
}
_SMALLER = {"width": 64, "height": 64, "length": 5, "steps": 2}


def read(name, folder=FOLDER):
    return json.loads((folder / f"{name}.json").read_text(encoding="utf-8"))


def models_of(template):
    return [model for node in template["nodes"] for model in node["properties"].get("models", ())]


def provide_models(target, small_models):
    """Under the names that the templates ask for. `shrunk` takes the text encoders out."""
    for model in (model for name in NAMES for model in models_of(read(name))):
        folder, path = model["directory"], target / model["directory"] / model["name"]
        path.parent.mkdir(parents=True, exist_ok=True)
        if folder == "text_encoders":
            path.touch()
        elif not path.exists():
            small = next(v for k, v in _STAND_INS[folder].items() if path.name.startswith(k))
            path.symlink_to(small_models / folder / f"{small}.safetensors")


def comparable(prompt):
    """Each node's class and inputs. Save Video's `codec` is `format.codec` from 0.33.0 on."""
    return {
        node: (
            spec["class_type"],
            {name.removeprefix("format."): value for name, value in spec["inputs"].items()},
        )
        for node, spec in prompt.items()
    }


def shrunk(prompt):
    """An API workflow with a tiny picture, two steps, and seeded noise in place of T5."""
    result = {}
    for node, spec in prompt.items():
        kind, inputs = spec["class_type"], spec["inputs"]
        inputs = inputs | {name: value for name, value in _SMALLER.items() if name in inputs}
        if kind == "CLIPTextEncode" and "CLIPLoader" in prompt[inputs["clip"][0]]["class_type"]:
            kind, inputs = "SeededConditioning", dict(text=inputs["text"], width=4096, pooled=768)
        result[node] = {"class_type": kind, "inputs": inputs}
    return result
