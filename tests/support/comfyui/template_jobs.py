"""Graphs of our own with the files, sizes and steps of three of ComfyUI's templates."""

import json
import subprocess
import sys
from dataclasses import asdict, dataclass, replace
from functools import partial
from pathlib import Path

import torch

from .. import load_plugin
from ..seeded import models, quantised, shared_blocks, text_encoders
from ..seeded.architectures import ARCHITECTURES
from ..seeded.popular import JOBS
from .workflows import Workflow

#: Each family's name for the width of the text encoder's tokens.
_TEXT_SETTINGS = {
    "z_image": "cap_feat_dim", "qwen_edit_2509": "joint_attention_dim", "wan22": "text_dim"
}  # fmt: skip


@dataclass(frozen=True)
class Template:
    family: str  # in `JOBS`, which has the format of its denoiser
    encoder: str
    vae: str
    side: int  # of the square picture
    steps: int
    words: int  # in the prompt
    lora: bool = False
    frames: int = 0  # a video has two experts, each with half the steps
    is_tiny: bool = False
    blocks: int | None = None  # of the denoiser, if fewer than the real one's
    saves_video: bool = True

    def tiny(self):
        vae = "small_wan_vae" if self.vae == "wan_vae" else self.vae
        small = dict(encoder=f"tiny_{self.encoder}", vae=vae, side=32, frames=min(self.frames, 5))
        return replace(self, **small, steps=min(self.steps, 4), is_tiny=True)

    @property
    def denoiser(self):
        job = JOBS[self.family]
        return f"{job.tiny}_narrow_text" if self.is_tiny else job.full_width(self.blocks)

    @property
    def experts(self):
        return ["high", "low"] if self.frames else ["whole"]

    def write(self, root):
        """Writes all its files. The second expert is the first under another name."""
        load_plugin()
        models.write(root, self.vae)
        packs = {
            self.encoder: partial(text_encoders.pack, self.encoder),
            self.denoiser: self._pack,
        } | ({f"{self.denoiser}_lora": lambda key, it: {key: it}} if self.lora else {})
        for name, pack in packs.items():
            if self.is_tiny:
                path = models.write(root, name, pack=pack)
            else:
                path = root / models.FILES[name][0] / f"{name}_shared.safetensors"
                shared_blocks.write(path, name, pack)
            for expert in self.experts if name != self.encoder else ():
                if not (link := path.with_name(f"{expert}_{path.name}")).exists():
                    link.symlink_to(path.name)

    def _pack(self, key, tensor):
        if (stored := JOBS[self.family].stored) in quantised.FORMATS:
            dense = ARCHITECTURES[self.denoiser].dense
            return quantised._pack(quantised.FORMATS[stored], key, tensor, dense)
        return {key: tensor.to(torch.float8_e4m3fn) if stored == "fp8" else tensor}

    def file(self, name):
        return f"{name}{'' if self.is_tiny else '_shared'}.safetensors"


TEMPLATES = {
    "z_image": Template("z_image", "qwen3_4b", "small_flux_vae", 1024, steps=8, words=24),
    "qwen_edit": Template("qwen_edit_2509", "qwen25_vl", "wan_vae", 1024, 4, 13, lora=True),
    # With the template's switch for its 4-step LoRAs turned on.
    "wan22": Template("wan22", "umt5", "wan_vae", 640, 4, 34, lora=True, frames=81),
}
for _family, _setting in _TEXT_SETTINGS.items():
    _tiny = ARCHITECTURES[JOBS[_family].tiny]
    _tiny = replace(_tiny, settings=_tiny.settings | {_setting: text_encoders.TINY_WIDTH})
    ARCHITECTURES[_name := f"{JOBS[_family].tiny}_narrow_text"] = _tiny
    for _file, _folder, _shapes in (
        (_name, "diffusion_models", models._transformer),
        (f"{_name}_lora", "loras", models._transformer_lora),
    ):
        models.FILES[_file] = (_folder, partial(_shapes, _tiny), torch.bfloat16)


def write_apart(root, *templates):
    """In a process of its own, which takes its CUDA context with it."""
    described = [json.dumps(asdict(template)) for template in templates]
    subprocess.run([sys.executable, "-m", __name__, str(root), *described], check=True)


