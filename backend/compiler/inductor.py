"""Compiles a graph with Inductor, and loads the result in another process."""

import json
import tempfile
import uuid
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any

import torch
import torch._inductor.compile_fx  # loading needs it too, and it takes seconds
from torch._inductor import config
from torch._inductor.choices import InductorChoices
from torch._inductor.codecache import PyCodeCache, torch_key
from torch._inductor.runtime.hints import ReductionHint
from torch._inductor.runtime.triton_heuristics import CachingAutotuner
from torch._inductor.virtualized import V

from ..ops import callouts
from ..store import scratch
from . import serialize
from .prebuild import build_kernels
from .symbols import Symbols

_SETTINGS = {
    "compile_threads": 1,  # a pool of compile processes would stay alive and hold RAM
    "size_asserts": False,  # the signature and the guards cover them
    "alignment_asserts": False,
    "shape_padding": False,  # it times example sizes, which says nothing about the others
    "dynamic_scale_rblock": False,  # it adds a candidate at each load, which is then tuned again
    "triton.descriptive_names": False,  # they become file names, too long for Windows
    "autotune_local_cache": False,  # a load would look for it in the folder of whoever compiled
    "fx_graph_cache": True,
    "force_disable_caches": False,
}
# A patch may keep a tensor that it is given, or return one that it keeps.
_NO_REUSE = {"allow_buffer_reuse": False, "inplace_buffers": False}
_NARROWEST_ROW, _WIDEST_ROW = 1024, 8192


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


def hash_libraries() -> None:
    """Torch and Triton read all of themselves, once, before they trust any cached code."""
    torch_key()
    if torch.cuda.is_initialized():
        from triton.runtime.cache import triton_key

        triton_key()


def record_tuning() -> dict[str, str]:
    """From now on, notes the launch settings that win for each kernel. For a worker only.

    Inductor keeps them under the absolute path of its cache, where another process rarely finds
    them. It would then tune again after each restart, and could pick other bits.
    """
    winners: dict[str, str] = {}
    tune = CachingAutotuner.autotune_to_one_config

    def tune_and_note(kernel: Any, *args: Any, **kwargs: Any) -> None:
        tune(kernel, *args, **kwargs)
        winners[kernel.kernel_hash] = _settings(kernel.launchers[0])

    CachingAutotuner.autotune_to_one_config = tune_and_note  # type: ignore[method-assign, assignment]
    return winners


def _settings(launcher: Any) -> str:
    found = launcher.config
    return f"{sorted(found.kwargs.items())} warps {found.num_warps} stages {found.num_stages}"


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

    inputs = [*symbols.sizes, *tensors]
    split = any(callouts.OPERATOR in node["target"] for node in task["nodes"])
    with (
        torch.no_grad(),
        config.patch(_SETTINGS | (_NO_REUSE if split else {})),
        V.set_choices_handler(_WholeRows() if task["whole_rows"] else InductorChoices()),
        torch._functorch.config.patch(enable_autograd_cache=True),
        # A hit in Inductor's own cache would skip the passes that add guards.
        torch.compiler.config.patch(cache_key_tag=uuid.uuid4().hex),  # type: ignore[attr-defined]
    ):
        graph = symbols.trace(function, inputs)
        build_kernels(graph.graph, device, Path(task["kernel_folder"]), task["unpacked"])
        with torch._guards.tracing(torch._guards.TracingContext(symbols.mode)):
            artifact = torch._inductor.standalone_compile(
                graph, inputs, dynamic_shapes="from_tracing_context"
            )
        with tempfile.TemporaryDirectory(prefix="ws") as folder:
            path = Path(folder, "region.bin")
            artifact.save(path=str(path), format="binary")
            return json.dumps(winners).encode() + b"\n" + path.read_bytes(), symbols.guards()


def load(code: bytes) -> tuple[Callable[..., Sequence[torch.Tensor]], list[dict[str, Any]]]:
    """The code, and the globals of the wrappers that launch its kernels."""
    header, _, code = code.partition(b"\n")
    winners, known = json.loads(header), len(PyCodeCache.modules)
    with (
        tempfile.TemporaryDirectory(prefix="ws") as folder,
        scratch.overridden() as moved,
        # Their folder is fixed when torch is imported.
        config.patch(_SETTINGS | ({"cpp_cache_precompile_headers": False} if moved else {})),
    ):
        path = Path(folder, "region.bin")
        path.write_bytes(code)
        with torch._functorch.config.patch(enable_autograd_cache=True):
            artifact = torch._inductor.CompiledArtifact.load(path=str(path), format="binary")
    scopes = [vars(module) for module in PyCodeCache.modules[known:] if hasattr(module, "call")]
    for scope in scopes:
        for name, value in list(scope.items()):
            if isinstance(value, CachingAutotuner):
                scope[name] = _CapturableKernel(value, winners.get(value.kernel_hash))
    return artifact, scopes


class _CapturableKernel:
    """Launches with plain addresses during a capture.

    Under cudaMallocAsync a tensor allocated in a capture is not mapped yet, and the launcher
    rejects it. It takes an integer on trust.
    """

    def __init__(self, kernel: CachingAutotuner, winner: str | None) -> None:
        kernel.launchers = [
            x for x in kernel.launchers if _settings(x) == winner
        ] or kernel.launchers
        self._kernel = kernel

    def run(self, *args: Any, **kwargs: Any) -> Any:
        if torch.cuda.is_initialized() and torch.cuda.is_current_stream_capturing():
            args = tuple(a.data_ptr() if isinstance(a, torch.Tensor) else a for a in args)
        return self._kernel.run(*args, **kwargs)
