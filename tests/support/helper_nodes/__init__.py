"""A node pack for the tests. Its patches do what other people's nodes do to a model."""

import time
import zlib
from contextlib import ExitStack, contextmanager, suppress
from unittest import mock

import comfy.ldm.modules.attention as attention
import comfy.model_management
import torch
from comfy.patcher_extension import WrappersMP
from comfy_api.torch_helpers import set_torch_compile_wrapper


def node(returns, **inputs):
    """Makes a node class of a function."""

    def register(function):
        NODE_CLASS_MAPPINGS[function.__name__] = type(
            function.__name__,
            (),
            {
                "INPUT_TYPES": classmethod(
                    lambda _: {"required": {k: (v, {}) for k, v in inputs.items()}}
                ),
                "RETURN_TYPES": (returns,),
                "FUNCTION": "run",
                "CATEGORY": "tests",
                "run": lambda _, **given: (function(**given),),
            },
        )

    return register


NODE_CLASS_MAPPINGS = {}


class Nothing:
    INPUT_TYPES = classmethod(lambda _: {"required": {}, "optional": {"image": ("*",)}})
    RETURN_TYPES, FUNCTION, OUTPUT_NODE = (), "run", True

    def run(self, image=None):
        return ()


NODE_CLASS_MAPPINGS["Nothing"] = Nothing


@node("LATENT", latent="LATENT", number="INT")
def Uncached(latent, number):
    return latent


@node("*", text="STRING")
def AnyText(text):
    """As the nodes that pick a file's name for a loader."""
    return text


@node("CONDITIONING", text="STRING", width="INT", pooled="INT")
def SeededConditioning(text, width, pooled):
    """One token a word and two more, in place of a text encoder too large for a test."""
    generator = torch.Generator().manual_seed(zlib.crc32(text.encode()))
    tokens = torch.randn(1, len(text.split()) + 2, width, generator=generator)
    return [[tokens, {"pooled_output": torch.randn(1, pooled, generator=generator)}]]


def _noise(shape, seed):
    return torch.randn([*map(int, shape.split())], generator=torch.Generator().manual_seed(seed))


@node("LATENT", shape="STRING", seed="INT")
def SeededLatent(shape, seed):
    return {"samples": _noise(shape, seed)}


@node("IMAGE", shape="STRING", seed="INT", flat="BOOLEAN")
def SeededImage(shape, seed, flat):
    """With `flat`, the first image is white and the last black."""
    images = _noise(shape, seed).sigmoid_()
    if flat:
        images[0], images[-1] = 1, 0
    return images


@node("IMAGE", image="IMAGE", number="INT")
def UncachedImage(image, number):
    return image


@node("LATENT", image="IMAGE")
def ImageAsLatent(image):
    """So that it can be saved without rounding."""
    return {"samples": image}


@node("VAE", vae="VAE", mode="STRING")
def PadVae(vae, mode):
    """As seamless tiling does it: in place."""
    for conv in _named(vae.first_stage_model, "Conv2d"):
        conv.padding_mode = mode
    return vae


def _wrapped(model, sample=None, predict=None):
    """A clone with a wrapper around each sampler run, each prediction, or both."""
    model = model.clone()
    for kind, wrapper in ((WrappersMP.OUTER_SAMPLE, sample), (WrappersMP.PREDICT_NOISE, predict)):
        if wrapper is not None:
            model.add_wrapper(kind, wrapper)
    return model


def _before_each_step(model, act):
    """Calls `act(inner_model, step, stack)`. Each run counts from 0, and closes the stack."""
    stack, calls = ExitStack(), [0]

    def sample(executor, *args, **kwargs):
        calls[0] = 0
        with stack:
            return executor(*args, **kwargs)

    def predict(executor, *args, **kwargs):
        act(executor.class_obj.inner_model, calls[0], stack)
        calls[0] += 1
        return executor(*args, **kwargs)

    return _wrapped(model, sample=sample, predict=predict)


def _limit_pages(inner_model, mib):
    for vbar in inner_model.dynamic_vbars.values():
        vbar.set_watermark(mib * 2**20)


def _named(model, name):
    return [module for module in model.modules() if type(module).__name__ == name]


@contextmanager
def _set(owner, name, value):
    previous = getattr(owner, name)
    setattr(owner, name, value)
    try:
        yield
    finally:
        setattr(owner, name, previous)  # which leaves a bound method behind, as real nodes do


