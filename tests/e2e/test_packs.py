"""Other people's node packs, as they are. COMFYUI_PACKS names a folder with their checkouts."""

import os
from pathlib import Path

import pytest
import torch
from safetensors.torch import save_file

from support.comfyui.server import Server
from support.comfyui.workflows import COMPILE, error, lora, stock, switch, text_to_image
from support.seeded import models, quantised

_FOLDER = Path(os.environ.get("COMFYUI_PACKS", "")).absolute()
PACKS = [p for name in ("ComfyUI-GGUF", "ComfyUI_IPAdapter_plus") if (p := _FOLDER / name).is_dir()]


def needs(name):
    return pytest.mark.skipif(_FOLDER / name not in PACKS, reason=f"COMFYUI_PACKS has no {name}")


FLAGS = {"cpu": ["--cpu"], "default": [], "offloaded": ["--disable-dynamic-vram", "--novram"]}


@pytest.fixture(
    scope="module",
    params=["cpu", *(pytest.param(mode, marks=pytest.mark.gpu) for mode in list(FLAGS)[1:])],
)
def mode(request):
    return request.param


@pytest.fixture(scope="module")
def server(tmp_path_factory, model_folder, store, mode):
    base = tmp_path_factory.mktemp("packs")
    _write_adapter(base)
    env = {"WARMSTART_CACHE_DIR": store}
    with Server(base, model_folder, *FLAGS[mode], env=env, packs=PACKS) as running:
        yield running


def _write_adapter(base):
    shapes = {"image_proj.proj.weight": (4 * 768, 64), "image_proj.proj.bias": (4 * 768,)}
    shapes |= {f"image_proj.norm.{name}": (768,) for name in ("weight", "bias")}
    shapes |= {
        f"ip_adapter.{n}.to_{x}_ip.weight": (320, 768) for n in range(1, 32, 2) for x in "kv"
    }
    generator = torch.Generator().manual_seed(0)
    content = {key: torch.randn(shape, generator=generator) / 5 for key, shape in shapes.items()}
    for folder in ("models/ipadapter", "input"):
        (base / folder).mkdir(parents=True)
    save_file(content, base / "models/ipadapter/adapter.safetensors")
    torch.save(torch.randn(1, 64, generator=generator), base / "input/image.ipadpt")


def compare(server, mode, model, nodes=(), **settings):
    ours = server.run(text_to_image(model, [*nodes, COMPILE], **settings))
    plain = server.run(text_to_image(model, stock(nodes), **settings))
    assert error(ours.latent, plain.latent) < (1e-4 if mode == "cpu" else 3e-2)
    assert ours.counted["eager_calls"] == 0 < ours.counted["compiled_calls"], server.status()
    return ours


@needs("ComfyUI-GGUF")
@pytest.mark.parametrize(
    ("model", "name"),
    [
        ("small_flux", "small_flux_lora"),
        ("tiny_wan21", "tiny_wan21_lora"),
        ("small_sd15_other", "small_lora"),
    ],
)
def test_gguf_is_unpacked_by_compiled_code_and_takes_loras(server, mode, model_folder, model, name):
    models.write(model_folder, name)
    quantised.write(model_folder, model, "gguf")
    settings = {"stored": "gguf", "steps": 2 if mode == "cpu" else 5}
    base = compare(server, mode, model, **settings)
    for nodes in ([switch(name)], [lora(name, -1.0), switch(name, 0.3)]):
        patched = compare(server, mode, model, nodes, **settings)
        assert error(patched.latent, base.latent) > 2e-2
        assert patched.counted["traces"] == patched.counted["callouts"] == 0
        replayed = mode == "default" and "wan" not in model
        assert (patched.counted["replays"] > 0) == replayed, server.status()["models"]
    assert error(compare(server, mode, model, [switch(None)], **settings).latent, base.latent) == 0


@needs("ComfyUI-GGUF")
def test_rarer_gguf_types_are_unpacked_by_the_pack_for_the_same_code(server, mode, model_folder):
    for stored in ("gguf", "gguf_rare"):
        quantised.write(model_folder, "small_flux", stored)
        result = compare(server, mode, "small_flux", [lora("small_flux_lora")], stored=stored)
    assert result.counted["traces"] == 0 < result.counted["callouts"]


@needs("ComfyUI_IPAdapter_plus")
def test_each_ipadapter_weight_gives_its_own_picture(server, mode):
    def adapted(weight, end=1.0):
        def edit(graph, inputs):
            embeds = graph.add("IPAdapterLoadEmbeds", embeds="image.ipadpt")
            inputs["model"] = graph.add(
                "IPAdapterEmbeds", model=inputs["model"], pos_embed=embeds, neg_embed=embeds,
                ipadapter=graph.add("IPAdapterModelLoader", ipadapter_file="adapter.safetensors"),
                weight=weight, weight_type="ease in", start_at=0.0, end_at=end,
                embeds_scaling="V only",
            )  # fmt: skip

        return compare(server, mode, "small_sd15", edit=edit)

    full, weak, short = adapted(1.0), adapted(0.2), adapted(1.0, end=0.3)
    assert error(weak.latent, full.latent) > 5e-2 and error(short.latent, full.latent) > 1e-3
    assert weak.counted["traces"] == short.counted["traces"] == 0
