import pytest

from support.comfyui import vaes
from support.comfyui.workflows import error


@pytest.mark.parametrize(
    ("name", "node", "shape"),
    [
        ("small_sd15", "VAEDecode", (2, 4, 3, 5)),
        ("small_sd15", "VAEEncodeForInpaint", (1, 35, 44, 3)),
        ("small_flux_vae", "VAEDecode", (1, 16, 4, 3)),
        ("small_flux_vae", "VAEEncode", (2, 27, 32, 4)),
        ("small_wan_vae", "VAEDecode", (2, 16, 4, 3, 5)),
        ("small_wan_vae", "VAEDecode", (1, 16, 1, 6, 4)),  # as Qwen-Image uses it
        ("small_wan_vae", "VAEEncode", (10, 24, 35, 3)),
        ("small_wan_vae", "VAEDecodeTiled", (1, 16, 2, 10, 4)),
        ("small_wan_vae", "VAEEncodeTiled", (5, 80, 32, 3)),
        ("small_sd15", "VAEDecodeTiled", (1, 4, 9, 2)),
        ("small_sd15", "VAEEncodeTiled", (1, 72, 16, 3)),
    ],
)
def test_stock_nodes_give_eagers_result(cpu_server, name, node, shape):
    vaes.compare(cpu_server, 1e-4, name, node, shape, **(vaes.TILES if "Tiled" in node else {}))


def test_seamless_tiling_can_be_turned_on_and_off(cpu_server):
    plain, seamless, again = (
        vaes.compare(cpu_server, 1e-4, "small_sd15", "VAEDecode", (1, 4, 4, 4), padding=mode).latent
        for mode in ("zeros", "circular", "zeros")
    )
    assert error(again, plain) == 0 and error(seamless, plain) > 0.05
    reports = [report for report in cpu_server.status()["models"] if report["kind"] == "vae"]
    assert "compiled" in {report["state"] for report in reports}
