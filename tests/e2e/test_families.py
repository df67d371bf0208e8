"""Tiny models of ComfyUI's families, each beside eager. docs/compatibility.md lists them."""

from dataclasses import replace
from functools import partial

import pytest

from support.comfyui.server import Server
from support.comfyui.workflows import COMPILE, error, lora, text_to_image, two_experts
from support.marks import on_request
from support.seeded import models
from support.seeded.popular import JOBS, UNSTABLE_IN_FP8

#: How many blocks each has, and how many compiles they need.
FAMILIES = {
    "wan21": (3, 1), "qwen": (2, 1), "z_image": (7, 3), "kontext": (4, 2),
}  # fmt: skip
MORE_FAMILIES = {
    "wan21_i2v": (3, 1), "wan21_vace": (8, 3), "wan22_5b": (3, 1), "qwen_edit": (2, 1),
    "qwen_edit_2511": (2, 1), "sd35_medium": (4, 3), "sd35_large": (4, 2),
    "ace_step": (8, 2), "auraflow": (4, 2), "cascade": (8, 2), "chroma": (6, 3),
    "cogvideox": (2, 1), "cosmos": (2, 1), "cosmos_predict2": (2, 1), "flux2": (4, 2),
    "hidream": (4, 2), "hunyuan3d": (4, 2), "hunyuan_dit": (6, 2), "hunyuan_video": (6, 3),
    "kandinsky5": (4, 2), "ltxv": (2, 1), "lumina2": (7, 3), "mochi": (3, 2), "omnigen2": (6, 2),
    "pixart": (2, 1), "stable_audio": (3, 1), "ace_step15": (10, 4), "ernie": (2, 1),
    "hunyuan3d21": (7, 3), "krea2": (6, 2), "lens": (2, 1), "ltx2": (2, 1),
}  # fmt: skip
# Prompts of equal length share a batch.
FIRST = {"prompt": "a red fox", "negative": "a bad photo"}
OTHERS = [
    {"width": 160, "height": 96, "frames": 9, "prompt": "fox " * 11, "negative": "blur " * 11},
    {"width": 96, "height": 224, "frames": 13, "prompt": "hen " * 40, "negative": "fog " * 40},
]
#: Of the popular ones: the blocks that a step runs, and their compiles.
POPULAR = {
    "h3": (3, 1), "ltx23": (2, 1), "z_image": (7, 3), "wan22": (3, 1), "krea2": (6, 3),
    "qwen_edit_2509": (2, 1), "klein": (4, 2),
}  # fmt: skip
ROUNDING = 2e-2  # where a last bit can flip a rounding to 8 bits
IN_FP32 = ("ModelComputeDtype", {"dtype": "fp32"})


class Bench:
    def __init__(self, server, folder, *, on_gpu):
        self.server, self.folder, self.on_gpu = server, folder, on_gpu
        self.tolerance = 3e-2 if on_gpu else 1e-4  # of a latent after two steps, in bf16 or fp32

    def write(self, *names):
        for name in names:
            models.write(self.folder, name)

    def compare(self, workflow, nodes=(), tolerance=0, *, unstable=False):
        """`workflow` takes the nodes that the MODEL passes through.

        An `unstable` model must instead come about as near to its result in fp32 as stock does.
        """
        ours = self.server.run(workflow([*nodes, COMPILE]))
        assert ours.counted["eager_calls"] == 0 < ours.counted["compiled_calls"], self.messages()
        expected = self.server.run(workflow(nodes)).latent
        if unstable:
            exact = self.server.run(workflow([*nodes, IN_FP32])).latent
            expected, tolerance = exact, 1.5 * error(expected, exact)
        assert error(ours.latent, expected) < max(self.tolerance, tolerance)
        return ours

    def compare_as_in(self, job, nodes=(), **settings):
        """The tiny model, with the format, the nodes and the sampler of its template."""
        usual = {name: job.settings[name] for name in ("stored", "cfg", "sampler", "guider")}
        workflow = sampling(job.tiny, **usual | {"frames": 22} | settings)
        # int8 itself moves the tiny klein by 2.1%.
        tolerance = ROUNDING * (job.stored == "convrot") * (1.5 if job.family == "klein" else 1)
        unstable = self.on_gpu and job.stored == "scaled" and job.family in UNSTABLE_IN_FP8
        return self.compare(workflow, [*nodes, *job.nodes], tolerance, unstable=unstable)

    def messages(self):
        return self.server.status()["messages"][-3:]


@pytest.fixture(scope="module", params=["cpu", pytest.param("gpu", marks=pytest.mark.gpu)])
def bench(request, tmp_path_factory, model_folder, store):
    if request.param == "cpu":
        yield Bench(request.getfixturevalue("cpu_server"), model_folder, on_gpu=False)
        return
    base = tmp_path_factory.mktemp("families")
    with Server(base, model_folder, env={"WARMSTART_CACHE_DIR": store}) as server:
        server.keep_compiler()
        yield Bench(server, model_folder, on_gpu=True)


def sampling(name, **settings):
    return lambda nodes: text_to_image(name, nodes, **FIRST | settings)