def _inner_hook(model, amount):
    yield _named(model, "CrossAttention")[1].register_forward_hook(lambda m, i, out: out * amount)


def _block_hook(model, amount):
    block = _named(model, "BasicTransformerBlock")[0]
    yield block.register_forward_hook(lambda m, i, out: out * amount)


def _viewing_hook(model, amount):
    def hook(module, inputs, out):
        return (out.view(out.shape[0], -1) * amount).view(out.shape)

    yield _named(model, "ResBlock")[0].register_forward_hook(hook)


def _replaced_forward(model, amount):
    """As NAG does, it leaves its settings on the layer."""

    def forward(*args, transformer_options, **kwargs):
        layer.amount, layer.sigmas = amount, transformer_options["sigmas"]
        layer.to_q.amount = amount
        result = original(*args, transformer_options=transformer_options, **kwargs)
        return result * layer.amount * layer.sigmas[0]

    layer = _named(model, "CrossAttention")[1]
    original = layer.forward
    yield _set(layer, "forward", forward)


def _replaced_model_forward(model, amount):
    original = model.forward
    yield _set(model, "forward", lambda *args, **kwargs: original(*args, **kwargs) * amount)


def _replaced_method(model, amount):
    original = attention.GEGLU.forward
    yield _set(attention.GEGLU, "forward", lambda self, x: original(self, x) * amount)


def _replaced_global(model, amount):
    original = attention.optimized_attention
    yield _set(attention, "optimized_attention", lambda *a, **k: original(*a, **k) * amount)


def _replaced_outer_function(model, amount):
    import comfy.ldm.modules.diffusionmodules.openaimodel as unet

    original = unet.timestep_embedding
    yield _set(unet, "timestep_embedding", lambda *a, **k: original(*a, **k) * amount)


def _seamless(model, amount):
    for conv in _named(model, "Conv2d"):
        yield _set(conv, "padding_mode", "circular")


def _slow_blocks(model, amount):
    def wait(*_):
        print("helper: block started", flush=True)
        time.sleep(amount)

    for block in [*_named(model, "BasicTransformerBlock"), *_named(model, "WanAttentionBlock")]:
        yield block.register_forward_pre_hook(wait)


def _failed_allocation(model, amount):
    """One, inside a step. Dynamic VRAM answers it by evicting all that it can."""

    def allocate(*_):
        hook.remove()
        with suppress(torch.OutOfMemoryError):
            torch.empty(2**40, dtype=torch.uint8, device="cuda")

    yield (hook := _named(model, "ResBlock")[0].register_forward_pre_hook(allocate))


_MEDDLING = {
    function.__name__[1:]: function
    for function in (
        *(_inner_hook, _block_hook, _viewing_hook, _replaced_forward, _replaced_method),
        *(_replaced_global, _replaced_outer_function, _seamless, _slow_blocks),
        *(_failed_allocation, _replaced_model_forward),
    )
}


@node("MODEL", model="MODEL", kind="STRING", amount="FLOAT", from_step="INT")
def Meddle(model, kind, amount, from_step):
    """Changes the shared module in place, in the middle of a run, and undoes it at the end."""

    def meddle(inner_model, step, stack):
        if step == from_step:
            for change in _MEDDLING[kind](inner_model.diffusion_model, amount):
                stack.enter_context(change)

    return _before_each_step(model, meddle)


@node("MODEL", model="MODEL", kind="STRING", amount="FLOAT")
def Patch(model, kind, amount):
    model = model.clone()
    if kind == "override":
        options = model.model_options["transformer_options"]
        options["optimized_attention_override"] = lambda f, *a, **k: f(*a, **k) * amount
    elif kind == "output":
        model.set_model_attn2_output_patch(lambda out, options: out * amount)
    elif kind == "skip":  # like FreeU, which leaves a model this narrow alone
        model.set_model_output_block_patch(
            lambda h, skip, options: (h, (skip.view(len(skip), -1) * amount).view(skip.shape))
        )
    elif kind == "adapter":
        _add_image_prompt(model, amount)
    elif kind == "inputs":
        model.set_model_attn2_patch(lambda q, k, v, options: (q, k, v * amount))
    elif kind == "longer":  # as regional prompts and reference images do
        calls = {}
        model.set_model_attn2_patch(_counting(amount, calls))
        model.add_wrapper(WrappersMP.OUTER_SAMPLE, lambda f, *a, **k: calls.clear() or f(*a, **k))
    elif kind == "flux":
        model.set_model_attn1_patch(
            lambda q, k, v, extra_options, **_: {"v": v * amount / extra_options["img_slice"][0]}
        )
    elif kind == "block":

        def replace(inputs, extra):
            return {name: x * amount for name, x in extra["original_block"](inputs).items()}

        model.set_model_patch_replace(replace, "dit", "double_block", 1)
    elif kind == "unknown":
        model.set_model_patch(print, "a_new_kind")
    return model


