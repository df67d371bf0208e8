"""Other threads may use a compiled pipeline, and change it, at any time."""

import copy
import pickle
import threading
from concurrent.futures import Future, ThreadPoolExecutor
from functools import partial

import peft
import pytest
import torch

import warmstart
from support.comfyui.workflows import error
from support.seeded import pipelines
from support.seeded.pipeline_pairs import SCALED, Pair, after_first_step, denoise, once_inside
from support.seeded.pipelines import image

pytestmark = pytest.mark.usefixtures("pipeline_engine")


def on_another_thread(function, *args):
    """A hang fails the test, and does not keep the process alive."""
    result = Future()

    def work():
        try:
            result.set_result(torch.no_grad()(function)(*args))
        except Exception as failure:
            result.set_exception(failure)

    threading.Thread(target=work, daemon=True).start()
    return result.result(timeout=60)


@pytest.mark.parametrize(
    "action", [lambda pipe: pipe.set_adapters("a", -2.0), lambda pipe: pipe.unload_lora_weights()]
)
def test_another_thread_can_change_loras_during_a_step(action):
    pair = Pair(pipelines.sd15).load()
    pair.change(
        lambda pipe: once_inside(pipe.unet.mid_block, partial(on_another_thread, action, pipe))
    )
    pair.compare(compiled=False, call=denoise)
    pair.compare(call=denoise)


def test_another_thread_sees_the_plain_model_during_a_step():
    pair, seen = Pair(pipelines.sd15).load(), {}
    unet = pair.ours.unet

    def look():
        before = warmstart.snapshot()["counters"]["compiled_calls"]
        seen.update(lora=peft.get_peft_model_state_dict(unet, adapter_name="a"))
        seen.update(copy=copy.deepcopy(unet), pickle=pickle.dumps(unet), result=denoise(unet))
        assert warmstart.snapshot()["counters"]["compiled_calls"] == before

    once_inside(unet.mid_block, partial(on_another_thread, look))
    pair.compare(compiled=False, call=denoise, **SCALED)
    assert pair.counted["compiled_calls"] > 0
    expected = peft.get_peft_model_state_dict(pair.plain.unet, adapter_name="a")
    torch.testing.assert_close(seen["lora"], expected)
    assert b"warmstart" not in seen["pickle"]
    for result in (seen["result"], denoise(seen["copy"]), denoise(pickle.loads(seen["pickle"]))):
        assert torch.equal(result, denoise(pair.plain))


@pytest.mark.parametrize("inside_a_step", [False, True])
def test_callback_or_hook_can_wait_for_models_on_another_thread(inside_a_step):
    pair, latent, results = Pair(pipelines.sd15), torch.randn(1, 4, 8, 12), []

    def use(pipe):
        whole = image(pipe, 3)
        return pipe.vae.decode(latent).sample, denoise(pipe), whole

    def wait(_=None):
        results.extend(on_another_thread(use, pair.ours))

    if inside_a_step:
        once_inside(pair.ours.unet.mid_block, wait)
    before = warmstart.snapshot()["counters"]["compiled_calls"]
    results.append(image(pair.ours, **after_first_step(id if inside_a_step else wait)))
    with torch.no_grad():
        expected = *use(pair.plain), image(pair.plain)
    assert max(error(*two) for two in zip(results, expected, strict=True)) < pair.tolerance
    assert warmstart.snapshot()["counters"]["compiled_calls"] > before


def test_any_thread_can_call_it(device):
    pair = Pair(pipelines.sd15, device)
    expected = [image(pair.plain, seed, num_inference_steps=5) for seed in range(4)]
    before = warmstart.snapshot()["counters"]
    with ThreadPoolExecutor(4) as pool:
        results = list(pool.map(partial(image, pair.ours, num_inference_steps=5), range(4)))
    assert max(map(error, results, expected)) < pair.tolerance
    after = warmstart.snapshot()["counters"]
    assert after["eager_calls"] == before["eager_calls"]
    assert after["compiled_calls"] > before["compiled_calls"]
