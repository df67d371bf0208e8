"""We skip ComfyUI's load of a model only while that load would do nothing more than we do.

The plugin checks that once in each process, by the model's attributes and the calls on its pages.
The last tests here look further, and are meant to fail on a release whose load does something new.
"""

import hashlib
import sys
from collections.abc import Mapping
from types import ModuleType

import comfy.model_management as mm
import pytest
import torch
from comfy.model_patcher import LowVramPatch, ModelPatcher
from comfy.patcher_extension import CallbacksMP, WrappersMP

from plugin.nodes.weights import load_effects
from support.simulated.vram import CARD

#: What the loads of ComfyUI 0.30.0 to 0.33.0 call. Before a name is added, read what it does.
KNOWN_CALLS = """
    __enter__ __exit__ __init__ _load_list _vbar_get apply_hooks calculate_shape cast_to_device
    check_module_offload_mem create_transformer_options_from_hooks force_load_param
    get_all_callbacks get_attr get_key_weight key_param_name_to_key low_vram_patch_estimate_vram
    module_size move_weight_functions patch_weight_to_device resolve_attr restore_loaded_backups
    set_attr_buffer set_attr_param set_dirty setup_param unpatch_hooks use_ejected
    vram_aligned_size
"""


def test_repeated_job_is_not_loaded_again(jobs):
    expected, model = jobs.eager(0.5), jobs.model(0.5)
    results = [jobs.run(model) for _ in range(3)]
    for result in results:
        jobs.require(result, expected)
    # In the second job the full load follows ours, and must find nothing left to do.
    assert [result.counted["loads"] for result in results] == [1, 1, 0]


@pytest.mark.parametrize(
    "more",
    [
        lambda patcher: setattr(patcher.model, "note", str(patcher.patches_uuid)),
        lambda patcher: patcher.model.dynamic_vbars[CARD].set_watermark_limit(0),
    ],
    ids=["state", "call"],
)
def test_load_that_does_more_is_never_skipped(jobs, after_each_load, turned_off, more):
    after_each_load(more)
    assert jobs.check(0.5, 1.0, 0.2, -1.0)["loads"] > 0
    assert "SKIPPING" in turned_off() and turned_off() <= {"SKIPPING", "SWITCHING"}


def test_table_that_all_layers_share_is_read_once_for_each_load(jobs):
    reads = []

    class Table(dict):
        def items(self):
            reads.append(True)
            return super().items()

    shared = Table(pins=[1, 2])
    for layer in jobs.base.model.modules():
        layer.shared = shared
    state = load_effects._effects_of(list, jobs.base)[1]
    assert len(reads) == 1 and state[""]["shared"] == {"pins": [1, 2]}


def test_load_that_another_node_waits_for_is_never_skipped(jobs):
    calls = []
    jobs.base.add_callback(CallbacksMP.ON_LOAD, lambda *_: calls.append(True))
    counted = jobs.check(0.5, 1.0, 0.2, -1.0)
    assert counted["loads"] == counted["switches"] == 1 and len(calls) >= 4


def test_write_to_a_small_weight_lasts_until_the_next_load_and_a_read_costs_no_load(jobs):
    layer = jobs.base.model.diffusion_model.single_blocks[0].norm.key_norm
    jobs.check(0.5, 1.0, 0.2)
    (weight,) = layer.parameters()
    weight.data_ptr()  # as a Triton kernel would
    assert jobs.check(0.3)["loads"] == 0
    (weight,) = layer.parameters()
    weight.data.neg_()
    assert jobs.check(0.4)["loads"] == 1


def contents(value, depth):
    """Equal for two values that hold the same, down to `depth` levels."""
    if isinstance(value, torch.Tensor):
        bits = value.to(CARD).flatten().view(torch.uint8).numpy()
        return value.shape, value.dtype, value.device, hashlib.sha1(bits).digest()
    if isinstance(value, bool | int | float | str | torch.dtype | torch.device | None):
        return value
    if isinstance(value, LowVramPatch):
        return value.key, id(value.patches), id(value._pin_state)
    if depth == 0 or callable(value) or isinstance(value, ModuleType | ModelPatcher):
        return type(value)
    if isinstance(value, Mapping):
        return {key: contents(item, depth - 1) for key, item in value.items()}
    if isinstance(value, list | tuple):
        return [contents(item, depth - 1) for item in value]
    return len(value) if isinstance(value, set) else contents(getattr(value, "__dict__", 0), depth)


def state_of(patcher):
    """The patcher, each layer with its weights, and the globals of ComfyUI's own modules."""
    modules = {name: it for name, it in sys.modules.items() if name.startswith("comfy.")}
    owners = {"patcher": patcher, **dict(patcher.model.named_modules()), **modules}
    return {
        f"{path}.{name}": contents(value, 1 if path in modules else 3)
        for path, owner in owners.items()
        for name, value in vars(owner).items()
        if not name.startswith("__") and name != "_last_prepare_log_key"
    }


def left_out_by_a_skipped_load(jobs):
    """What ComfyUI's load still changes when it runs right after ours."""
    differences = []

    def load_in_full(executor, *args, **kwargs):
        before = state_of(model)
        type(model).load(model, CARD)
        after = state_of(model)
        differences.extend(key for key in before | after if before.get(key) != after.get(key))
        return executor(*args, **kwargs)

    for strength in (0.5, 1.0, 0.2):
        jobs.run(jobs.model(strength, compiled=False))
    model = jobs.model(-0.7, compiled=False)
    model.add_wrapper(WrappersMP.SAMPLER_SAMPLE, load_in_full)
    assert jobs.run(model).counted["loads"] == 1, "the job's own load was not skipped"
    return differences


def test_this_comfyuis_load_changes_nothing_that_a_skipped_one_leaves_out(jobs):
    assert left_out_by_a_skipped_load(jobs) == []


@pytest.mark.parametrize(
    ("more", "changed"),
    [
        (lambda _: vars(mm).update(LOADS=mm.LOADS + 1), "comfy.model_management.LOADS"),
        (lambda patcher: patcher.model.loads.add_(1), ".loads"),
    ],
    ids=["global", "tensor"],
)
def test_that_check_sees_what_the_plugins_own_cannot(
    jobs, after_each_load, monkeypatch, more, changed
):
    monkeypatch.setattr(mm, "LOADS", 0, raising=False)
    jobs.base.model.loads = torch.zeros(1)
    after_each_load(more)
    assert left_out_by_a_skipped_load(jobs) == [changed]


def test_this_comfyuis_load_calls_nothing_that_we_have_not_read(jobs):
    """A new call may have an effect that no state shows, such as a wait or a transfer."""
    called = set()

    def note(frame, event, _):
        module, caller = frame.f_globals["__name__"], frame.f_back.f_globals["__name__"]
        if event == "call" and caller == "comfy.model_patcher" and module.startswith("comfy"):
            called.add(frame.f_code.co_name)

    model = jobs.model(0.5, compiled=False)
    jobs.run(model)
    previous = sys.getprofile()
    sys.setprofile(note)
    try:
        type(model).load(model, CARD, dirty=True)
    finally:
        sys.setprofile(previous)
    assert "setup_param" in called
    new = sorted(filter(str.isidentifier, called - set(KNOWN_CALLS.split())))
    assert not new, f"its load also calls {' '.join(new)}"
