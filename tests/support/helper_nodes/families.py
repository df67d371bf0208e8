"""Nodes that stand in for the text encoders and the real width of ComfyUI's model families."""

import json
import sys
import zlib
from types import SimpleNamespace

import comfy.model_detection
import torch

import nodes

from . import _set, node


@node("MODEL", unet_name="STRING", settings="STRING")
def NarrowLoader(unet_name, settings):
    """The stock loader, told the settings that it would otherwise take to be the real ones."""
    with _set(comfy.model_detection, "detect_unet_config", lambda *_, **__: json.loads(settings)):
        return nodes.UNETLoader().load_unet(unet_name, "default")[0]


@node("MODEL", unet_name="STRING", settings="STRING")
def ShallowLoader(unet_name, settings):
    """The stock loader, with settings that leave out a file's later blocks."""
    detect = comfy.model_detection.detect_unet_config

    def with_settings(*args, **kwargs):
        return detect(*args, **kwargs) | json.loads(settings)

    with _set(comfy.model_detection, "detect_unet_config", with_settings):
        return nodes.UNETLoader().load_unet(unet_name, "default")[0]


@node("CONDITIONING", text="STRING", width="INT", least="INT", options="STRING")
def SeededPrompt(text, width, least, options):
    """One token a word and three more, padded to `least`. In a shape, -1 is their number."""
    generator = torch.Generator().manual_seed(zlib.crc32(text.encode()))
    options, used = json.loads(options), len(text.split()) + 3
    if shown := options.get(
        "minimax_token_tags"
    ):  # each picture has a label, and tokens of its own
        tags = ([1] * 4 + [0] * shown["tokens"]) * shown["pictures"] + [1] * used
        options["minimax_token_tags"], used = torch.tensor(tags), len(tags)
    tokens = max(used, least)

    def make(name, value):
        if isinstance(value, dict):
            return {key: make(key, part) for key, part in value.items()}
        if not isinstance(value, list):
            return value
        if not isinstance(value[0], int):
            return [make(name, part) for part in value]
        shape = [tokens if size == -1 else size for size in value]
        if name == "concat_mask":
            return torch.ones(shape).index_fill(2, torch.tensor(0), 0)
        if "mask" in name:
            return (torch.arange(shape[1]) < used)[None].long()
        if "lyrics" in name and len(shape) == 2:
            return torch.randint(64, shape, generator=generator)
        noise = torch.randn(shape, generator=generator)
        return SimpleNamespace(penultimate_hidden_states=noise) if "vision" in name else noise

    made = make("options", options)
    return [[make("text", [1, tokens, width]), {"pooled_output": None} | made]]


@node("MODEL", model="MODEL", kind="STRING", amount="FLOAT")
def FamilyPatch(model, kind, amount):
    model = model.clone()
    if kind == "wan":  # as InfiniteTalk: the first patch leaves the second a note

        def note(given):
            given["transformer_options"]["note"] = given["q"].flatten(2) * given["k"].flatten(2)
            return given["x"]

        def add(given):
            options = given["transformer_options"]
            return given["x"] + options.pop("note") * amount * (1 + options["block_index"])

        model.set_model_attn1_patch(note)
        model.set_model_attn2_patch(add)
    elif kind == "qwen":
        model.set_model_attn1_patch(
            lambda q, k, v, extra_options, **_: {"v": v * amount / extra_options["img_slice"][0]}
        )
    return model


@node("LATENT", latent="LATENT")
def NoTolerance(latent):
    """From now on, every first result that has other bits than eager's counts as a mismatch."""
    tolerances = sys.modules["warmstart.torchutil.compare"]._TOLERANCE
    tolerances.update(dict.fromkeys(tolerances, 1e-12))
    return latent


@node("LATENT", latent="LATENT")
def KeepFirstFrame(latent):
    """As Wan22ImageToVideoLatent does with a start image."""
    mask = torch.ones_like(latent["samples"][:1, :1])
    mask[:, :, 0] = 0
    return latent | {"noise_mask": mask}