@pytest.mark.parametrize(
    "family", [*FAMILIES, *(pytest.param(name, marks=on_request) for name in MORE_FAMILIES)]
)
def test_every_block_compiles_and_new_sizes_prompts_and_loras_compile_nothing(bench, family):
    name, (blocks, compiles) = f"tiny_{family}", (FAMILIES | MORE_FAMILIES)[family]
    bench.write(name, f"{name}_lora")
    logged = len(bench.server.log())
    first = bench.compare(sampling(name))
    assert first.counted["compiled_calls"] == 2 * blocks  # two steps
    assert first.counted["compiles"] <= compiles
    for settings in OTHERS:
        assert bench.compare(sampling(name, **settings)).counted["traces"] == 0
    adapted = bench.compare(sampling(name), [lora(f"{name}_lora")])
    assert adapted.counted["traces"] == 0
    assert error(adapted.latent, first.latent) > max(bench.tolerance, 1e-2)  # so the blocks count
    assert "unet missing" not in bench.server.log()[logged:]


def popular_files():
    for family, job in JOBS.items():
        for stored in dict.fromkeys([None, job.stored, "convrot"]):
            is_most_used = (family, stored) == ("h3", "convrot")
            yield pytest.param(family, stored, marks=() if is_most_used else on_request)


@pytest.mark.parametrize(("family", "stored"), list(popular_files()))
def test_popular_model_compiles_once_for_any_size_prompt_lora_and_pictures(bench, family, stored):
    job, (blocks, compiles) = replace(JOBS[family], stored=stored), POPULAR[family]
    job.write(bench.folder, job.tiny)
    compare = partial(bench.compare_as_in, job)
    first = compare()
    assert first.counted["compiled_calls"] == 2 * blocks  # two steps
    assert first.counted["compiles"] <= compiles and first.counted["callouts"] == 0
    adapted = compare([lora(f"{job.tiny}_lora")])
    assert adapted.counted["traces"] == 0
    assert error(adapted.latent, first.latent) > 2 * max(bench.tolerance, ROUNDING)
    for settings, pictures in zip(OTHERS, (3, 0), strict=True):
        longer = settings | {"frames": settings["frames"] * 4}
        assert compare(**longer, pictures=pictures).counted["traces"] == 0


def without_a_start_picture(graph, inputs):
    empty = graph[graph.find("KeepFirstFrame")]["inputs"]["latent"]
    graph[graph.find("LTXVConcatAVLatent")]["inputs"]["video_latent"] = empty


def with_a_sound_track(graph, inputs):
    joined = graph[graph.find("LTXVConcatAVLatent")]["inputs"]
    kept = graph.add("SolidMask", value=0.0, width=64, height=64)
    joined["audio_latent"] = graph.add(
        "SetLatentNoiseMask", samples=joined["audio_latent"], mask=kept
    )


def with_a_clip_to_continue(graph, inputs):
    joined = graph[graph.find("LTXVConcatAVLatent")]["inputs"]
    joined["video_latent"] = graph.add("KeepFirstFrame", latent=joined["video_latent"])


def with_a_style_reference(graph, inputs):
    picture = graph.add("SeededLatent", shape="1 16 1 6 10", seed=2)
    shown = graph.add("ReferenceLatent", conditioning=inputs["positive"], latent=picture)
    inputs["positive"] = graph.add(
        "FluxKontextMultiReferenceLatentMethod", conditioning=shown,
        reference_latents_method="index_timestep_zero",
    )  # fmt: skip


@on_request
@pytest.mark.parametrize(
    ("family", "edit", "traces"),
    [
        ("h3", with_a_clip_to_continue, 0),
        ("ltx23", with_a_sound_track, 0),
        ("ltx23", without_a_start_picture, 1),  # all frames then share a timestep
        ("krea2", with_a_style_reference, 1),  # its tokens have a timestep of their own
    ],
)
def test_inputs_of_a_models_other_templates_compile_once_at_most(bench, family, edit, traces):
    job = JOBS[family]
    job.write(bench.folder, job.tiny)
    usual, other = bench.compare_as_in(job), bench.compare_as_in(job, edit=edit)
    assert other.counted["traces"] <= traces
    assert error(other.latent, usual.latent) > 1e-3  # so the input counts
    longer = OTHERS[0] | {"frames": 39}
    assert bench.compare_as_in(job, edit=edit, **longer).counted["traces"] == 0


def test_both_experts_of_wan_share_one_compile(bench):
    bench.write("tiny_wan22_high", "tiny_wan22_low")
    high = bench.compare(sampling("tiny_wan22_high", steps=4))
    both = bench.compare(lambda nodes: two_experts(nodes, **FIRST))
    assert (both.counted["traces"], both.counted["compiled_calls"]) == (0, 4 * 3)
    assert error(both.latent, high.latent) > 0.1


@on_request
@pytest.mark.parametrize(("name", "kind"), [("tiny_wan21", "wan"), ("tiny_qwen", "qwen")])
def test_attention_patch_takes_effect_inside_compiled_blocks(bench, name, kind):
    bench.write(name)
    weak, strong = (
        bench.compare(sampling(name), [("FamilyPatch", {"kind": kind, "amount": amount})])
        for amount in (0.5, -20.0)
    )
    assert strong.counted["traces"] == 0
    assert error(strong.latent, weak.latent) > 0.1
