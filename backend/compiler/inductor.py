"""Compiles a graph with Inductor, in a worker."""

import logging
import uuid
from pathlib import Path
from typing import Any

import torch
from torch._inductor import config
from torch._inductor.choices import InductorChoices
from torch._inductor.compile_fx import compile_fx_inner
from torch._inductor.runtime.hints import ReductionHint
from torch._inductor.runtime.triton_heuristics import CachingAutotuner
from torch._inductor.virtualized import V

from ..ops import callouts
from . import artifact, serialize, stored_code
from .detach import detach
from .prebuild import build_kernels
from .symbols import Symbols

# A patch may keep a tensor that it is given, or return one that it keeps.
_NO_REUSE = {"allow_buffer_reuse": False, "inplace_buffers": False}
# From 4096 channels on, reading a row twice is quicker, most of all where it is rounded to fp8.
_NARROWEST_ROW, _WIDEST_ROW = 1024, 3840


class _WholeRows(InductorChoices):
    """A norm keeps a token in registers. By default it reads one of over 1024 channels twice."""

    @staticmethod
    def should_use_persistent_reduction(features: Any, cooperative_reduction: bool) -> bool:
        width = V.graph.sizevars.simplify(features.reduction_numel)
        hint = features.get_reduction_hint()
        along_rows = hint in (ReductionHint.INNER, ReductionHint.DEFAULT)
        if along_rows and width.is_number and _NARROWEST_ROW <= width <= _WIDEST_ROW:
            return True
        return InductorChoices.should_use_persistent_reduction(features, cooperative_reduction)


def record_tuning() -> dict[str, str]:
    """From now on, notes the launch settings that win for each kernel. For a worker only.

    Inductor keeps them under the absolute path of its cache, where another process rarely finds
    them. It would then tune again after each restart, and could pick other bits.
    """
    winners: dict[str, str] = {}
    tune = CachingAutotuner.autotune_to_one_config

    def tune_and_note(kernel: Any, *args: Any, **kwargs: Any) -> None:
        tune(kernel, *args, **kwargs)
        winners[kernel.kernel_hash] = artifact.settings_of(kernel.launchers[0].config)

    CachingAutotuner.autotune_to_one_config = tune_and_note  # type: ignore[method-assign, assignment]
    return winners


def build(task: dict[str, Any], winners: dict[str, str]) -> tuple[bytes, str]:
    """The code for a task that `trace` made, and the guards that it puts on the task's symbols."""
    torch.use_deterministic_algorithms(task["deterministic"])
    device = torch.device(task["device"])
    serialize.import_operators(task["nodes"])
    symbols = Symbols(in_worker=True)
    by_name = {name: symbols.size(example) for name, example in task["symbols"]}
    tensors = [
        symbols.tensor(
            [by_name.get(size, size) for size in spec["sizes"]],
            spec["order"],
            getattr(torch, spec["dtype"]),
            device,
        )
        for spec in task["tensors"]
    ]
    count = len(symbols.sizes)

    def function(*inputs: Any) -> Any:
        given = dict(zip(by_name, inputs[:count], strict=True))
        numbers = [given.get(size, size) for size in task["ints"]]
        return serialize.run(task["nodes"], [*numbers, *inputs[count:]])

    graphs: list[tuple[Any, Any]] = []

    def compile_and_note(*args: Any, **kwargs: Any) -> Any:
        aliasing = torch._guards.TracingContext.get().fw_metadata
        graphs.append((compile_fx_inner(*args, **kwargs), aliasing))
        return graphs[-1][0]

    inputs = [*symbols.sizes, *tensors]
    split = any(callouts.OPERATOR in node["target"] for node in task["nodes"])
    with (
        torch.no_grad(),
        config.patch(artifact.SETTINGS | (_NO_REUSE if split else {})),
        V.set_choices_handler(_WholeRows() if task["whole_rows"] else InductorChoices()),
        torch._functorch.config.patch(enable_autograd_cache=True),
        # A hit in Inductor's own cache would skip the passes that add guards.
        torch.compiler.config.patch(cache_key_tag=uuid.uuid4().hex),  # type: ignore[attr-defined]
    ):
        graph = symbols.trace(function, inputs)
        build_kernels(graph.graph, device, Path(task["kernel_folder"]), task["unpacked"])
        with torch._guards.tracing(torch._guards.TracingContext(symbols.mode)):
            compiled = torch._inductor.standalone_compile(
                graph,
                inputs,
                dynamic_shapes="from_tracing_context",
                options={"inner_compile": compile_and_note},
            )
        try:
            (only,) = graphs
            code = detach(*only, inputs, device, winners).to_bytes()
        except Exception:  # it reads Inductor's internals, which a later torch may have changed
            logging.info("Warmstart: this code will need Inductor to load.", exc_info=True)
            header = {"winners": winners, "device": str(device)}
            code = stored_code.pack(header, artifact.save(compiled))
        return code, symbols.guards()
