"""Builds API-format workflows."""

import itertools
import json

from ..seeded.architectures import ARCHITECTURES, SAME_FILE

COMPILE = ("WarmstartCompileModel", {})
_CHECKPOINTS = ("small_sd15", "sd15", "sdxl", *(f"sdxl_{n}" for n in range(2, 7)))
_TEXT_WIDTHS = {"small_sdxl": (2048, 1280), "small_flux": (4096, 768), "small_wan": (4096, 768)}
_fresh = itertools.count()


class Workflow(dict):
    def add(self, class_type, **inputs):
        """Adds a node and returns a link to its first output."""
        node = str(len(self) + 1)
        self[node] = {"class_type": class_type, "inputs": inputs}
        return [node, 0]

    def find(self, class_type):
        return next(node for node, spec in self.items() if spec["class_type"] == class_type)


def lora(name="small_lora", strength=1.0):
    return "LoraLoaderModelOnly", {"lora_name": f"{name}.safetensors", "strength_model": strength}


def switch(name="small_lora", strength=1.0):
    file = f"{name}.safetensors" if name else "None"
    return "WarmstartSwitchLora", {"lora_name": file, "strength_model": strength}


def approximate(level="medium"):
    return "WarmstartApproximateModel", {"level": level}


def with_controlnet(
    graph, inputs, *, strength=0.7, end=1.0, color=0x3080C0, name="small_controlnet"
):
    """It goes through Compile ControlNet if the workflow has Compile Model."""
    loaders = [[n, 0] for n, spec in graph.items() if spec["class_type"] == "ControlNetLoader"]
    net = loaders[0] if loaders else None
    net = net or graph.add("ControlNetLoader", control_net_name=f"{name}.safetensors")
    if any(spec["class_type"] == COMPILE[0] for spec in graph.values()):
        net = graph.add("WarmstartCompileControlNet", control_net=net)
    applied, _ = graph.add(
        "ControlNetApplyAdvanced", positive=inputs["positive"], negative=inputs["negative"],
        control_net=net,
        image=graph.add("EmptyImage", width=64, height=64, batch_size=1, color=color),
        strength=strength, start_percent=0.0, end_percent=end,
    )  # fmt: skip
    inputs.update(positive=[applied, 0], negative=[applied, 1])


def with_hook_lora(graph, inputs, strength=1.0):
    hooks = graph.add(
        "CreateHookLoraModelOnly", lora_name="small_lora.safetensors", strength_model=strength
    )
    inputs["positive"] = graph.add(
        "ConditioningSetProperties", cond_NEW=inputs["positive"], strength=1.0,
        set_cond_area="default", hooks=hooks,
    )  # fmt: skip


def stored_as(weight_dtype):
    def edit(graph, inputs):
        graph[graph.find("UNETLoader")]["inputs"]["weight_dtype"] = weight_dtype

    return edit


def exact_guidance(graph, inputs):
    """Flux embeds 1000 times its guidance. In bf16, 3500 rounds to 3504 and 4000 stays as it is.

    With random weights that one rounding would outweigh every other error.
    """
    inputs["positive"] = graph.add("FluxGuidance", conditioning=inputs["positive"], guidance=4.0)


def text_to_image(
    model="small_sd15", nodes=(), *, width=64, height=64, batch=1, prompt="a red fox", negative="",
    seed=1, steps=2, cfg=None, sampler="euler", checkpoint=None, decode=False, edit=None,
    frames=5, stored=None, pictures=1, guider=None,
):  # fmt: skip
    """`nodes` are (class, inputs) pairs that the MODEL passes through, in order.

    `edit(workflow, sampler_inputs)` may rewire the sampler. The result is a saved latent, and with
    a name for `decode` also an image. Any name in `ARCHITECTURES` is a `model` too. `stored` is
    one of the formats in `quantised`. `pictures` go to a model that takes any. With the class of
    a `guider`, the sampler is SamplerCustomAdvanced.
    """
    graph = Workflow()
    link, clip, vae = _load(graph, model, checkpoint, stored)
    for class_type, inputs in nodes:
        link = graph.add(class_type, model=link, **inputs)

    architecture = ARCHITECTURES.get(model)

    def encode(text):
        if architecture:
            given = architecture.pictures(architecture.latent(height, width, frames), pictures)
            return graph.add(
                "SeededPrompt", text=text, width=architecture.text, least=architecture.tokens,
                options=json.dumps(architecture.options | given),
            )  # fmt: skip
        if clip is not None:
            return graph.add("CLIPTextEncode", clip=clip, text=text)
        text_width, pooled = _TEXT_WIDTHS["_".join(model.split("_")[:2])]
        return graph.add("SeededConditioning", text=text, width=text_width, pooled=pooled)

    size = {"width": width, "height": height, "batch_size": batch}
    if architecture:
        latent = _seeded_latent(graph, architecture, batch, height, width, frames)
        cfg = cfg or architecture.cfg
    elif "wan" in model:
        latent = graph.add("EmptyHunyuanLatentVideo", length=frames, **size)
    else:
        latent = graph.add("EmptySD3LatentImage" if "flux" in model else "EmptyLatentImage", **size)
    inputs = {
        "model": link, "positive": encode(prompt), "negative": encode(negative),
        # ComfyUI would answer a repeated job from its cache.
        "latent_image": graph.add("Uncached", latent=latent, number=next(_fresh)),
        "seed": seed, "steps": steps, "cfg": cfg or (1.0 if "flux" in model else 5.0),
        "sampler_name": sampler, "scheduler": "simple", "denoise": 1.0,
    }  # fmt: skip
    if edit is not None:
        edit(graph, inputs)
    samples = _custom_sampler(graph, guider, inputs) if guider else graph.add("KSampler", **inputs)
    if architecture and architecture.sound:
        samples = graph.add("LTXVSeparateAVLatent", av_latent=samples)
    graph.add("SaveLatent", samples=samples, filename_prefix="latent")
    if decode:
        image = graph.add("VAEDecode", samples=samples, vae=vae)
        if decode is True:
            graph.add("Nothing", image=image)
        else:
            graph.add("SaveImage", images=image, filename_prefix=decode)
    return graph


