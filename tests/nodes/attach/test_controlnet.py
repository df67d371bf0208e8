import copy

import comfy.controlnet
import pytest

from plugin.nodes.attach import controlnet
from plugin.nodes.comfyui.services import services
from warmstart.base.options import Options


@pytest.fixture(scope="module")
def net(model_folder):
    return comfy.controlnet.load_controlnet(
        str(model_folder / "controlnet/small_controlnet.safetensors")
    )


def test_compiled_controlnet_is_an_ordinary_one(net):
    compiled = controlnet.attach(net, Options(), None).copy()
    assert type(compiled) is type(net)
    assert compiled.control_model.dtype == net.control_model.dtype
    assert compiled.control_model_wrapped.is_clone(net.control_model_wrapped)
    twin = copy.deepcopy(compiled.control_model).warmstart_run.model
    assert type(twin) is type(net.control_model) and twin is not net.control_model
    assert not net.control_model_wrapped.callbacks


@pytest.mark.parametrize(
    "other",
    [comfy.controlnet.ControlLora({}), comfy.controlnet.T2IAdapter(None, 3, 8, "nearest-exact")],
    ids=["Control-LoRA", "T2I-Adapter"],
)
def test_control_without_a_model_of_its_own_passes_through_and_says_so(other):
    assert controlnet.attach(other, Options(), None) is other
    assert type(other).__name__ in services.engine.snapshot()["messages"][-1]