def _counting(amount, calls):
    """Its result depends on how often it has run, so a second call for one block would show."""

    def patch(q, k, v, options):
        place = (options["sigmas"][0].item(), options["block"], options["block_index"])
        count = calls[place] = calls.get(place, 0) + 1
        return q, torch.cat([k, k[:, :2]], 1), torch.cat([v, v[:, :2]], 1) * amount * count

    return patch


def _add_image_prompt(model, weight):
    """Replaces each block's attention to the prompt, and adds one to other tokens."""

    def attend(q, k, v, options):
        heads, scale = options["n_heads"], weight * (1 + options["transformer_index"] / 10)
        extra = attention.optimized_attention(q, k[:, :4].flip(-1), v[:, :4].flip(-1), heads)
        return attention.optimized_attention(q, k, v, heads) + scale * extra

    for part in ("input", "middle", "output"):
        for number in range(12):
            model.set_model_attn2_replace(attend, part, number)


@node("MODEL", model="MODEL")
def TorchCompileEagerly(model):
    """What TorchCompileModel does, with a backend that does not take minutes."""
    model = model.clone()
    set_torch_compile_wrapper(model, "eager", keys=["diffusion_model.time_embed"])
    return model


@node("MODEL", model="MODEL", every="INT")
def Evict(model, every):
    """Throws the weights out of VRAM between steps, as another model's load would."""
    calls = [0]

    def predict(executor, *args, **kwargs):
        calls[0] += 1
        if calls[0] % every == 0:
            for vbar in executor.class_obj.inner_model.dynamic_vbars.values():
                vbar.free_memory(2**40)
                vbar.prioritize()
        return executor(*args, **kwargs)

    return _wrapped(model, predict=predict)


@node("MODEL", model="MODEL", mib="INT")
def KeepInVram(model, mib):
    """Leaves room for only this much of a dynamic model, as a small card would."""

    def predict(executor, *args, **kwargs):
        _limit_pages(inner_model := executor.class_obj.inner_model, mib)
        with ExitStack() as stack:
            for vbar in inner_model.dynamic_vbars.values():  # a slow step would have it lifted
                stack.enter_context(mock.patch.object(vbar, "set_watermark"))
            return executor(*args, **kwargs)

    return _wrapped(model, predict=predict)


@node("MODEL", model="MODEL", mib="INT", pause="FLOAT")
def RefusePages(model, mib, pause):
    """Limits a dynamic model as a run starts, as an old count of free VRAM makes ComfyUI do."""

    def refuse(inner_model, step, _):
        if step == 0:
            _limit_pages(inner_model, mib)
        elif step == 1:
            time.sleep(pause)

    return _before_each_step(model, refuse)


@node("MODEL", model="MODEL")
def UnloadAfterwards(model):
    def sample(executor, *args, **kwargs):
        result = executor(*args, **kwargs)
        comfy.model_management.unload_model_and_clones(executor.class_obj.model_patcher)
        return result

    return _wrapped(model, sample=sample)


@node("MODEL", model="MODEL", leave_mib="INT", from_step="INT")
def FillVram(model, leave_mib, from_step):
    """Takes all VRAM but `leave_mib` from one step of a run to its end."""

    def fill(_, step, stack):
        if step == from_step:
            comfy.model_management.soft_empty_cache()
            size = torch.cuda.mem_get_info()[0] - leave_mib * 2**20
            held = [torch.empty(size, dtype=torch.uint8, device="cuda")]
            stack.callback(comfy.model_management.soft_empty_cache)
            stack.callback(held.clear)

    return _before_each_step(model, fill)


from . import contenders, copying, families, other_hosts, serving, stand_ins, vaes, walk  # noqa: E402, F401
