"""Saves and loads code in Inductor's own form, where `detach` cannot take it out.

Such a load imports Inductor and hashes its libraries, which takes seconds.
"""

import tempfile
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any

import torch
from torch._inductor import config
from torch._inductor.codecache import PyCodeCache
from torch._inductor.runtime.triton_heuristics import CachingAutotuner

from ..store import scratch

#: For a compile, and so for the load of its result.
SETTINGS = {
    "compile_threads": 1,  # a pool of compile processes would stay alive and hold RAM
    "size_asserts": False,  # the signature and the guards cover them
    "alignment_asserts": False,
    "shape_padding": False,  # it times example sizes, which says nothing about the others
    "dynamic_scale_rblock": False,  # it adds a candidate at each load, which is then tuned again
    "triton.descriptive_names": False,  # they become file names, too long for Windows
    "autotune_local_cache": False,  # a load would look for it in the folder of whoever compiled
    "graph_partition": False,  # it is for Inductor's own CUDA graphs
    "fx_graph_cache": True,
    "force_disable_caches": False,
}


def settings_of(launch: Any) -> str:
    """Of one of Triton's configurations, in words."""
    return f"{sorted(launch.kwargs.items())} warps {launch.num_warps} stages {launch.num_stages}"


def save(compiled: Any) -> bytes:
    with tempfile.TemporaryDirectory(prefix="ws") as folder:
        path = Path(folder, "region.bin")
        compiled.save(path=str(path), format="binary")
        return path.read_bytes()


def load(
    data: bytes, winners: dict[str, str]
) -> tuple[Callable[..., Sequence[torch.Tensor]], list[dict[str, Any]]]:
    known = len(PyCodeCache.modules)
    with (
        tempfile.TemporaryDirectory(prefix="ws") as folder,
        scratch.overridden() as moved,
        # Their folder is fixed when torch is imported.
        config.patch(SETTINGS | ({"cpp_cache_precompile_headers": False} if moved else {})),
    ):
        path = Path(folder, "region.bin")
        path.write_bytes(data)
        with torch._functorch.config.patch(enable_autograd_cache=True):
            loaded = torch._inductor.CompiledArtifact.load(path=str(path), format="binary")
    scopes = [vars(module) for module in PyCodeCache.modules[known:] if hasattr(module, "call")]
    for scope in scopes:
        for name, value in list(scope.items()):
            if isinstance(value, CachingAutotuner):
                scope[name] = _CapturableKernel(value, winners.get(value.kernel_hash))
    return loaded, scopes


class _CapturableKernel:
    """Launches with plain addresses during a capture.

    Under cudaMallocAsync a tensor allocated in a capture is not mapped yet, and the launcher
    rejects it. It takes an integer on trust.
    """

    def __init__(self, kernel: CachingAutotuner, winner: str | None) -> None:
        won = [it for it in kernel.launchers if settings_of(it.config) == winner]
        kernel.launchers = won or kernel.launchers
        self._kernel = kernel

    def run(self, *args: Any, **kwargs: Any) -> Any:
        if torch.cuda.is_initialized() and torch.cuda.is_current_stream_capturing():
            args = tuple(a.data_ptr() if isinstance(a, torch.Tensor) else a for a in args)
        return self._kernel.run(*args, **kwargs)
