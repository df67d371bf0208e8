"""The main job on a GPU."""

import pytest

from support.comfyui.server import Server
from support.comfyui.workflows import COMPILE, error, lora, text_to_image
from support.seeded import models

pytestmark = pytest.mark.gpu


def assert_replayed(server, result):
    assert result.counted["replays"] > 0 and result.counted["eager_calls"] == 0, server.status()


@pytest.mark.parametrize("model", ["small_sd15", "small_sdxl", "small_flux"])
def test_samples_on_the_tuned_path(compare, server, model):
    assert_replayed(server, compare(model))
    again = compare(model, seed=2, prompt="a blue fox")
    assert again.counted["replays"] == again.counted["compiled_calls"]  # from the first step on
    assert_replayed(server, again)


def test_qwen_image_is_replayed_and_keeps_its_patches(compare, server, model_folder):
    models.write(model_folder, "tiny_qwen")
    settings = {"negative": "a bad photo", "steps": 6, "tolerance": 3e-2}
    assert_replayed(server, compare("tiny_qwen", **settings))
    assert_replayed(server, compare("tiny_qwen", prompt="a blue hen", **settings))
    for amount in (0.5, -2.0):
        patch = ("FamilyPatch", {"kind": "qwen", "amount": amount})
        assert compare("tiny_qwen", [patch], **settings).counted["replays"] == 0


def test_short_job_gets_a_graph_only_when_its_size_comes_back(compare):
    first, second = (compare(width=192, height=320, steps=4).counted for _ in range(2))
    assert (first["captures"], second["captures"], second["replays"]) == (0, 1, 3)


def test_memory_features_stay_as_the_user_set_them(compare, server, mode):
    compare()
    default = mode == "default"
    assert ("cudaMallocAsync" in server.request("/system_stats")["devices"][0]["name"]) == default
    assert ("prepared for dynamic VRAM loading" in server.log()) == default


def test_general_path(compare, server):
    counted = compare("small_wan").counted
    assert counted["compiled_calls"] > 0 and counted["eager_calls"] == 0


@pytest.mark.parametrize("model", ["small_sd15", "small_flux"])
def test_new_sizes_compile_nothing(compare, server, model):
    compare(model)
    sizes = [
        (1024, 1024),
        (512, 2048),
        (2048, 512),
        (896, 768),
        (960, 720),
        (1000, 1000),
        (200, 136),
    ]
    for width, height in sizes:
        counted = compare(model, width=width, height=height, steps=3).counted
        assert counted["traces"] == counted["eager_calls"] == 0 < counted["compiled_calls"]


def test_loras_take_effect_and_leave_no_trace(compare, server):
    base = compare()
    first = compare(before=[lora()])
    both = compare(before=[lora()], after=[lora("small_lora_other", 0.8)])
    assert min(error(first.latent, base.latent), error(both.latent, first.latent)) > 5e-2
    assert_replayed(server, both)
    assert both.counted["traces"] == 0
    assert error(compare().latent, base.latent) == 0


def test_plain_model_keeps_its_bits(server):
    plain = [server.run(text_to_image(width=256, height=256)).latent for _ in range(3)]
    assert error(plain[1], plain[2]) == 0, "ComfyUI does not repeat itself"
    assert_replayed(
        server, server.run(text_to_image(nodes=[COMPILE], width=256, height=256, steps=5))
    )
    assert error(server.run(text_to_image(width=256, height=256)).latent, plain[2]) == 0


def test_eviction_between_steps(compare, server, dynamic):
    assert_replayed(server, compare(before=[lora(), ("Evict", {"every": 2})], steps=8))


def test_repeated_job_is_not_loaded_again(server, dynamic):
    def run(nodes):
        before = server.log().count("Model BaseModel prepared")
        result = server.run(text_to_image(nodes=nodes, width=256, height=256, steps=5))
        return result.latent, server.log().count("Model BaseModel prepared") - before

    # The evictions make the skipped load's LoRA merge again.
    nodes = [lora(), ("Evict", {"every": 5}), COMPILE]
    (first, loads), _, (second, reloads) = (run(nodes) for _ in range(3))  # one tries skipping
    assert (loads, reloads, error(second, first)) == (1, 0, 0)
    server.request("/free", {"unload_models": True})
    server.wait_until(lambda: not any(m["copy_bytes"] for m in server.status()["models"]), "it", 30)
    third, loads = run(nodes)
    assert (loads, error(third, first)) == (1, 0)


