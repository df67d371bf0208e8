"""The full-size files of the benchmarks, without their weights, against ComfyUI's detection."""

import comfy.model_detection
import pytest
import torch

from support.seeded import models
from support.seeded.architectures import FULL_SIZE, POPULAR, SAME_FILE

DETECTED = [name for name, it in FULL_SIZE.items() if it.detected]
DETECTED += [f"{name}_4_blocks" for name in POPULAR]


@pytest.mark.parametrize("name", DETECTED)
def test_stock_loader_builds_a_model_that_the_file_fills(name):
    shapes = models.FILES[SAME_FILE.get(name, name)][1]()
    weights = {key: torch.empty(shape, device="meta") for key, shape in shapes.items()}
    metadata = models.metadata(name)
    config = comfy.model_detection.model_config_from_unet(weights, "", metadata=metadata)
    config.set_inference_dtype(torch.bfloat16, None)
    built = config.get_model(weights, device=torch.device("meta")).diffusion_model
    assert {key: tuple(weight.shape) for key, weight in built.state_dict().items()} == shapes
