"""Records the operators that a function calls, and alters torch for this thread alone.

`make_fx` records the same graph. But it replaces methods of `nn.Module` and sets flags for the
whole process, and some versions keep its decompositions in a global.
"""

import sys
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import torch
from torch import fx, nn
from torch._decomp.decompositions import sym_numel
from torch._dispatch.python import enable_python_dispatcher
from torch._subclasses import FakeTensorMode
from torch.fx.experimental import proxy_tensor
from torch.utils import _python_dispatch

from ...threads import slices

Decompositions = Mapping[Any, Callable[..., Any]]


class _ThreadsOwnMode(_python_dispatch.TorchDispatchMode):
    """The stack of modes is a thread's own. The base class also notes its entry in globals."""

    _mode_key: Any

    def __enter__(self) -> Any:
        _python_dispatch._push_mode(self)
        return self

    def __exit__(self, exc_type: Any, exc_val: Any, exc_tb: Any, /) -> Any:
        _python_dispatch._pop_mode(self._mode_key)


class FakeMode(FakeTensorMode, _ThreadsOwnMode):
    # Our devices are real. Without a GPU, torch would register a pretended one for the process,
    # which in 2.11 is freed with this thread and crashes the next to trace.
    avoid_device_init = False


class _RecordingMode(proxy_tensor.ProxyTorchDispatchMode, _ThreadsOwnMode):
    def __init__(self, tracer: "_Tracer", decompositions: Decompositions) -> None:
        super().__init__(tracer, "symbolic")
        self._forms = {torch.ops.aten.sym_numel.default: sym_numel, **decompositions}

    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        # No code of the model's runs below, so a `Recorder` is spared a million calls.
        tracer = sys.gettrace()
        sys.settrace(None)
        try:
            slices.pause_point()
            return self._record(func, types, args, kwargs)
        finally:
            sys.settrace(tracer)

    def _record(self, func: Any, types: Any, args: Any, kwargs: Any) -> Any:
        if func in self._forms:
            with self:
                result = self._forms[func](*args, **kwargs or {})
            if result is not NotImplemented:
                return result
        return super().__torch_dispatch__(func, types, args, kwargs)


class _Tracer(proxy_tensor.PythonKeyTracer):
    def trace(self, root: Any, concrete_args: Any = None) -> fx.Graph:
        self.root, self.graph, self.tensor_attrs = nn.Module(), fx.Graph(), {}
        names = (f"input{index}" for index in range(len(concrete_args)))
        result = root(*[self.create_proxy("placeholder", name, (), {}) for name in names])
        self.create_node("output", "output", (self.create_arg(result),), {})
        return self.graph


def record(
    function: Callable[..., Any],
    inputs: Sequence[Any],
    mode: FakeTensorMode,
    decompositions: Decompositions,
) -> fx.GraphModule:
    """`inputs` are symbols and tensors of `mode`. A decomposition may return `NotImplemented`."""
    tracer, inputs = _Tracer(), tuple(inputs)
    on_proxies: Any = proxy_tensor.wrap_key(function, inputs, tracer, pre_dispatch=False)
    with mode, enable_python_dispatcher(), _RecordingMode(tracer, decompositions):
        graph: fx.GraphModule = proxy_tensor.dispatch_trace(on_proxies, tracer, inputs)
    return graph
