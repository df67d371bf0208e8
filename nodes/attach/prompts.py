"""Uploads a run's prompts once, as `--gpu-only` would.

ComfyUI otherwise joins and converts them on the CPU in every step, which takes a good part of a
replayed SD1.5 step. Flux's are so large that the upload also waits for the GPU to drain.
"""

from functools import partial
from typing import Any

import comfy.conds

from ..comfyui.compat import Capability, capabilities

_PROMPT_INPUTS = ("c_crossattn", "y")


def with_prompts_on_device(executor: Any, guider: Any, *args: Any, **kwargs: Any) -> Any:
    """A SAMPLER_SAMPLE wrapper. The guider's conds are this run's own copies."""
    capabilities.attempt(Capability.PROMPTS, partial(_upload, guider), None)
    return executor(guider, *args, **kwargs)


def _upload(guider: Any) -> None:
    if "multigpu_clones" in guider.model_options:
        return
    for conds in guider.conds.values():
        for cond in conds or ():
            inputs = cond["model_conds"] = dict(cond.get("model_conds", {}))
            for name in _PROMPT_INPUTS:
                value: Any = inputs.get(name)
                if type(value) in (comfy.conds.CONDRegular, comfy.conds.CONDCrossAttn):
                    inputs[name] = type(value)(value.cond.to(guider.model_patcher.load_device))
