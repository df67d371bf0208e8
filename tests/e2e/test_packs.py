"""Other people's node packs, as they are. COMFYUI_PACKS names a folder with their checkouts."""

import pytest

from support import PACK_FOLDER
from support.comfyui.server import Server
from support.comfyui.workflows import (
    COMPILE,
    approximate,
    error,
    lora,
    stock,
    switch,
    text_to_image,
    with_controlnet,
)
from support.seeded import ip_adapter, models, motion, quantised

_NAMES = (
    *("ComfyUI-GGUF", "ComfyUI_IPAdapter_plus", "ComfyUI-KJNodes", "rgthree-comfy"),
    *("ComfyUI-AnimateDiff-Evolved", "ComfyUI-Advanced-ControlNet"),
)
PACKS = [path for name in _NAMES if (path := PACK_FOLDER / name).is_dir()]


def needs(name):
    return pytest.mark.skipif(
        PACK_FOLDER / name not in PACKS, reason=f"COMFYUI_PACKS has no {name}"
    )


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
    ip_adapter.write(base, [320] * 16, 768)
    env = {"WARMSTART_CACHE_DIR": store}
    with Server(base, model_folder, *FLAGS[mode], env=env, packs=PACKS) as running:
        yield running


def compare(server, mode, model, nodes=(), **settings):
    ours = server.run(text_to_image(model, [*nodes, COMPILE], **settings))
    plain = server.run(text_to_image(model, stock(nodes), **settings))
    assert error(ours.latent, plain.latent) < tolerance(mode)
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
            inputs["model"] = ip_adapter.add(graph, inputs["model"], weight, end)
            graph[inputs["model"][0]]["inputs"]["weight_type"] = "ease in"

        return compare(server, mode, "small_sd15", edit=edit)

    full, weak, short = adapted(1.0), adapted(0.2), adapted(1.0, end=0.3)
    assert error(weak.latent, full.latent) > 5e-2 and error(short.latent, full.latent) > 1e-3
    assert weak.counted["traces"] == short.counted["traces"] == 0


def tolerance(mode):
    return 1e-4 if mode == "cpu" else 3e-2


def report_of(server, title):
    return [model for model in server.status()["models"] if model["title"] == title][-1]


def after_compile(kind, *, links=(), **settings):
    """Adds a node whose other inputs, by name in `links`, are some of the sampler's."""

    def edit(graph, inputs):
        linked = {name: inputs[source] for name, source in dict(links).items()}
        inputs["model"] = graph.add(kind, model=inputs["model"], **linked, **settings)

    return edit


_NAG = {"nag_alpha": 0.5, "nag_tau": 2.5, "links": {"conditioning": "negative"}}
_LATENT = {"links": {"latent": "latent_image"}}
#: The model, the node, its other inputs, and a setting with two values.
KJ_PATCHES = {
    "Wan NAG": ("tiny_wan21", "WanVideoNAG", _NAG, "nag_scale", 11.0, 2.0),
    "Wan Enhance-A-Video": ("tiny_wan21", "WanVideoEnhanceAVideoKJ", _LATENT, "weight", 2.0, 9.0),
    "Wan chunks": ("tiny_wan21", "WanChunkFeedForward", {"dim_threshold": 1024}, "chunks", 2, 3),
    "LTX chunks": ("tiny_ltx2", "LTXVChunkFeedForward", {"dim_threshold": 0}, "chunks", 2, 3),
    "LTX Enhance-A-Video": ("tiny_ltxv", "LTXVEnhanceAVideoKJ", _LATENT, "weight", 2.0, 9.0),
}  # fmt: skip


@needs("ComfyUI-KJNodes")
@pytest.mark.parametrize("name", KJ_PATCHES)
def test_kjnodes_patch_runs_inside_compiled_blocks(server, mode, model_folder, name):
    model, kind, others, setting, *values = KJ_PATCHES[name]
    # NAG takes a model to be in fp16 on any GPU that has that type.
    models.write(model_folder, model, "_fp16", lambda key, tensor: {key: tensor.half()})
    size = {"frames": 17, "negative": "a blurred grey fox", "stored": "fp16"}
    base = compare(server, mode, model, **size)
    first, second = (
        compare(server, mode, model, edit=after_compile(kind, **others, **{setting: value}), **size)
        for value in values
    )
    assert second.counted["callouts"] >= second.counted["compiled_calls"]
    assert (error(first.latent, second.latent) > 1e-3) == (setting != "chunks") or mode != "cpu"
    removed = compare(server, mode, model, **size)
    assert error(removed.latent, base.latent) == 0 == removed.counted["callouts"]
    assert second.counted["traces"] == removed.counted["traces"] == 0


@needs("ComfyUI-KJNodes")
def test_parts_of_the_blocks_that_kjnodes_replaces_are_compiled(server, mode, model_folder):
    models.write(model_folder, "tiny_ltx2")
    scales = {
        f"{name}_scale": 0.5 for name in ("video", "audio", "audio_to_video", "video_to_audio")
    }
    tuner = "LTX2AttentionTunerPatch", {"blocks": "", "triton_kernels": False, **scales}
    ours = server.run(text_to_image("tiny_ltx2", [COMPILE, tuner]))
    report = report_of(server, "LTXAV")
    assert error(ours.latent, server.run(text_to_image("tiny_ltx2", [tuner])).latent) < tolerance(
        mode
    )
    assert report["uncompiled"] == {"other code replaced forward of a BasicAVTransformerBlock": 2}
    assert report["compiled_blocks"] >= 16


