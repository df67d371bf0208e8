import pytest

from support.comfyui.workflows import COMPILE, error, stock, stored_as, switch, text_to_image

pytestmark = pytest.mark.gpu
LINEAR = "small_lora_linear"


def sample(server, nodes, model="small_sd15", steps=4, **settings):
    return server.run(text_to_image(model, nodes, width=256, height=256, steps=steps, **settings))


def test_switches_keep_the_graph_and_repeat_their_bits(compare, server, mode):
    chains = [[switch(LINEAR)], [switch(), switch(LINEAR, -0.5)], [switch(None)], [switch(LINEAR)]]
    expected = [compare(before=chain).latent for chain in chains]
    sample(server, [switch(LINEAR, 0.5), COMPILE])
    for chain, latent in zip(chains, expected, strict=True):
        result = sample(server, [*chain, COMPILE], steps=5)
        assert error(result.latent, latent) == 0 == result.counted["traces"]
        if mode == "default":
            assert (result.counted["switches"], result.counted["replays"]) == (1, 5)
    assert error(expected[0], expected[2]) > 5e-2


@pytest.mark.parametrize(
    ("model", "name", "edit"),
    [
        ("small_sd15", "small_lora", None),
        ("small_sd15", LINEAR, None),
        ("small_flux", "small_flux_lora", None),
        ("small_flux", "small_flux_lora", stored_as("fp8_e4m3fn")),
    ],
    ids=["convolutions", "linear", "bf16", "fp8"],
)
def test_quick_merge_has_comfyuis_bits(server, dynamic, model, name, edit):
    def run(nodes):
        return sample(server, nodes, model, edit=edit)

    # ComfyUI's very first step with fp8 uses weights that are not rounded yet.
    run(stock([switch(name, -0.7)]))
    expected = run(stock([switch(name, -0.7)])).latent
    for strength in (1.0, 0.3, -0.7):
        result = run([switch(name, strength)])
    assert (result.counted["switches"], error(result.latent, expected)) == (1, 0)
    assert any(report["pristine_bytes"] for report in server.status()["models"])


def test_switch_loads_nothing_again(server, dynamic):
    for strength in (0.1, 0.2):
        sample(server, [switch(LINEAR, strength), COMPILE])
    loads = server.log().count("Model BaseModel prepared")
    assert sample(server, [switch(LINEAR, 0.3), COMPILE]).counted["switches"] == 1
    assert server.log().count("Model BaseModel prepared") == loads


def test_200_switches_leave_no_drift(server, dynamic):
    def many(graph, inputs):
        base, small = (
            inputs["model"],
            graph.add("EmptyLatentImage", width=64, height=64, batch_size=1),
        )
        for number in range(200):
            kind, settings = switch(LINEAR if number % 20 else "small_lora", (number - 99.5) / 100)
            changed = {"model": graph.add(kind, model=base, **settings), "latent_image": small}
            small = graph.add("KSampler", **inputs | changed | {"steps": 1})
        graph.add("SaveLatent", samples=small, filename_prefix="drift")

    before = sample(server, [COMPILE]).latent
    assert sample(server, [COMPILE], edit=many).counted["switches"] >= 200
    assert error(sample(server, [switch(None), COMPILE]).latent, before) == 0


def test_switch_after_an_eviction(compare, server, dynamic):
    expected = compare(before=[switch(LINEAR)], steps=4).latent
    for strength in (0.5, 0.7):
        sample(server, [switch(LINEAR, strength), ("Evict", {"every": 4}), COMPILE])
    assert error(sample(server, [switch(LINEAR), COMPILE]).latent, expected) == 0


def test_switch_without_pristine_copies_uploads_its_layers(compare, server, dynamic):
    chain = [switch(), switch(LINEAR)]
    expected = compare(before=chain, steps=5).latent
    server.free()  # and with it the pristine copies
    sample(server, [switch(None), COMPILE], steps=5)
    result = sample(server, [*chain, COMPILE], steps=5)
    assert result.counted["switches"] == 1 and result.counted["replays"] >= 4
    assert error(result.latent, expected) < 5e-3
    assert error(sample(server, [*chain, COMPILE], steps=5).latent, expected) == 0
