import shutil

import pytest
import torch
from safetensors.torch import save_file

from support.comfyui.server import JobFailed
from support.comfyui.workflows import COMPILE, error, switch, text_to_image


@pytest.fixture(scope="module")
def base(compare):
    return compare().latent


@pytest.fixture(scope="module")
def folder(cpu_server):
    path = cpu_server.base / "models" / "loras"
    path.mkdir(parents=True, exist_ok=True)
    return path


def named(name):
    return "WarmstartSwitchLora", {"lora_name": name}


def test_changes_of_lora_rank_and_strength_compile_nothing(compare, base):
    chain = [switch(), switch("small_lora_linear", -0.5)]
    results = [
        compare(before=[switch()]),
        compare(after=[switch("small_lora_linear")]),
        compare(before=chain[:1], after=chain[1:]),
        compare(before=[switch(strength=-0.3)]),
    ]
    assert all(error(result.latent, base) > 1e-2 for result in results)
    assert not any(result.counted["traces"] for result in results)
    assert torch.equal(compare(before=[switch()]).latent, results[0].latent)


@pytest.mark.parametrize("node", [switch(None), switch(strength=0.0), named(None)])
def test_no_lora_gives_the_base_bit_for_bit(cpu_server, base, node):
    cpu_server.run(text_to_image(nodes=[switch(), COMPILE]))
    assert torch.equal(cpu_server.run(text_to_image(nodes=[node, COMPILE])).latent, base)


def test_text_encoder_is_patched_as_by_the_stock_loader(cpu_server, folder):
    stem = "lora_te_text_model_encoder_layers_0_mlp_fc1"
    up, down = torch.ones(3072, 1), torch.linspace(-1, 1, 768).view(1, 768)
    content = {f"{stem}.lora_up.weight": up, f"{stem}.lora_down.weight": down}
    save_file(content, folder / "words.safetensors")

    def run(class_type, strength):
        def edit(graph, inputs):
            node, _ = graph.add(
                class_type, model=inputs["model"], clip=[graph.find("CheckpointLoaderSimple"), 1],
                lora_name="words.safetensors", strength_model=0.0, strength_clip=strength,
            )  # fmt: skip
            graph[inputs["positive"][0]]["inputs"]["clip"] = [node, 1]

        return cpu_server.run(text_to_image(edit=edit)).latent

    ours = run("WarmstartSwitchLora", -0.5)
    assert torch.equal(ours, run("LoraLoader", -0.5))
    assert error(ours, run("WarmstartSwitchLora", 0.0)) > 1e-3


def test_bad_lora_names_the_cause_and_leaves_the_model(cpu_server, model_folder, folder, base):
    whole = (model_folder / "loras/small_lora.safetensors").read_bytes()
    (folder / "half.safetensors").write_bytes(whole[: len(whole) // 2])
    for name, cause in [
        ("half.safetensors", "is cut off"),
        ("small_flux_lora.safetensors", "another architecture"),
        ("gone.safetensors", "no LoRA 'gone.safetensors'"),
        (str(model_folder / "loras/small_lora.safetensors"), "there is no LoRA"),
        (5, "no LoRA 5"),
    ]:
        with pytest.raises(JobFailed, match=cause):
            cpu_server.run(text_to_image(nodes=[named(name), COMPILE]))
    assert torch.equal(cpu_server.run(text_to_image(nodes=[COMPILE])).latent, base)


def test_overwritten_file_takes_effect_under_a_windows_name(cpu_server, model_folder, folder):
    (folder / "my styles").mkdir()
    for name in ("small_lora", "small_lora_other"):
        source = model_folder / f"loras/{name}.safetensors"
        shutil.copyfile(source, folder / "my styles" / "füchse.safetensors")
        ours = cpu_server.run(text_to_image(nodes=[named("my styles\\füchse.safetensors")]))
        assert torch.equal(ours.latent, cpu_server.run(text_to_image(nodes=[switch(name)])).latent)


def test_overwritten_file_takes_effect_when_its_name_comes_over_a_link(
    cpu_server, model_folder, folder
):
    def edit(graph, _):
        name = graph.add("AnyText", text="trained.safetensors")
        graph[graph.find("WarmstartSwitchLora")]["inputs"]["lora_name"] = name

    linked = text_to_image(nodes=[switch()], edit=edit)
    names, latents = ("small_lora", "small_lora_other"), []
    for name in names:
        shutil.copyfile(model_folder / f"loras/{name}.safetensors", folder / "trained.safetensors")
        latents.append(cpu_server.run(linked).latent)
        cached = cpu_server.history(cpu_server.queue(linked))[1]["execution_cached"]["nodes"]
        assert linked.find("KSampler") in cached
    for name, latent in zip(names, latents, strict=True):
        assert torch.equal(latent, cpu_server.run(text_to_image(nodes=[switch(name)])).latent)


def test_freeing_memory_empties_the_cache(cpu_server):
    cpu_server.run(text_to_image(nodes=[switch(strength=0.123)]))
    assert "small_lora.safetensors" in cpu_server.status()["loras"]["ready"]
    cpu_server.free()
    assert cpu_server.status()["loras"]["ready"] == []
