"""The jobs that most people run: each model's format, size and settings in its official template.

A template names its files, so which of their layers are quantised is in part a guess.
"""

from dataclasses import dataclass
from pathlib import Path

from . import models, quantised
from .architectures import POPULAR


@dataclass(frozen=True)
class Job:
    family: str  # in `POPULAR`
    title: str
    template: str
    stored: str | None  # a format in `quantised`, or None for 16 bits
    width: int
    height: int
    steps: int
    words: int  # in the prompt
    frames: int = 5
    cfg: float = 1.0
    sampler: str = "euler"
    lora: bool = False  # the template has one that is turned on
    nodes: tuple = ()  # that its MODEL passes through after that
    guider: str | None = None  # of its SamplerCustomAdvanced, if it has no KSampler

    @property
    def blocks(self) -> int:
        return POPULAR[self.family][1]

    @property
    def tiny(self) -> str:
        return f"tiny_{self.family}"

    def full_width(self, blocks: int | None = None) -> str:
        return f"{self.family}_{blocks or self.blocks}_blocks"

    @property
    def settings(self) -> dict:
        """For `text_to_image`, which also gives the model its start picture or reference."""
        names = ("stored", "width", "height", "frames", "steps", "cfg", "sampler", "guider")
        return {name: getattr(self, name) for name in names} | {"prompt": "fox " * self.words}

    def write(self, root: Path, model: str, *, lora: bool = True) -> None:
        """The model in the template's format, and its LoRA, which is named `MODEL_lora`."""
        if self.stored:
            quantised.write(root, model, self.stored)
        else:
            models.write(root, model)
        if lora:
            models.write(root, f"{model}_lora")


#: Where inputs are rounded to fp8, a change of 1e-4 in noise and prompt moves stock's own result
#: for these tiny models by 32% and 4%.
UNSTABLE_IN_FP8 = ("krea2", "klein")
_SHIFT = ("ModelSamplingAuraFlow", {"shift": 3.0})
JOBS = {
    job.family: job
    for job in (
        Job("h3", "MiniMax H3", "video_minimax_h3_i2v", "convrot", 640, 640, 20, 300, 124,
            sampler="res_multistep", guider="BasicGuider"),
        # Its second stage. The first has 8 steps at half the width and height.
        Job("ltx23", "LTX-2.3", "video_ltx2_3_i2v", "scaled", 1280, 720, 3, 150, 126, lora=True,
            guider="CFGGuider"),
        Job("z_image", "Z-Image Turbo", "image_z_image_turbo", None, 1024, 1024, 8, 30,
            sampler="res_multistep", nodes=(_SHIFT,)),
        # Each of its two experts takes half the steps.
        Job("wan22", "Wan 2.2 14B", "video_wan2_2_14B_i2v", "scaled", 640, 640, 20, 40, 81, 3.5,
            nodes=(("ModelSamplingSD3", {"shift": 5.0}),)),
        Job("krea2", "Krea 2", "image_krea2_turbo_t2i", "scaled", 1024, 1024, 8, 200),
        # Its text encoder also makes about 200 tokens of the picture.
        Job("qwen_edit_2509", "Qwen-Image Edit", "image_qwen_image_edit_2509", "fp8", 1024, 1024, 4,
            220, lora=True, nodes=(_SHIFT, ("CFGNorm", {"strength": 1.0}))),
        Job("klein", "Flux 2 klein 9B", "image_flux2_klein_image_edit_9b_base", "scaled", 1024,
            1024, 20, 40, cfg=5.0, guider="CFGGuider"),
    )
}  # fmt: skip
