"""Gives this ComfyUI the compiler of later releases, which records a step's allocations.

On a GPU the recording is comfy-aimdo's own, from 0.6. On a CPU, `Recording` holds tensors to its
rules, though it misses those that Inductor's wrappers allocate.
"""

import functools
import threading
import weakref
from collections import Counter
from contextlib import contextmanager

import comfy.model_prefetch as host
import torch
from comfy.cli_args import args
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves


class Compiler:
    """It has the names that ComfyUI's has, and counts what ComfyUI's reports."""

    def __init__(self, record):
        self.MALLOC_GRAPHS, self.counted, self._record = {}, Counter(), record

    def install(self, patch):
        names = [name for name in dir(self) if "malloc_graph" in name.lower()]
        for name in names:
            patch(host, name, getattr(self, name))
        patch(args, "disable_comfy_compiler", False)

    @property
    def open(self):
        graph = self.MALLOC_GRAPHS.get(threading.get_ident())
        return graph if graph and graph._comfy_active else None

    def malloc_graph_enabled(self, device):
        return not args.disable_comfy_compiler

    def malloc_graph_begin(self, device):
        if self.malloc_graph_enabled(device):
            if graph := self.MALLOC_GRAPHS.get(threading.get_ident()):
                graph.push()
            else:
                graph = self.MALLOC_GRAPHS[threading.get_ident()] = self._record(device)
            graph._comfy_active = True

    def next_block(self, block):
        """None after the last."""
        if graph := self.open:
            self.counted["breaks"] += graph.iterate(None if block is None else "block")

    def malloc_graph_end(self):
        if graph := self.open:
            self.counted.update(breaks=graph.pop(), steps=1)
            self.counted["bytes"] = graph.physical_bytes
            graph._comfy_active = False

    @contextmanager
    def pause_malloc_graph(self):
        if graph := self.open:
            graph.pause()
        yield
        if graph := self.open:
            graph.resume()

    def cleanup_malloc_graph(self):
        if graph := self.MALLOC_GRAPHS.pop(threading.get_ident(), None):
            self.counted["rogues"] += graph.rogue_count  # not those that it is about to hand over
            if graph._comfy_active:
                graph.abort()
            elif torch.cuda.is_initialized():
                torch.cuda.synchronize()

    def around_steps(self, patch, model, after_blocks):
        """As in MiniMax H3: outside all wrappers of the class `model`."""
        forward, last = model.forward, after_blocks.forward

        @functools.wraps(forward)
        def step(module, x, *rest, **named):
            if not self.malloc_graph_enabled(x[0].device):
                return forward(module, x, *rest, **named)
            results = [torch.empty_like(part) for part in x]
            self.malloc_graph_begin(x[0].device)
            list(map(torch.Tensor.copy_, results, forward(module, x, *rest, **named)))
            self.malloc_graph_end()
            return results

        @functools.wraps(last)
        def after(*given, **named):
            self.next_block(None)
            return last(*given, **named)

        patch(model, "forward", step)
        patch(after_blocks, "forward", after)

    def around_block_loops(self, patch):
        """As in LTX-2: for a model that fetches its blocks' weights ahead, and has none open."""
        pop, clean_up, begun = host.prefetch_queue_pop, host.cleanup_prefetch_queues, []

        def before_block(queue, device, block, *rest, **named):
            if block is not None and not self.open:
                self.malloc_graph_begin(device)
                begun.append(True)
            self.next_block(block)
            pop(queue, device, block, *rest, **named)
            if block is None and begun:
                begun.clear()
                self.malloc_graph_end()

        def after_node():
            begun.clear()
            self.cleanup_malloc_graph()
            clean_up()

        patch(host, "prefetch_queue_pop", before_block)
        patch(host, "cleanup_prefetch_queues", after_node)


def on_gpu():
    from comfy_aimdo.malloc_graph import record

    return Compiler(lambda device: record(torch.cuda.current_stream(device)))


def on_cpu(patch):
    """Its recordings see what is allocated inside `Allocating`."""
    patch(torch.cuda, "get_allocator_backend", lambda: "cudaMallocAsync")
    patch(torch.cuda, "Stream", lambda *_, **__: object())
    return Compiler(lambda _: Recording())


class Recording:
    def __init__(self):
        self.peak_used = self.physical_bytes = self.rogue_count = 0
        self._scopes, self._faults = [set()], []
        self._is_paused = self._is_elsewhere = False

    def note(self, storage):
        if self._scopes and not (self._is_paused or self._is_elsewhere):
            self._scopes[-1].add(key := object())
            self.peak_used = self.physical_bytes = max(self.peak_used, storage.nbytes())
            weakref.finalize(storage, self._free, key, self._scopes[-1], self._scopes[0])

    def _free(self, key, scope, step):
        if self._scopes and self._scopes[0] is step:
            if scope is not self._scopes[-1] or self._is_paused or self._is_elsewhere:
                self._faults.append(key)
            scope.remove(key)

    def push(self):
        self._scopes.append(set())

    def pop(self):
        if self._faults:
            raise RuntimeError("aimdo memory compile error")
        self.rogue_count += len(self._scopes.pop())
        return False

    def iterate(self, name):
        if len(self._scopes) > 1:
            self.pop()
        if name:
            self.push()
        return False

    def abort(self):
        self._scopes.clear()

    def pause(self):
        self._is_paused = True

    def resume(self):
        self._is_paused = False

    @contextmanager
    def use_stream(self, stream):
        before, self._is_elsewhere = self._is_elsewhere, True
        try:
            yield
        finally:
            self._is_elsewhere = before
        assert self._scopes, "it has ended"


class Allocating(TorchDispatchMode):
    def __init__(self, compiler):
        super().__init__()
        self._compiler = compiler

    def __torch_dispatch__(self, func, types, args=(), kwargs=None):
        result = func(*args, **kwargs or {})
        if graph := self._compiler.open:
            for storage in _storages(result) - _storages((args, kwargs)):
                graph.note(storage)
        return result


def _storages(nest):
    tensors = (it for it in tree_leaves(nest) if type(it) in (torch.Tensor, torch.nn.Parameter))
    return {it.untyped_storage() for it in tensors if it.numel() and not it.is_meta}
