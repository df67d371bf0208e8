"""A few linear layers of ComfyUI's, loaded onto the simulated card."""

import comfy.ops
import torch
from comfy.model_patcher import ModelPatcherDynamic
from comfy.weight_adapter.lora import LoRAAdapter
from torch import nn

from plugin.nodes.comfyui.progress import Progress
from plugin.nodes.host import ComfyHost
from support.comfyui.workflows import error
from support.seeded import quantised
from support.simulated.vram import CARD, RAM, in_ram, layers_with_weights
from warmstart.model.classes import Classes
from warmstart.model.structure import Structure
from warmstart.weights.formats import rebuilt, tensors_of

WIDTH = 256


class Loaded:
    """Every other layer has a LoRA. `stored` is a format in `quantised`, or a type."""

    def __init__(
        self, stored=None, narrowed_to=None, kind=ModelPatcherDynamic, count=4, patches=None
    ):
        torch.manual_seed(0)
        with layers_with_weights():
            layers = nn.Sequential(
                *(comfy.ops.manual_cast.Linear(WIDTH, WIDTH) for _ in range(count))
            )
        for weight in layers.requires_grad_(False).parameters():
            weight.normal_(std=WIDTH**-0.5)
        if isinstance(stored, torch.dtype):
            layers, stored = layers.to(stored), None
        self.layers = quantised.convert(layers, stored) if stored else layers
        for layer in self.layers:
            if stored:
                layer.factory_kwargs["device"] = RAM
            file = {name: in_ram(tensor) for name, tensor in layer.state_dict().items()}
            layer.load_state_dict(file, assign=True)
            layer.weight_comfy_model_dtype = narrowed_to  # as the loader's `weight_dtype` does
        self.tolerance = 2e-2 if stored == "scaled" else 1e-5  # a last bit can flip a rounding
        root = nn.ModuleDict({"layers": self.layers})
        self.patcher = kind(root, CARD, RAM)
        self.lora = LoRAAdapter(set(), (*torch.randn(2, WIDTH, WIDTH) / 16, *[None] * 4))
        self.patcher.add_patches({f"layers.{n}.weight": self.lora for n in range(0, count, 2)}, 0.7)
        self.patcher.add_patches(patches or {}, 0.5)
        self.patcher.partially_load(CARD, extra_memory=0.1)  # which dynamic VRAM ignores
        self.host = ComfyHost(self.patcher, torch.float32, Progress(None))
        self.structure = Structure(self.layers, self.host, Classes(self.host))
        self.x = torch.randn(3, WIDTH)

    def check(self, weights):
        result = self.structure.twin(weights)(self.x)
        assert error(result, self.layers(self.x)) < self.tolerance
        if not hasattr(self.layers[0], "quant_format"):
            exact = self.x
            for number, layer in enumerate(self.layers):
                change = 0.7 * (number % 2 == 0) * torch.mm(*self.lora.weights[:2])
                exact = exact @ (layer.weight.to(CARD) + change).T + layer.bias.to(CARD)
            assert error(result, exact) < 1e-5

    def check_streaming(self):
        with self.host.weights.lend(self.structure.slots) as lent:
            private = rebuilt(lent, [tensor.clone() for tensor in tensors_of(lent)])
        assert not any(hasattr(layer, "_prefetch") for layer in self.layers)
        self.check(private)
