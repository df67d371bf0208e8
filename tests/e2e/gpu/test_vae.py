import pytest
import torch

from support import card
from support.card import GIB, MIB
from support.comfyui import vaes
from support.comfyui.server import Server
from support.comfyui.workflows import Workflow, error
from support.seeded import models

pytestmark = pytest.mark.gpu


@pytest.mark.parametrize(
    ("name", "node", "shape"),
    [
        ("small_sd15", "VAEDecode", (3, 4, 33, 47)),
        ("small_sd15", "VAEEncodeForInpaint", (1, 300, 410, 3)),
        ("small_flux_vae", "VAEDecodeTiled", (1, 16, 20, 12)),
        ("small_flux_vae", "VAEEncode", (2, 256, 320, 3)),
        ("small_wan_vae", "VAEDecode", (2, 16, 6, 15, 26)),
        ("small_wan_vae", "VAEDecode", (1, 16, 1, 33, 20)),
        ("small_wan_vae", "VAEEncode", (18, 120, 208, 3)),
        ("wan22_vae", "VAEDecode", (1, 48, 4, 7, 9)),
        ("wan22_vae", "VAEEncode", (13, 96, 128, 3)),
        ("small_ltx2_vae", "VAEDecode", (2, 128, 4, 5, 7)),
        ("small_ltx2_vae", "VAEDecodeTiled", (1, 128, 3, 5, 3)),
        ("small_ltx2_vae", "VAEEncode", (19, 96, 160, 3)),
        ("flux2_vae", "VAEDecode", (2, 128, 9, 14)),
        ("flux2_vae", "VAEEncode", (1, 208, 144, 3)),
    ],
)
def test_stock_nodes_give_eagers_result_each_time(server, model_folder, name, node, shape):
    if not name.startswith("small_"):
        models.write_at_once(model_folder, [name])
    tiles = vaes.TILES if "Tiled" in node else {}
    first, again = (vaes.compare(server, 5e-2, name, node, shape, **tiles) for _ in range(2))
    assert torch.equal(first.latent, again.latent)


def test_seamless_tiling_matches(server):
    for mode in ("circular", "zeros"):
        vaes.compare(server, 5e-2, "small_sd15", "VAEDecode", (1, 4, 24, 24), padding=mode)


def test_second_look_runs_in_fp64_on_the_hosts_weights(tmp_path, model_folder, store, flags):
    graph = Workflow()
    latent = graph.add("SeededLatent", shape="1", seed=0)
    graph.add("Nothing", image=graph.add("NoTolerance", latent=latent))
    with Server(tmp_path, model_folder, *flags, env={"WARMSTART_CACHE_DIR": store}) as own:
        own.run(graph)
        vaes.compare(own, 5e-2, "small_sd15", "VAEEncode", (1, 256, 256, 3))
        vaes.compare(own, 5e-2, "small_wan_vae", "VAEDecode", (1, 16, 2, 12, 12))


def test_new_size_builds_no_kernel(tmp_path, model_folder, dynamic):
    store, binaries = tmp_path / "store", []  # other test processes add to the shared one
    with Server(tmp_path, model_folder, env={"WARMSTART_CACHE_DIR": store}) as own:
        for shape in [(1, 4, 32, 32), (3, 4, 17, 9), (1, 4, 1, 3), (2, 4, 65, 127)]:
            vaes.compare(own, 5e-2, "small_sd15", "VAEDecode", shape)
            binaries.append(frozenset(store.rglob("*.bin")))
    assert binaries[0]
    assert len(set(binaries)) == 1


@pytest.mark.parametrize(("flag", "tolerance"), [("--fp16-vae", 1e-2), ("--fp32-vae", 5e-3)])
def test_flat_images_give_no_nan(tmp_path, model_folder, store, dynamic, flag, tolerance):
    with Server(tmp_path, model_folder, flag, env={"WARMSTART_CACHE_DIR": store}) as own:
        for shape in [(3, 256, 256, 3), (4, 512, 384, 3)]:
            vaes.compare(own, tolerance, "small_sd15", "VAEEncode", shape, flat=True)
        vaes.compare(own, tolerance, "small_wan_vae", "VAEEncode", (5, 64, 64, 3), flat=True)


@pytest.mark.parametrize(
    ("name", "node", "shape"),
    [
        ("small_sd15", "VAEDecode", (2, 4, 256, 200)),
        ("small_sd15", "VAEEncode", (1, 2048, 2000, 3)),
        ("small_wan_vae", "VAEDecode", (1, 16, 3, 240, 160)),
    ],
)
def test_out_of_vram_it_works_in_strips_without_seams(server, name, node, shape):
    whole = server.run(vaes.job(name, node, shape))
    server.free()
    with card.all_held_but(2 * GIB):
        strips = server.run(vaes.job(name, node, shape))
    assert whole.counted["vae_strips"] == 0 == strips.counted["eager_calls"], server.log()
    assert strips.counted["vae_strips"] > 1
    assert error(strips.latent, whole.latent) < 3e-2
    rows = (strips.latent - whole.latent).abs().movedim(1 if "Decode" in node else 2, 0)
    by_row = rows.flatten(1).mean(1)
    assert by_row.max() <= 2 * by_row.median() + 1e-3


def test_unloading_returns_its_memory(server):
    used = []
    for fast in (True, False, True):  # the first loads the kernels' code
        server.run(vaes.job("small_sd15", "VAEDecode", (1, 4, 128, 128), fast=fast, save=False))
        server.free()
        used.append(card.used_by(server))
    assert used[2] <= used[1] + 20 * MIB
