"""Runs a user's workflow exactly and at each level of Approximate Model, and keeps the pictures."""

import math
import shutil
import time
from collections import Counter
from functools import partial
from pathlib import Path
from typing import Any

import folder_paths
import torch
from PIL import Image
from torch import Tensor

from warmstart.approximate.levels import LEVELS

from ..comfyui.jobs import Stage
from ..comfyui.prompts import Link, Prompt, class_of, is_output, links, output_types, upstream
from ..comfyui.services import services
from .side_jobs import Impossible, Inputs, SideJob

APPROXIMATE = "WarmstartApproximateModel"
_FOLDER = "warmstart_compare"  # in ComfyUI's temporary folder, which it empties when it starts
_MOST_FRAMES = 16  # that are shown; the PSNR is of all
_WARM_UP_STEPS = 3


class Comparison:
    """One job: a few steps that load the models, then the exact run, and then each level."""

    def __init__(self, kept: Prompt, workflow: str | None) -> None:
        self.job = SideJob(kept, workflow)
        self._results: list[dict[str, Any]] = []
        self._levels: dict[str, str] = {}  # by node
        self._texts: dict[str | None, str] = {}  # by level
        self._exact: list[Tensor] = []
        self._frames, self._shown = 0, [0]
        self._began: float | None = None  # the run that is being timed
        self._counters: Counter[str] = Counter()
        self._compiled_meanwhile = False

    def body(self, prompt: Prompt) -> dict[str, Any]:
        """`prompt` has Approximate Model wherever a level would apply."""
        places = {node for node, spec in prompt.items() if spec["class_type"] == APPROXIMATE}
        picture = _picture(prompt, places)

        def run(model: Any, visit: Any, after: Link | None) -> Link:
            link = self.job.bring(prompt, picture, dict.fromkeys(places, partial(model, after)))
            return self.job.waypoint(link, after, visit)

        last = run(self._brief_model, self._begin, None)
        for level in (None, *LEVELS):
            last = run(partial(self._model, level), partial(self._keep, level), last)
        return self.job.body(last)

    def _brief_model(self, after: Link | None, inputs: Inputs) -> Link:
        return self.job.waypoint(_model_link(inputs), after, lambda its: list(map(_brief, its)))

    def _model(self, level: str | None, after: Link | None, inputs: Inputs) -> Link:
        model = self.job.waypoint(_model_link(inputs), after)
        if level is not None:
            model = self.job.add(APPROXIMATE, {"model": model, "level": level})
            self._levels[model[0]] = level
        return model

    def note_text(self, node: str, text: str) -> None:
        """Approximate Model says on its line what it skipped, or why it skipped nothing."""
        if level := self._levels.get(node):
            self._texts[level] = text

    def _begin(self, _: object = None) -> None:
        if self._began is None:
            shutil.rmtree(self._folder.parent, ignore_errors=True)  # the last comparison's
        self._compiled_meanwhile |= bool(services.engine.queue.compiling)
        self._counters, self._began = _counters(), time.perf_counter()

    def _keep(self, level: str | None, images: list[Tensor]) -> None:
        images = [batch.cpu() for batch in images]  # which waits for the GPU
        seconds, risen = time.perf_counter() - (self._began or 0), _counters() - self._counters
        self._compiled_meanwhile |= bool(risen["compiles"] or risen["cache_loads"])
        frames = [_in_bytes(frame) for batch in images for frame in batch]
        if level is None:
            self._exact, self._frames = frames, len(frames)
            spread = torch.linspace(0, len(frames) - 1, min(len(frames), _MOST_FRAMES))
            self._shown = spread.round().long().tolist()
        decibels = psnr(frames, self._exact)
        self._folder.mkdir(parents=True, exist_ok=True)
        files = [f"{level or 'exact'}-{number}.png" for number in self._shown]
        for number, file in zip(self._shown, files, strict=True):
            Image.fromarray(frames[number].numpy()).save(self._folder / file, compress_level=1)
        self._results.append({
            "level": level, "seconds": seconds, "files": files, "text": self._texts.get(level, ""),
            "psnr": None if math.isinf(decibels) else decibels,
        })  # fmt: skip
        if len(self._results) > len(LEVELS):
            self.let_go()
        else:
            self._begin()

    @property
    def _folder(self) -> Path:
        return Path(folder_paths.get_temp_directory(), _FOLDER, self.job.id)

    def let_go(self) -> None:
        """Of the exact frames, once the job is over. Those of a video are large."""
        self._exact = []

    def snapshot(self) -> dict[str, Any] | None:
        """See web/types.d.ts."""
        if (outcome := self.job.outcome) is None:
            return None
        if outcome.stage in (Stage.CANCELLED, Stage.FAILED):
            self.let_go()
        return {
            "id": self.job.id,
            "workflow": self.job.workflow,
            "stage": outcome.stage,
            "error": outcome.error,
            "warm": self._began is not None,
            "levels": [None, *LEVELS],
            "results": list(self._results),
            "folder": f"{_FOLDER}/{self.job.id}",
            "frames": self._frames,
            "shown": self._shown,
            "unlike": self._compiled_meanwhile,
        }


