"""Has a worker trace and compile a block for a card that is not there."""

import json
import threading

import torch

from warmstart.compiler.trace_input import TraceInput
from warmstart.compiler.tracing import places
from warmstart.compiler.worker import Worker
from warmstart.model.classes import Classes
from warmstart.model.structure import Structure
from warmstart.torchutil.arguments import Call, densify
from warmstart.weights.inputs import Weights

from .toys import Block, ToyHost, tokens

RTX_3060 = {
    "name": "RTX 3060", "gcnArchName": "RTX 3060", "major": 8, "minor": 6, "warp_size": 32,
    "total_memory": 12 * 2**30, "multi_processor_count": 28, "regs_per_multiprocessor": 65536,
    "max_threads_per_multi_processor": 1536, "max_threads_per_block": 1024,
}  # fmt: skip


def trace_input(block, device):
    """With the block's weights."""
    host = ToyHost(device)
    structure = Structure(block, host, Classes(host))
    weights = Weights([slot.stored() for slot in structure.slots])
    layouts = [it._replace(device=device) for it in (densify(tokens())[1], *weights.layouts)]
    return TraceInput(structure, Call(((tokens(),), {})), weights, layouts, host, ()), weights


def compiled_by_a_torch_for_cpus(folder):
    news = threading.Event()
    worker = Worker(low_priority=True, card=json.dumps([0, RTX_3060]), news=news.set)

    def answer(task):
        worker.start(task)
        while worker.reply is None:
            assert worker.process.poll() is None
            news.wait(1)
            news.clear()
        assert worker.reply.error is None, worker.reply.error
        return worker.reply.code

    try:
        answer({"run": f"{__name__}:pass_for_a_cuda_build", "device": "cpu"})
        source, _ = trace_input(Block(), torch.device("cuda", 0))
        traced = answer(places.task_for_worker(source))
        return answer(json.loads(traced)["trace"]["task"] | {"kernel_folder": folder})
    finally:
        worker.stop()


def pass_for_a_cuda_build(_task):
    """In the worker. Inductor's own patterns cannot be traced without one, so it has none."""
    from torch._inductor.fx_passes import joint_graph, post_grad, pre_grad

    torch.version.cuda, torch._C._cuda_getCurrentRawStream = "13.0", None
    for passes in joint_graph, post_grad, pre_grad:
        passes.lazy_init = lambda *_: None
    return b"", ""
