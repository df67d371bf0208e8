"""One of two ranks that make a picture together. It prints what it found, as lines of JSON.

    python -m support.ranks RANK FOLDER DEVICE ENGINE MODEL...

They talk through Gloo on loopback, which unlike NCCL lets them share a card.
"""

import itertools
import json
import os
import sys
from contextlib import ExitStack
from datetime import timedelta
from pathlib import Path
from unittest import mock

import diffusers
import pytest
import torch
import torch.distributed as dist
import torch.distributed._functional_collectives as funcol
from diffusers.models import attention_dispatch

from . import load_plugin
from .seeded.pipelines import seeded

WAYS = {"ulysses": ({"ulysses_degree": 2}, "native"), "ring": ({"ring_degree": 2}, "_native_flash")}


def flux(tokens):
    model = diffusers.FluxTransformer2DModel(
        in_channels=16, num_layers=2, num_single_layers=2, attention_head_dim=16,
        num_attention_heads=2, joint_attention_dim=16, pooled_projection_dim=8,
        axes_dims_rope=(4, 6, 6),
    )  # fmt: skip
    return model, dict(
        hidden_states=torch.randn(1, tokens, 16), encoder_hidden_states=torch.randn(1, 6, 16),
        pooled_projections=torch.randn(1, 8), timestep=torch.rand(1),
        img_ids=torch.rand(tokens, 3) * 9, txt_ids=torch.zeros(6, 3),
    )  # fmt: skip


def wan(tokens):
    """Its first block has a hook that splits the tokens, and its cross-attention stays local."""
    model = diffusers.WanTransformer3DModel(
        num_attention_heads=2, attention_head_dim=24, in_channels=4, out_channels=4, text_dim=16,
        freq_dim=32, ffn_dim=32, num_layers=3, rope_max_seq_len=32,
    )  # fmt: skip
    return model, dict(
        hidden_states=torch.randn(1, 4, 2, 4, tokens // 2), timestep=torch.tensor([500.0]),
        encoder_hidden_states=torch.randn(1, 6, 16),
    )  # fmt: skip


class Pipeline:
    def __init__(self, transformer):
        self.transformer = transformer

    @torch.inference_mode()
    def __call__(self, inputs, num_inference_steps):
        calls = range(num_inference_steps)
        return [self.transformer(**inputs, return_dict=False)[0].float() for _ in calls]


def _flash_on_cpu(query, key, value, dropout_p=0.0, is_causal=False, *_, scale=None):
    """Ring attention needs each part's log-sum, which diffusers takes only from a GPU's kernels."""
    on_cpu = torch.ops.aten._scaled_dot_product_flash_attention_for_cpu
    unused = torch.empty(0)
    return *on_cpu(query, key, value, scale=scale), unused, unused, 0, 0, unused, unused, unused


def _through_ram(collective):
    """Gloo crashes on a tensor in VRAM."""

    def staged(tensor, *args, **kwargs):
        return funcol.wait_tensor(collective(tensor.cpu(), *args, **kwargs)).to(tensor.device)

    return staged


def _spread(model, way, device):
    degrees, backend = WAYS[way]
    for layer in model.modules():  # `set_attention_backend` would choose it for all models too
        if hasattr(layer, "processor") and (device.type != "cpu" or way == "ring"):
            layer.set_attention_backend(backend)
    with (  # diffusers counts on an accelerator
        mock.patch.object(torch._C, "_get_accelerator", lambda: torch.device("cpu")),
        mock.patch.object(torch.accelerator, "device_count", lambda: 1),
    ):
        model.enable_parallelism(config=diffusers.ContextParallelConfig(**degrees))


def _failing_at_the_end(execute):
    def fail(*arguments):
        execute(*arguments)
        raise torch.OutOfMemoryError

    return fail


def scenes(make, way, rank, device):
    """For each: the distance from one process's result, and what was counted."""
    import warmstart
    from warmstart.regions.variant import Variant

    dtype = torch.float32 if device.type == "cpu" else torch.bfloat16

    def made(tokens):
        torch.manual_seed(tokens)
        model, inputs = make(tokens)
        model = torch.nn.Module.to(seeded(model), device, dtype)  # diffusers' own would warn
        return model, {name: x.to(device, dtype) for name, x in inputs.items()}

    def steps(tokens, count=1):
        whole, inputs = made(tokens)
        expected, before = whole(**inputs).sample.float(), warmstart.snapshot()["counters"]
        across.reset_mock()
        results = pipeline(inputs, num_inference_steps=count)
        after = warmstart.snapshot()["counters"]
        return {name: after[name] - before[name] for name in after} | {
            "error": max(float((x - expected).norm() / expected.norm()) for x in results),
            "replay": [model["replay"] for model in warmstart.snapshot()["models"][-1:]],
            "collectives": across.call_count / count,
        }

    pipeline, name = Pipeline(made(8)[0]), "_templated_context_parallel_attention"
    _spread(pipeline.transformer, way, device)
    real = getattr(attention_dispatch, name)
    with mock.patch.object(attention_dispatch, name, side_effect=real) as across:
        found = {"eager": steps(8)}
        warmstart.compile(pipeline)
        found["both"] = steps(8, count=8)
        found["other size"] = steps(16)
        with ExitStack() as stack:
            if rank == 1:
                failing = _failing_at_the_end(Variant.execute)
                stack.enter_context(mock.patch.object(Variant, "execute", failing))
            found["taken over"] = steps(24)
        with mock.patch.dict(os.environ, WARMSTART_DISABLE="regions" * rank):
            warmstart.compile(pipeline)
            found["without code"] = steps(8)
    return found


def main(rank, folder, device, engine, *models):
    rank, device = int(rank), torch.device(device)
    os.environ |= {"GLOO_SOCKET_IFNAME": "lo", "WARMSTART_CACHE_DIR": str(Path(folder, "store"))}
    load_plugin()
    from warmstart.diffusers import process

    from .simulated import graphs, interpreted

    with ExitStack() as stack:
        if engine == "interpreted":
            patch = stack.enter_context(pytest.MonkeyPatch.context())
            quick = interpreted.engine(Path(folder, "store"), patch)
            patch.setattr(process, "_make_engine", lambda: quick)
        elif device.type == "cpu":
            stack.enter_context(graphs.simulated_graphs())
        for name in ("all_to_all_single", "all_gather_tensor") * (device.type != "cpu"):
            stack.enter_context(
                mock.patch.object(funcol, name, _through_ram(getattr(funcol, name)))
            )
        library = torch.library.Library("aten", "IMPL")
        library.impl("_scaled_dot_product_flash_attention", _flash_on_cpu, "CPU")
        meeting, patience = Path(folder, "meeting").as_uri(), timedelta(minutes=5)
        dist.init_process_group("gloo", meeting, patience, world_size=2, rank=rank)
        stack.callback(dist.destroy_process_group)
        stack.enter_context(torch.no_grad())
        for name, way in itertools.product(models, WAYS):
            found = scenes(globals()[name], way, rank, device)
            print(json.dumps({f"{name} {way}": found}), flush=True)
        print(json.dumps({"status": process.engine().snapshot()}))


if __name__ == "__main__":
    main(*sys.argv[1:])
