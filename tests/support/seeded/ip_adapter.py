"""A seeded IPAdapter and image for the pack ComfyUI_IPAdapter_plus, and its nodes."""

import torch
from safetensors.torch import save_file

#: The widths of SDXL's cross-attentions, in the pack's order: down, up, and then the middle.
SDXL_WIDTHS = [640] * 4 + [1280] * 50 + [640] * 6 + [1280] * 10
_TOKENS, _IMAGE_WIDTH = 4, 64


def write(base, widths, text_width):
    """Into a server's `base` folder, where the pack looks by itself."""
    shapes = {
        "image_proj.proj.weight": (_TOKENS * text_width, _IMAGE_WIDTH),
        "image_proj.proj.bias": (_TOKENS * text_width,),
        "image_proj.norm.weight": (text_width,),
        "image_proj.norm.bias": (text_width,),
    }
    for number, width in enumerate(widths):
        for name in "kv":
            shapes[f"ip_adapter.{2 * number + 1}.to_{name}_ip.weight"] = (width, text_width)
    generator = torch.Generator().manual_seed(0)

    def noise(*shape):
        fan_in = shape[1] if len(shape) > 1 else 1
        return (torch.randn(shape, generator=generator) / fan_in**0.5).half()

    for folder in ("models/ipadapter", "input"):
        (base / folder).mkdir(parents=True, exist_ok=True)
    tensors = {name: noise(*shape) for name, shape in shapes.items()}
    save_file(tensors, base / "models/ipadapter/adapter.safetensors")
    torch.save(noise(_IMAGE_WIDTH)[None].float(), base / "input/image.ipadpt")


def add(graph, model, weight=1.0, end=1.0):
    """Returns a link to the adapted `model`."""
    embeds = graph.add("IPAdapterLoadEmbeds", embeds="image.ipadpt")
    return graph.add(
        "IPAdapterEmbeds", model=model, pos_embed=embeds, neg_embed=embeds,
        ipadapter=graph.add("IPAdapterModelLoader", ipadapter_file="adapter.safetensors"),
        weight=weight, weight_type="linear", start_at=0.0, end_at=end, embeds_scaling="V only",
    )  # fmt: skip