def whole_job(template, prompt, *, when=None, nodes=()):
    """With `when`, our nodes follow the loaders. Each finished MODEL goes through `nodes`."""
    graph = Workflow()
    if template.is_tiny:
        clip = graph.add("TinyEncoderLoader", clip_name=template.file(template.encoder))
    else:
        kind = text_encoders.ENCODERS[template.encoder].clip_type
        clip = graph.add("CLIPLoader", clip_name=template.file(template.encoder), type=kind)
    vae = graph.add("VAELoader", vae_name=f"{template.vae}.safetensors")
    if when:
        clip = graph.add("Fresh", value=clip, number=0)  # or stock's prompts would be in the cache
        # Its own timing would be taken while the benchmark compiles.
        vae = graph.add("WarmstartVaeSpeedup", vae=vae, measure=False)
    experts = [_model(graph, template, expert, when, nodes) for expert in template.experts]
    sample = {"z_image": _text_to_image, "qwen_edit_2509": _edit, "wan22": _image_to_video}
    samples = sample[template.family](graph, template, experts, clip, vae, prompt)
    graph.add("SaveLatent", samples=samples, filename_prefix="latent")  # to compare the sides
    images = graph.add("VAEDecode", samples=samples, vae=vae)
    if template.frames and not template.saves_video:
        graph.add("Nothing", image=images)
    elif template.frames:
        video = graph.add("CreateVideo", images=images, fps=16.0)
        graph.add("SaveVideo", video=video, filename_prefix="job", format="auto", codec="auto")
    else:
        graph.add("SaveImage", images=images, filename_prefix="job")
    return graph


def _model(graph, template, expert, when, nodes):
    file = f"{expert}_{template.file(template.denoiser)}"
    if template.is_tiny:
        settings = ARCHITECTURES[template.denoiser].settings
        known = {"image_model": "wan2.1", "patch_size": [1, 2, 2]} if template.frames else {}
        model = graph.add("NarrowLoader", unet_name=file, settings=json.dumps(known | settings))
    else:
        model = graph.add("UNETLoader", unet_name=file, weight_dtype="default")
    if when:
        model = graph.add("WarmstartCompileModel", model=model, when=when)
    if template.lora:
        lora = f"{expert}_{template.file(f'{template.denoiser}_lora')}"
        model = graph.add("LoraLoaderModelOnly", model=model, lora_name=lora, strength_model=1.0)
    if template.frames:
        model = graph.add("ModelSamplingSD3", model=model, shift=5.0)
    else:
        model = graph.add("ModelSamplingAuraFlow", model=model, shift=3.0)
    if template.family == "qwen_edit_2509":
        model = graph.add("CFGNorm", model=model, strength=1.0)
    for class_type, inputs in nodes:
        model = graph.add(class_type, model=model, **inputs)
    return model


def _picture(graph, template):
    """ComfyUI keeps a loaded picture from job to job, so how it is made costs nothing."""
    shape = f"1 {template.side} {template.side} 3"
    return graph.add("SeededImage", shape=shape, seed=0, flat=False)


def _sampling(template):
    name = JOBS[template.family].sampler
    return {"steps": template.steps, "cfg": 1.0, "sampler_name": name, "scheduler": "simple"}


def _text_to_image(graph, template, experts, clip, vae, prompt):
    positive = graph.add("CLIPTextEncode", clip=clip, text=prompt)
    size = {"width": template.side, "height": template.side, "batch_size": 1}
    return graph.add(
        "KSampler", model=experts[0], positive=positive,
        negative=graph.add("ConditioningZeroOut", conditioning=positive),
        latent_image=graph.add("EmptySD3LatentImage", **size), seed=1, denoise=1.0,
        **_sampling(template),
    )  # fmt: skip


def _edit(graph, template, experts, clip, vae, prompt):
    """Its node scales the picture to a megapixel for the VAE, so a tiny job leaves that out."""
    picture, reference = _picture(graph, template), {} if template.is_tiny else {"vae": vae}
    encode = partial(
        graph.add, "TextEncodeQwenImageEditPlus", clip=clip, image1=picture, **reference
    )
    return graph.add(
        "KSampler", model=experts[0], positive=encode(prompt=prompt), negative=encode(prompt=""),
        latent_image=graph.add("VAEEncode", pixels=picture, vae=vae), seed=1, denoise=1.0,
        **_sampling(template),
    )  # fmt: skip


def _image_to_video(graph, template, experts, clip, vae, prompt):
    start, _ = graph.add(
        "WanImageToVideo", positive=graph.add("CLIPTextEncode", clip=clip, text=prompt),
        negative=graph.add("CLIPTextEncode", clip=clip, text="blurred"), vae=vae,
        width=template.side, height=template.side, length=template.frames, batch_size=1,
        start_image=_picture(graph, template),
    )  # fmt: skip
    sample = partial(
        graph.add, "KSamplerAdvanced", positive=[start, 0], negative=[start, 1], noise_seed=1,
        **_sampling(template),
    )  # fmt: skip
    half = sample(
        model=experts[0], latent_image=[start, 2], add_noise="enable", start_at_step=0,
        end_at_step=template.steps // 2, return_with_leftover_noise="enable",
    )  # fmt: skip
    return sample(
        model=experts[1], latent_image=half, add_noise="disable", start_at_step=template.steps // 2,
        end_at_step=template.steps, return_with_leftover_noise="disable",
    )  # fmt: skip


if __name__ == "__main__":
    for _described in sys.argv[2:]:
        Template(**json.loads(_described)).write(Path(sys.argv[1]))