@pytest.mark.parametrize("leave_mib", [700, 200])
def test_optional_memory_gives_way(compare, server, leave_mib):
    compare()
    squeeze = ("FillVram", {"leave_mib": leave_mib, "from_step": 2})
    settings = {"width": 256, "height": 256, "steps": 5}
    ours = server.run(text_to_image(nodes=[lora(), squeeze, COMPILE], **settings))
    assert all(m["graphs"] == m["copy_bytes"] == 0 for m in server.status()["models"])
    assert ours.counted["compiled_calls"] > 0 == ours.counted["eager_calls"]
    assert error(ours.latent, server.run(text_to_image(nodes=[lora()], **settings)).latent) < 1e-2


@pytest.mark.parametrize(
    "kind", ["inner_hook", "block_hook", "replaced_global", "replaced_outer_function", "seamless"]
)
def test_patch_in_the_middle_of_a_run_is_not_replayed_over(compare, server, kind):
    base = compare()
    patched = compare(
        after=[("Meddle", {"kind": kind, "amount": -2.0, "from_step": 1})], uncompiled=True
    )
    assert error(patched.latent, base.latent) > 2e-2
    assert_replayed(server, compare())


def test_unloading_frees_graphs_and_copies(compare, server):
    server.run(text_to_image(nodes=[COMPILE], steps=5))
    assert any(m["graphs"] and m["copy_bytes"] for m in server.status()["models"])
    server.request("/free", {"unload_models": True})
    server.wait_until(
        lambda: not any(m["graphs"] or m["copy_bytes"] for m in server.status()["models"]),
        "the memory to be freed",
        timeout=30,
    )
    assert_replayed(server, compare())


def test_restart_compiles_nothing(compare, server, flags, store, model_folder, tmp_path):
    before = compare()
    # With empty compiler caches, the store alone has to be enough.
    env = {
        "WARMSTART_CACHE_DIR": store,
        "TORCHINDUCTOR_CACHE_DIR": tmp_path / "inductor",
        "TRITON_CACHE_DIR": tmp_path / "triton",
    }
    with Server(tmp_path, model_folder, *flags, env=env) as restarted:
        after = compare(on=restarted)
        assert_replayed(restarted, after)
    assert after.counted["traces"] == after.counted["compiles"] == 0 < after.counted["cache_loads"]
    assert error(after.latent, before.latent) == 0


def test_blocks_compile_without_a_c_compiler(compare, flags, model_folder, tmp_path):
    env = {"CC": "no-such-compiler", "CXX": "no-such-compiler", "TRITON_CACHE_DIR": tmp_path}
    with Server(tmp_path, model_folder, *flags, env=env) as bare:
        result = compare(on=bare)
        assert_replayed(bare, result)
        assert result.counted["compiles"] > 0 and "compiler" not in bare.log()


def test_uncompiled_steps_still_replay(compare, flags, model_folder, tmp_path):
    env = {"WARMSTART_DISABLE": "regions,kernels"}
    with Server(tmp_path, model_folder, *flags, env=env) as bare:
        counted = compare(on=bare, uncompiled=True).counted
        assert counted["replays"] > 0 == counted["compiles"]


def test_compile_that_runs_out_of_vram_is_tried_again_in_the_next_run(
    compare, dynamic, server, model_folder, tmp_path
):
    server.free()  # what it keeps would give way to the compile
    with Server(tmp_path, model_folder) as fresh:
        plain = fresh.run(text_to_image()).latent
        squeeze = ("FillVram", {"leave_mib": 300, "from_step": 0})
        tight = fresh.run(text_to_image(nodes=[squeeze, COMPILE]))
        assert error(tight.latent, plain) < 1e-2
        assert tight.counted["compiles"] == 0
        assert fresh.log().count("compiling failed (out of memory)") == 1, fresh.status()
        assert_replayed(fresh, compare(on=fresh))
