"""Load Compiled Cache, as the server shows it."""

import pytest
import torch

from support.comfyui.server import JobFailed
from support.comfyui.workflows import text_to_image

NODE, NAME = "WarmstartLoadCompiledCache", "SD15, float32, CPU"


def run(server, model="small_sd15", cache="auto", on_miss=None, **settings):
    inputs = {"cache": cache} | ({"on_miss": on_miss} if on_miss else {})
    return server.run(text_to_image(model, [(NODE, inputs)], **settings))


def test_node_lists_the_store_by_readable_names(cpu_server, compare):
    compare()
    info = cpu_server.request(f"/object_info/{NODE}")[NODE]
    order = info["input_order"]
    assert (order["required"], order["optional"]) == (["model", "cache"], ["on_miss", "precision"])
    cache = info["input"]["required"]["cache"][1]
    assert cache["options"][0] == cache["default"] == "auto" and NAME in cache["options"]


@pytest.mark.parametrize("cache", ["auto", NAME, "SDXL, float16, Some other card", "../../x.bin"])
def test_stored_code_runs_whichever_cache_the_workflow_names(cpu_server, compare, cache):
    compiled = compare().latent
    result = run(cpu_server, cache=cache)
    assert torch.equal(result.latent, compiled)
    assert result.counted["compiled_calls"] > 0 == result.counted["eager_calls"]
    assert result.counted["traces"] == 0
    assert (f'no cache "{cache}"' in cpu_server.log()) == (cache not in ("auto", NAME))


def test_miss_compiles_nothing_and_runs_eagerly_or_stops(cpu_server, compare):
    compare()
    # No test compiles this model for a batch of one.
    plain = cpu_server.run(text_to_image("small_sdxl", cfg=1.0)).latent
    result = run(cpu_server, "small_sdxl", cfg=1.0)
    torch.testing.assert_close(result.latent, plain, rtol=1e-3, atol=1e-3)
    assert result.counted["eager_calls"] > 0 == result.counted["compiled_calls"]
    assert result.counted["traces"] == cpu_server.status()["compiling"] == 0
    with pytest.raises(JobFailed, match=r"no code for BasicTransformerBlock .* differ: built with"):
        run(cpu_server, "small_sdxl", on_miss="stop", cfg=1.0)
    with pytest.raises(JobFailed, match=f'no cache "Other" .*{NAME}'):
        run(cpu_server, cache="Other", on_miss="stop")
    assert run(cpu_server, cache=NAME, on_miss="stop").counted["compiled_calls"] > 0