@needs("ComfyUI-AnimateDiff-Evolved")
def test_animatediffs_motion_modules_are_compiled(server, mode):
    motion.write(server.base / "models")

    def animated(frames, window=None, effect=None):
        def edit(graph, inputs):
            more = {}
            if window:
                more["context_options"] = graph.add(
                    "ADE_StandardStaticContextOptions", context_length=window, context_overlap=1
                )
            if effect:
                more["effect_multival"] = graph.add("ADE_MultivalDynamic", float_val=effect)
            inputs["model"] = graph.add(
                "ADE_AnimateDiffLoaderGen1", model=inputs["model"], beta_schedule="autoselect",
                model_name=f"{motion.MODULE}.safetensors", **more,
            )  # fmt: skip

        return compare(server, mode, motion.UNET, batch=frames, edit=edit, **settings)

    settings = {"width": 128, "height": 128, "negative": "a grey hen", "steps": 1}
    moving, weak = animated(3), animated(3, effect=0.1)
    assert error(moving.latent, weak.latent) > 5e-2
    assert moving.counted["compiled_calls"] == 5 + 8  # the UNet's own, and the motion modules
    assert weak.counted["traces"] == animated(2).counted["traces"] == 0
    assert animated(4, window=3).counted["compiled_calls"] == 2 * (5 + 8)


@needs("ComfyUI-AnimateDiff-Evolved")
def test_steps_are_forecast_around_animatediffs_moving_windows(server):
    motion.write(server.base / "models")

    def edit(graph, inputs):
        windows = graph.add(
            "ADE_StandardUniformContextOptions", context_length=2, context_overlap=1,
            context_stride=1,
        )  # fmt: skip
        inputs["model"] = graph.add(
            "ADE_AnimateDiffLoaderGen1", model=inputs["model"], beta_schedule="autoselect",
            model_name=f"{motion.MODULE}.safetensors", context_options=windows,
        )  # fmt: skip

    job = text_to_image(motion.UNET, [approximate()], batch=3, steps=10, cfg=1.0, edit=edit)
    assert server.run(job).counted["skipped_steps"] == 3


@needs("ComfyUI-Advanced-ControlNet")
@pytest.mark.parametrize("loader", ["ControlNetLoader", "ACN_ControlNetLoaderAdvanced"])
def test_controlnet_keeps_its_speed_in_advanced_controlnet(server, mode, loader):
    def edit(graph, inputs):
        with_controlnet(graph, inputs)
        graph[inputs["positive"][0]]["class_type"] = "ACN_AdvancedControlNetApply_v2"
        if loader != "ControlNetLoader":
            loading = graph[graph.find("ControlNetLoader")]
            loading.update(
                class_type=loader, inputs={"cnet": loading["inputs"]["control_net_name"]}
            )

    alone = compare(server, mode, "small_sd15")
    for _ in range(2):
        controlled = compare(server, mode, "small_sd15", edit=edit)
        assert controlled.counted["compiled_calls"] > alone.counted["compiled_calls"]
        assert report_of(server, "ControlNet")["state"] == "compiled"


@needs("rgthree-comfy")
def test_all_keep_their_speed_through_rgthrees_context_and_lora_loader(server, mode):
    def edit(graph, inputs):
        is_ours = any(spec["class_type"] == COMPILE[0] for spec in graph.values())
        vae = [graph.find("CheckpointLoaderSimple"), 2]
        with_controlnet(graph, inputs)
        applying = graph[inputs["positive"][0]]["inputs"]
        context = graph.add(
            "Context Big (rgthree)", model=inputs["model"], control_net=applying["control_net"],
            vae=graph.add("WarmstartVaeSpeedup", vae=vae, measure=False) if is_ours else vae,
        )  # fmt: skip
        node, _ = graph.add("Context Switch Big (rgthree)", ctx_01=context)
        inputs["model"] = graph.add(
            "Power Lora Loader (rgthree)", model=[node, 1],
            lora_1={"on": True, "lora": "small_lora.safetensors", "strength": 0.8},
        )  # fmt: skip
        applying["control_net"] = [node, 22]
        graph.add(
            "Nothing", image=graph.add("VAEDecode", samples=inputs["latent_image"], vae=[node, 3])
        )

    alone = compare(server, mode, "small_sd15", edit=with_controlnet)
    passed = compare(server, mode, "small_sd15", edit=edit)
    assert error(passed.latent, alone.latent) > 1e-2
    if mode != "default":  # a replayed step counts once, and the second job has graphs sooner
        assert passed.counted["compiled_calls"] == alone.counted["compiled_calls"]
    assert passed.counted["replays"] >= alone.counted["replays"]
    assert (passed.counted["vae_calls"], passed.counted["traces"]) == (1, 0)


@pytest.mark.parametrize("way", ["copy", "subclass", "wrapper"])
@pytest.mark.skipif(not PACKS, reason="test_ordinary_model.py has the case for a CPU")
def test_model_keeps_its_speed_in_any_mode_when_it_is_copied(server, mode, way):
    copying = "CopyModel", {"way": way}
    plain = server.run(text_to_image(nodes=[copying]))
    ours = server.run(text_to_image(nodes=[COMPILE, copying]))
    assert error(ours.latent, plain.latent) < tolerance(mode)
    assert ours.counted["eager_calls"] == 0 < ours.counted["compiled_calls"]
