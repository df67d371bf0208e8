"""CUDA graphs on a CPU, so that the logic around them runs without a GPU.

As in a real graph, a replay repeats the kernels that were launched, on the same memory, and runs
none of the Python. What is special to CUDA, such as a void capture, is left to the GPU tests.
"""

import contextvars
from contextlib import contextmanager, nullcontext

import pytest
import torch
from torch import Tensor
from torch.utils._python_dispatch import TorchDispatchMode, _disable_current_modes
from torch.utils._pytree import tree_leaves, tree_map_only

from warmstart.compiler import stored_code
from warmstart.graphs import capture, payoff
from warmstart.graphs.payoff import Payoff
from warmstart.host.memory import Memory
from warmstart.model.families import Family
from warmstart.threads.hold import other_threads_held
from warmstart.torchutil.writes import storage_start

from .. import toys
from ..toys import Session

_recording = contextvars.ContextVar("recording", default=None)


def is_capturing():
    """In a real capture or a simulated one."""
    on_gpu = torch.cuda.is_initialized() and torch.cuda.is_current_stream_capturing()
    return on_gpu or _recording.get() is not None


def _tensors(nest):
    return [leaf for leaf in tree_leaves(nest) if isinstance(leaf, Tensor)]


def _storage(tensor):
    return storage_start(tensor)


class _Graph:
    def __init__(self):
        self.launches, self.memory = [], []

    def add(self, kernel, args, kwargs, result):
        with _disable_current_modes():
            args, kwargs, result = tree_map_only(Tensor, self.address, (args, kwargs, result))
        given = {_storage(tensor) for tensor in _tensors((args, kwargs))}
        made = {n: t for n, t in enumerate(_tensors(result)) if _storage(t) not in given}
        context = contextvars.copy_context()  # a real kernel has been chosen by now
        context.run(_recording.set, None)
        self.launches.append((context, kernel, args, kwargs, made))

    def address(self, tensor):
        """Its memory as it is now, out of sight of torch's notes on who has written to it."""
        self.memory.append(tensor.detach())
        if tensor.is_meta or not tensor.numel():
            return self.memory[-1]
        size, make = (
            tensor.untyped_storage().nbytes(),
            torch._C._construct_storage_from_data_pointer,
        )
        storage = make(_storage(tensor), tensor.device, size)
        return tensor.new_empty(0).set_(
            storage, tensor.storage_offset(), tensor.shape, tensor.stride()
        )

    def replay(self):
        with torch.inference_mode():
            for context, kernel, args, kwargs, made in self.launches:
                results = _tensors(context.run(kernel, *args, **kwargs))
                for position, tensor in made.items():
                    tensor.copy_(results[position])


class _Recording(TorchDispatchMode):
    def __init__(self):
        super().__init__()
        self.graphs = [_Graph()]

    def __torch_dispatch__(self, func, types, args=(), kwargs=None):
        if func in (torch.ops.aten._local_scalar_dense.default, torch.ops.aten.item.default):
            raise RuntimeError("called a synchronizing CUDA operation")
        result = func(*args, **(kwargs or {}))
        self.graphs[-1].add(func, args, kwargs or {}, result)
        return result


class _NativeKernel:
    """Inductor's kernels for the CPU do not pass through torch's dispatcher."""

    def __init__(self, kernel):
        self.kernel = kernel

    def __torch_dispatch__(self, *args):  # under this name our guards take it for torch's doing
        self.kernel(*args)
        if (recording := _recording.get()) is not None:
            recording.graphs[-1].add(self.kernel, args, {}, None)


def _capture(capturer, work, sibling):
    capturer.dropping_graphs = nullcontext  # also for graphs that outlive the simulation
    recording = _Recording()
    token = _recording.set(recording)
    try:
        with other_threads_held(), recording:
            work(lambda: recording.graphs.append(_Graph()))
    finally:
        _recording.reset(token)
    # A real capture computes nothing, so nothing may depend on what this one did.
    with torch.inference_mode():
        for graph in recording.graphs:
            for *_, made in graph.launches:
                for tensor in filter(Tensor.is_floating_point, made.values()):
                    tensor.fill_(torch.nan)
    return recording.graphs


@contextmanager
def simulated_graphs():
    """Meanwhile the CPU has graphs and room for them. Load compiled code inside it, not before."""
    load = stored_code.load

    def load_recordably(*given):
        artifact, scopes = load(*given)
        for scope in scopes:
            for name in [name for name in scope if name.startswith("cpp_fused")]:
                if not isinstance(getattr(scope[name], "__self__", None), _NativeKernel):
                    scope[name] = _NativeKernel(scope[name]).__torch_dispatch__
        return artifact, scopes

    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(capture, "missing", lambda device: None)
        patch.setattr(capture.Capturer, "capture", _capture)
        patch.setattr(payoff, "judge", lambda *_: Payoff.NOW)
        patch.setattr(stored_code, "load", load_recordably)
        patch.setattr(Memory, "free", lambda memory: 2.0**36)
        yield


REPLAYABLE = Family("toy", (toys.Block, toys.Attending), replayable=True)


def session(engine, model, host=None, disabled=("regions",)):
    return Session(engine, model, host=host, family=REPLAYABLE, disabled=disabled)


def warm_up(step, x):
    for _ in range(3):
        result = step(x)
    assert step.counted["replays"] == 1, step.report.replay
    return result
