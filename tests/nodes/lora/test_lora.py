"""Switch LoRA's reading, matching and cache, against ComfyUI's own loader on a real model."""

import json
import os
import random
import struct

import comfy.sd
import comfy.utils
import pytest
import torch
from safetensors.torch import save, save_file

from plugin.nodes.lora.apply import apply
from plugin.nodes.lora.cache import Lora, LoraCache
from plugin.nodes.lora.files import BadLora

BLOCK = "input_blocks.1.1.transformer_blocks.0"
QUERY, CONV = f"{BLOCK}.attn1.to_q", "input_blocks.1.0.in_layers.2"
KOHYA, KOHYA_CONV = (f"lora_unet_{name.replace('.', '_')}" for name in (QUERY, CONV))
DIFFUSERS = "unet.down_blocks.0.attentions.0.transformer_blocks.0.attn1.processor.to_q"
TEXT = "lora_te_text_model_encoder_layers_0_self_attn_q_proj"


def pair(stem, inputs=320, outputs=320, down=".lora_down.weight", up=".lora_up.weight"):
    return {stem + down: (4, inputs), stem + up: (outputs, 4)}


PLAIN = pair(KOHYA) | {f"{KOHYA}.alpha": ()}
FORMATS = {
    "kohya": PLAIN,
    "diffusers": pair(DIFFUSERS, 320, 320, "_lora.down.weight", "_lora.up.weight"),
    "peft": pair(f"diffusion_model.{QUERY}", down=".lora_A.weight", up=".lora_B.weight"),
    "locon": {
        f"{KOHYA_CONV}.lora_down.weight": (4, 320, 1, 1),
        f"{KOHYA_CONV}.lora_mid.weight": (4, 4, 3, 3),
        f"{KOHYA_CONV}.lora_up.weight": (320, 4, 1, 1),
    },
    "loha": pair(KOHYA, down=".hada_w1_b", up=".hada_w1_a")
    | pair(KOHYA, down=".hada_w2_b", up=".hada_w2_a"),
    "lokr": {f"{KOHYA}.lokr_w1": (8, 8), f"{KOHYA}.lokr_w2": (40, 40)},
    "dora": PLAIN | {f"{KOHYA}.dora_scale": (320, 1)},
    "oft": {f"{KOHYA}.oft_blocks": (40, 8, 8), f"{KOHYA}.alpha": ()},
    "norm": {f"diffusion_model.{BLOCK}.norm1.{name}": (320,) for name in ("diff", "diff_b")},
    "text": PLAIN | pair(TEXT, 768, 768),
}  # fmt: skip


def tensors(shapes):
    generator = torch.Generator().manual_seed(0)
    return {key: torch.rand(shape, generator=generator).half() for key, shape in shapes.items()}


@pytest.fixture(scope="module")
def checkpoint(model_folder):
    path = str(model_folder / "checkpoints/small_sd15.safetensors")
    return comfy.sd.load_checkpoint_guess_config(path, output_vae=False)[:2]


@pytest.fixture
def write(tmp_path):
    def write(shapes, name="style.safetensors"):
        save_file(tensors(shapes), tmp_path / name)
        return tmp_path / name

    return write


def patched_weights(patcher):
    return {k: patcher.patch_weight_to_device(k, return_weight=True) for k in patcher.patches}


def switch(path, model, clip=None, strength=1.0):
    return apply(Lora(path, path.name), model, clip, strength, -strength)


@pytest.mark.parametrize("name", FORMATS)
@pytest.mark.parametrize("strength", [0.7, -1.0])
def test_weights_are_those_of_the_stock_loader(checkpoint, write, name, strength):
    model, clip, warning = switch(write(FORMATS[name]), *checkpoint, strength)
    theirs = comfy.sd.load_lora_for_models(*checkpoint, tensors(FORMATS[name]), strength, -strength)
    assert model.patches and warning is None
    for ours, stock in ((model, theirs[0]), (clip.patcher, theirs[1].patcher)):
        torch.testing.assert_close(patched_weights(ours), patched_weights(stock), atol=0, rtol=0)
    assert (clip is checkpoint[1]) == (name != "text")
    assert not checkpoint[0].patches and not checkpoint[1].patcher.patches


def test_diffusers_keys_reach_a_part_of_fluxs_joined_weight(model_folder, write):
    flux = comfy.sd.load_diffusion_model(
        str(model_folder / "diffusion_models/small_flux.safetensors")
    )
    stem = "transformer.transformer_blocks.0.attn.to_k"
    shapes = pair(stem, 128, 128, ".lora_A.weight", ".lora_B.weight")
    theirs, _ = comfy.sd.load_lora_for_models(flux, None, tensors(shapes), 1.0, 0)
    ours = patched_weights(switch(write(shapes), flux)[0])
    assert len(ours) == 1
    torch.testing.assert_close(ours, patched_weights(theirs), atol=0, rtol=0)


def _padded(content):
    """As a writer that aligns its header, and a copy that added bytes at the end, leave it."""
    (length,) = struct.unpack("<Q", content[:8])
    header = json.loads(content[8 : 8 + length]) | {"__metadata__": {"name": "Füchsin 狐"}}
    text = json.dumps(header, indent=1, ensure_ascii=False).encode() + b"   "
    return struct.pack("<Q", len(text)) + text + content[8 + length :]


