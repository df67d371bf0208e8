"""What people do to a model, as settings for a `compare` function. Used on the CPU and the GPU."""

from dataclasses import dataclass
from functools import partial

from .workflows import error, with_controlnet, with_hook_lora


@dataclass(frozen=True)
class Scenario:
    """`node(value)` gives a node for the MODEL, and `edit(graph, inputs, value)` rewires."""

    values: tuple[float, float]
    node: object = None
    edit: object = None
    model: str = "small_sd15"
    steps: int = 2
    uncompiled: str | None = None  # why some blocks are expected to run eagerly

    def settings(self, value, side="after"):
        settings = {"model": self.model, "steps": self.steps}
        if self.node is not None:
            settings[side] = [self.node(value)]
        if self.edit is not None:
            settings["edit"] = lambda graph, inputs: self.edit(graph, inputs, value)
        return settings | {"uncompiled": self.uncompiled is not None}


def patch(kind):
    return lambda amount: ("Patch", {"kind": kind, "amount": amount})


def _hook(kind):
    return lambda amount: ("Meddle", {"kind": kind, "amount": amount, "from_step": 0})


def _stock(class_type, setting, **fixed):
    return lambda value: (class_type, {setting: value, **fixed})


def _two_controlnets(graph, inputs, strength):
    with_controlnet(graph, inputs)
    with_controlnet(graph, inputs, strength=strength, color=0xF02010, end=0.5)


def _image(graph, inputs):
    size = graph[graph.find("EmptyLatentImage")]["inputs"]
    size = {name: size[name] for name in ("width", "height", "batch_size")}
    vae = [graph.find("CheckpointLoaderSimple"), 2]
    return graph.add("EmptyImage", **size, color=0x80C040), vae


def _mask(graph, share):
    whole = graph.add("SolidMask", value=0.0, width=64, height=64)
    part = graph.add("SolidMask", value=1.0, width=int(64 * share), height=64)
    return graph.add("MaskComposite", destination=whole, source=part, x=0, y=0, operation="add")


def _start_from(graph, inputs, latent):
    graph[inputs["latent_image"][0]]["inputs"]["latent"] = latent


def image_to_image(graph, inputs, denoise):
    pixels, vae = _image(graph, inputs)
    _start_from(graph, inputs, graph.add("VAEEncode", pixels=pixels, vae=vae))
    inputs["denoise"] = denoise


def _inpaint(graph, inputs, share):
    pixels, vae = _image(graph, inputs)
    settings = {"pixels": pixels, "vae": vae, "mask": _mask(graph, share), "grow_mask_by": 0}
    _start_from(graph, inputs, graph.add("VAEEncodeForInpaint", **settings))


def _add_prompt(graph, inputs, class_type, **settings):
    clip = [graph.find("CheckpointLoaderSimple"), 1]
    prompt = graph.add("CLIPTextEncode", clip=clip, text="a green hill")
    part = graph.add(class_type, conditioning=prompt, strength=3.0, **settings)
    inputs["positive"] = graph.add(
        "ConditioningCombine", conditioning_1=inputs["positive"], conditioning_2=part
    )


def _area(graph, inputs, share):
    area = {"x": 0.0, "y": 0.0, "width": share, "height": 1.0}
    _add_prompt(graph, inputs, "ConditioningSetAreaPercentage", **area)


def _masked(graph, inputs, share):
    settings = {"mask": _mask(graph, share), "set_cond_area": "default"}
    _add_prompt(graph, inputs, "ConditioningSetMask", **settings)


_SKIPPING = {"double_layers": "0", "single_layers": "1", "rescaling_scale": 0.0}
_FREEU = {"b1": 1.3, "s1": 0.9, "s2": 0.2}
_WHOLE_RUN = {"start_percent": 0.0, "end_percent": 1.0}
PATCHES = {
    "controlnet": Scenario((1.0, 0.3), edit=lambda g, i, s: with_controlnet(g, i, strength=s)),
    "two_controlnets": Scenario((0.5, 1.5), edit=_two_controlnets),
    "img2img": Scenario((0.5, 0.8), edit=image_to_image),
    "inpainting": Scenario((0.25, 0.75), edit=_inpaint),
    "area": Scenario((0.5, 0.75), edit=_area),
    "mask": Scenario((0.25, 0.75), edit=_masked),
    "hook_lora": Scenario((1.0, -0.5), edit=with_hook_lora),
    "freeu": Scenario((1.3, 2.0), _stock("FreeU_V2", "b2", **_FREEU), model="small_wide"),
    "pag": Scenario((3.0, 30.0), _stock("PerturbedAttentionGuidance", "scale")),
    "sag": Scenario((2.0, 5.0), _stock("SelfAttentionGuidance", "scale", blur_sigma=2.0)),
    "slg": Scenario(
        (3.0, 9.0), _stock("SkipLayerGuidanceDiT", "scale", **_SKIPPING, **_WHOLE_RUN),
        model="small_flux",
    ),
    "image_prompt": Scenario((1.0, 3.0), patch("adapter")),
    "attention_inputs": Scenario((3.0, -2.0), patch("inputs")),
    "longer_prompt": Scenario((3.0, -2.0), patch("longer"), uncompiled="changes the shape"),
    "attention_output": Scenario((3.0, -2.0), patch("output")),
    "override": Scenario((0.2, 2.0), patch("override")),
    "flux_override": Scenario((-9.0, 9.0), patch("override"), model="small_flux"),
    "flux_attention": Scenario((-40.0, 40.0), patch("flux"), model="small_flux"),
    "easycache": Scenario(
        (1.0, 3.0), _stock("EasyCache", "reuse_threshold", verbose=False, **_WHOLE_RUN), steps=8
    ),
    "block_replacement": Scenario((0.2, -1.0), patch("block"), model="small_flux"),
    "block_hook": Scenario((-2.0, 3.0), _hook("block_hook")),
    "inner_hook": Scenario((-4.0, 6.0), _hook("inner_hook")),
}  # fmt: skip


def add_change_and_remove(compare, server, scenario, visible):
    """`visible` is the least distance between two latents that counts as an effect."""
    plain = partial(compare, model=scenario.model, steps=scenario.steps)
    base = plain().latent
    first = compare(**scenario.settings(scenario.values[0], "before"))
    second = compare(**scenario.settings(scenario.values[1], "after"))
    assert min(error(first.latent, base), error(second.latent, first.latent)) > visible
    assert second.counted["traces"] == 0
    if scenario.uncompiled:
        assert any(scenario.uncompiled in message for message in server.status()["messages"])
    assert error(plain().latent, base) == 0