def psnr(frames: list[Tensor], exact: list[Tensor]) -> float:
    """In decibels, of 8-bit frames as one signal. It is infinite if they are the same."""
    if not exact or [it.shape for it in frames] != [it.shape for it in exact]:
        raise ValueError("the runs gave no pictures, or pictures of different sizes")
    squares = sum(
        (a.int() - b.int()).square().sum().item() for a, b in zip(frames, exact, strict=True)
    )
    return (
        10 * math.log10(255**2 * sum(map(Tensor.numel, exact)) / squares) if squares else math.inf
    )


def checked(prompt: Any) -> Prompt:
    """Raises `ValueError` unless it has the form of a prompt for this server."""
    for node, spec in prompt.items():
        name = spec.get("class_type") if type(spec) is dict else None
        if type(name) is not str or type(spec.get("inputs")) is not dict:
            raise ValueError(f"the node {node} needs a class_type and inputs, and may be missing")
        if class_of(spec) is None:
            raise ValueError(f"the node {name} is not installed")
        if any(type(slot) is not int for _, slot in links(spec)):
            raise ValueError(f"a link of the node {node} does not name an output by its number")
    return dict(prompt)


def _picture(prompt: Prompt, places: set[str]) -> Link:
    """The first IMAGE after the last sampler. What follows it is the same work at each level."""
    used = upstream(prompt, [node for node, spec in prompt.items() if is_output(spec)])
    needs = {node: upstream(prompt, [node]) for node in used}
    samplers = {
        node
        for node in used
        if any(source in places for source, _ in links(prompt[node]))
        or ("LATENT" in output_types(prompt[node]) and needs[node] & places)
    }
    if not samplers:
        raise Impossible("this workflow has no sampler that takes a MODEL and leads to an output")
    pictures = [
        [source, slot]
        for node in sorted(used)
        for source, slot in links(prompt[node])
        if needs.get(source, set()) & samplers
        and output_types(prompt[source])[slot : slot + 1] == ["IMAGE"]
    ]
    if not pictures:
        raise Impossible("this workflow makes no picture or video of what it samples")
    return max(pictures, key=lambda it: (len(needs[it[0]] & samplers), -len(needs[it[0]])))


def _model_link(inputs: Inputs) -> Link:
    if not (found := links({"inputs": inputs})):
        raise Impossible("an Approximate Model node has no model")
    return found[0]


def _brief(patcher: Any) -> Any:
    """Else the exact run alone would pay for loading, and every level would look faster."""
    from comfy.patcher_extension import WrappersMP

    def sample(
        executor: Any,
        noise: Any,
        latent: Any,
        sampler: Any,
        sigmas: Tensor,
        *args: Any,
        **more: Any,
    ) -> Any:
        few = torch.cat([sigmas[:-1][:_WARM_UP_STEPS], sigmas[-1:]])
        return executor(noise, latent, sampler, few, *args, **more)

    clone = patcher.clone()
    clone.add_wrapper_with_key(WrappersMP.OUTER_SAMPLE, "warmstart_warm_up", sample)
    return clone


def _counters() -> Counter[str]:
    return Counter(services.engine.status.snapshot()["counters"])


def _in_bytes(frame: Tensor) -> Tensor:
    """As Save Image rounds it."""
    return (frame.float().nan_to_num() * 255).clamp(0, 255).to(torch.uint8).squeeze(-1)