@pytest.mark.parametrize(
    "name", ["a.SAFETENSORS", "b ü.sft", "c.pt", "d.ckpt", "padded.safetensors"]
)
def test_other_containers_give_the_same_weights(checkpoint, write, tmp_path, name):
    path, content = tmp_path / name, tensors(PLAIN)
    if path.suffix in (".pt", ".ckpt"):
        torch.save({"state_dict": content} if path.suffix == ".ckpt" else content, path)
    else:
        path.write_bytes(_padded(save(content)) if "padded" in name else save(content))
    ours, clean = (patched_weights(switch(p, checkpoint[0])[0]) for p in (path, write(PLAIN)))
    torch.testing.assert_close(ours, clean, atol=0, rtol=0)


@pytest.mark.parametrize(
    ("shapes", "cause"),
    [
        (pair(KOHYA, 640, 640), "another architecture than SD15: 1 of the 1 layers.*to_q.weight"),
        ({f"{KOHYA}.lokr_w1": (8, 8), f"{KOHYA}.lokr_w2": (8, 8)}, "other shapes in the model"),
        (pair("lora_unet_double_blocks_0_img_attn_qkv"), "none of its 2 keys.*double_blocks"),
        (pair(TEXT, 768, 768) | pair("transformer.blocks.0.ff"), "another architecture"),
        (PLAIN | pair(TEXT, 1024, 1024), "other shapes in the text encoder"),
        ({f"{KOHYA}.lora_up.weight": (320, 4)}, "incomplete: it lacks .*lora_down"),
        ({}, "holds no weights"),
    ],
)
def test_lora_for_another_model_is_refused_with_the_cause(checkpoint, write, shapes, cause):
    with pytest.raises(BadLora, match=f"'style.safetensors'.*{cause}"):
        switch(write(shapes), *checkpoint)
    assert not checkpoint[0].patches


def test_partial_match_says_how_many_keys_were_unused(checkpoint, write):
    model, _, warning = switch(write(PLAIN | pair("lora_unet_no_such_layer")), *checkpoint)
    assert len(model.patches) == 1
    assert warning.startswith("2 of 5 keys") and "no_such_layer" in warning
    assert "no CLIP is connected" in switch(write(FORMATS["text"]), checkpoint[0])[2]


def test_one_odd_layer_among_many_is_left_out(checkpoint, model_folder, tmp_path):
    content = comfy.utils.load_torch_file(str(model_folder / "loras/small_lora_linear.safetensors"))
    save_file(content | tensors(pair(KOHYA, 64)), tmp_path / "odd.safetensors")
    model, _, warning = switch(tmp_path / "odd.safetensors", *checkpoint)
    assert len(model.patches) == len(content) // 2 - 1
    assert warning.startswith("2 of ") and f"{QUERY}.weight has another shape" in warning


def test_file_cut_off_anywhere_is_refused(write):
    path = write(PLAIN)
    whole = path.read_bytes()
    for length in (1, 8, 9, 40, len(whole) - 1, *random.Random(0).sample(range(9, len(whole)), 30)):
        path.write_bytes(whole[:length])
        with pytest.raises(BadLora, match="cut off"):
            Lora(path, path.name)


@pytest.mark.parametrize(
    ("name", "content", "cause"),
    [
        ("a.safetensors", b"", "is empty"),
        ("a.safetensors", b"\n<!DOCTYPE html><title>Log in</title>", "a web page"),
        ("a.safetensors", b'{"error": "Unauthorized"}', "an error message"),
        ("a.safetensors", b"version https://git-lfs.github.com/spec/v1\n", "Git LFS pointer"),
        ("a.safetensors", b"PK\x03\x04" + bytes(60), "other kind of file"),
        ("a.safetensors", struct.pack("<Q", 4) + b"{bad", "damaged"),
        ("a.pt", b"PK\x03\x04" + bytes(60), "damaged or cut off"),
    ],
)
def test_other_bad_files_are_named_for_what_they_are(tmp_path, name, content, cause):
    (tmp_path / name).write_bytes(content)
    with pytest.raises(BadLora, match=cause):
        Lora(tmp_path / name, name)


def test_cache_keeps_the_most_recent_within_its_bounds(write, monkeypatch):
    paths = [write(PLAIN, f"{n}.safetensors") for n in range(4)]
    size = Lora(paths[0], "").buffer.nbytes
    cache = LoraCache(max_bytes=3 * size)
    first = cache.get(paths[0], "0")
    for index in (1, 2, 0, 3):
        cache.get(paths[index], str(index))
    assert cache.snapshot()["ready"] == ["2", "0", "3"]
    assert cache.get(paths[0], "0") is first
    cache.get(write(pair(KOHYA, 9000), "large.safetensors"), "too large to keep")
    monkeypatch.setattr("plugin.nodes.lora.cache.MAX_LORAS", 2)
    cache.get(paths[1], "1")
    assert cache.snapshot() == {"ready": ["0", "1"], "bytes": 2 * size, "limit": 3 * size}
    cache.clear()


def test_overwritten_file_is_read_again_and_spoils_no_model_that_uses_it(write):
    path, cache = write(PLAIN), LoraCache()
    old = cache.get(path, "style")
    path.write_bytes(save({key: value * 2 for key, value in tensors(PLAIN).items()}))
    os.utime(path, ns=(0, old.stamp[1] + 1))
    key = f"{KOHYA}.lora_up.weight"
    assert torch.equal(old.content[key], tensors(PLAIN)[key])
    assert torch.equal(cache.get(path, "style").content[key], old.content[key] * 2)
    cache.clear()