def _custom_sampler(graph, guider, inputs):
    def given(*names):
        return {name: inputs[name] for name in names}

    is_basic = guider == "BasicGuider"
    prompts = (
        {"conditioning": inputs["positive"]} if is_basic else given("positive", "negative", "cfg")
    )
    return graph.add(
        "SamplerCustomAdvanced", noise=graph.add("RandomNoise", noise_seed=inputs["seed"]),
        guider=graph.add(guider, **given("model"), **prompts),
        sampler=graph.add("KSamplerSelect", **given("sampler_name")),
        sigmas=graph.add("BasicScheduler", **given("model", "scheduler", "steps", "denoise")),
        **given("latent_image"),
    )  # fmt: skip


def _seeded_latent(graph, architecture, batch, height, width, frames):
    def add(shape):
        return graph.add("SeededLatent", shape=" ".join(map(str, (batch, *shape))), seed=0)

    latent = add(architecture.latent(height, width, frames))
    if architecture.first_frame:
        latent = graph.add("KeepFirstFrame", latent=latent)
    if architecture.sound:
        sound = add(architecture.sound(frames))
        latent = graph.add("LTXVConcatAVLatent", video_latent=latent, audio_latent=sound)
    return latent


def two_experts(nodes=(), high="tiny_wan22_high", low="tiny_wan22_low", *, steps=4, **settings):
    """As Wan 2.2 samples: one model for the first half of the steps, and another for the rest."""
    graph = text_to_image(high, nodes, steps=steps, **settings)
    sampler = graph[graph.find("KSampler")]
    shared = {name: value for name, value in sampler["inputs"].items() if name != "denoise"}
    shared["noise_seed"] = shared.pop("seed")
    first = graph.add(
        "KSamplerAdvanced", **shared, add_noise="enable", start_at_step=0, end_at_step=steps // 2,
        return_with_leftover_noise="enable",
    )  # fmt: skip
    link, _, _ = _load(graph, low, None, settings.get("stored"))
    for class_type, inputs in nodes:
        link = graph.add(class_type, model=link, **inputs)
    sampler["class_type"] = "KSamplerAdvanced"
    sampler["inputs"] = shared | dict(
        model=link, latent_image=first, add_noise="disable", start_at_step=steps // 2,
        end_at_step=steps, return_with_leftover_noise="disable",
    )  # fmt: skip
    return graph


def with_cached_prefix(nodes=(), *, cached=True, channels=256, depth=3, **settings):
    """Samples the model in the form of Qwen-Image 2.1."""
    graph = text_to_image("small_flux", nodes, **settings)
    inputs = {"width": channels, "depth": depth, "cached": cached}
    graph[graph.find("UNETLoader")] = {"class_type": "CachedPrefixModel", "inputs": inputs}
    return graph


def _load(graph, model, checkpoint, stored=None):
    stem = SAME_FILE.get(model, model) + (f"_{stored}" if stored else "")
    file = f"{stem}.safetensors"
    if model in ARCHITECTURES and not ARCHITECTURES[model].detected:
        settings = json.dumps(ARCHITECTURES[model].settings)
        return graph.add("NarrowLoader", unet_name=file, settings=settings), None, None
    if checkpoint or model in _CHECKPOINTS:
        node, _ = graph.add("CheckpointLoaderSimple", ckpt_name=checkpoint or file)
        return [node, 0], [node, 1], [node, 2]
    if stored and stored.startswith("gguf"):
        link = graph.add("UnetLoaderGGUF", unet_name=f"{stem}.gguf")
    else:
        link = graph.add("UNETLoader", unet_name=file, weight_dtype="default")
    if model.startswith(("small_sd15_", "small_wide")):
        return link, *_load(graph, "small_sd15", None)[1:]
    if model == "flux":
        names = {"clip_name1": "clip_l.safetensors", "clip_name2": "t5xxl.safetensors"}
        return link, graph.add("DualCLIPLoader", type="flux", **names), None
    return link, None, None


def error(result, expected):
    """The relative distance between two tensors."""
    return ((result.double() - expected.double()).norm() / expected.double().norm()).item()


def stock(nodes):
    """The same MODEL nodes as people would write them without Warmstart."""
    swapped = [
        ("LoraLoaderModelOnly", inputs) if kind == "WarmstartSwitchLora" else (kind, inputs)
        for kind, inputs in nodes
    ]
    return [node for node in swapped if node[1].get("lora_name") != "None"]
