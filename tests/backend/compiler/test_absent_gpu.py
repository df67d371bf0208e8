"""A worker traces and compiles for a card that it cannot reach. Here there is none at all."""

import json

import pytest
import torch

from support.toys import Block, ToyHost, tokens
from warmstart.compiler import absent_gpu, stored_code
from warmstart.compiler.queue import CompileQueue, Job, RemoteTrace
from warmstart.compiler.trace_input import TraceInput
from warmstart.compiler.tracing import places
from warmstart.model.classes import Classes
from warmstart.model.structure import Structure
from warmstart.torchutil.arguments import Call, densify
from warmstart.weights.inputs import Weights

RTX_3060 = {
    "name": "RTX 3060", "gcnArchName": "RTX 3060", "major": 8, "minor": 6, "warp_size": 32,
    "total_memory": 12 * 2**30, "multi_processor_count": 28, "regs_per_multiprocessor": 65536,
    "max_threads_per_multi_processor": 1536, "max_threads_per_block": 1024,
}  # fmt: skip


def compiled_for_second_card(block, card, folder, monkeypatch):
    """The code, the worker's answer to the trace, and the weights."""
    monkeypatch.setattr(absent_gpu, "describe", lambda device: json.dumps([1, card]))
    monkeypatch.delenv("TRITON_INTERPRET", raising=False)
    host, answers = ToyHost(torch.device("cuda", 1)), []
    structure = Structure(block, host, Classes(host))
    weights = Weights([slot.stored() for slot in structure.slots])
    layouts = [it._replace(device=host.device) for it in (densify(tokens())[1], *weights.layouts)]
    source = TraceInput(structure, Call(((tokens(),), {})), weights, layouts, host, ())

    def accept(answer):
        answers.append(json.loads(answer))
        return answers[0]["trace"]["task"] | {"kernel_folder": str(folder)}

    def declined(reason):
        job.result.set_result(reason)

    remote = RemoteTrace(places.task_for_worker(source), accept, declined)
    job = Job(host, None, lambda code, *_: code, vram=0, remote=remote)
    CompileQueue().submit(job)
    code = job.result.result(timeout=300)
    assert type(code) is bytes and job.card, code
    return code, answers[0], weights


@pytest.mark.skipif(torch.version.cuda is None, reason="needs a build of torch for CUDA")
def test_block_is_traced_and_compiled_for_a_second_card_that_is_not_there(tmp_path, monkeypatch):
    code, answer, _ = compiled_for_second_card(Block(), RTX_3060, tmp_path, monkeypatch)
    assert answer["environment"]["GPU"] == "RTX 3060 (compute 8.6)"
    assert b"\x7fELF" in code and b"sm_86" in code and code.startswith(b'{"wrapper"')
    header, _, body = code.partition(b"\n")
    source = body[: json.loads(header)["lengths"][0]].decode().partition("\n")[2]
    assert "_inductor" not in source and "import triton" not in source
    assert "_DeviceGuard(device_index)" in source and "stream(1)" not in source


@pytest.mark.gpu
def test_code_for_a_second_card_runs_on_an_equal_first_one(tmp_path, monkeypatch):
    block, first = Block().requires_grad_(False), torch.device("cuda", 0)
    card = json.loads(absent_gpu.describe(first))[1]
    code, answer, weights = compiled_for_second_card(block, card, tmp_path, monkeypatch)
    x = tokens()
    sizes = [x.shape[index] for index in answer["trace"]["size_arguments"]]
    run, _ = stored_code.load(code, first)
    (result,) = run(*sizes, *(tensor.to(first) for tensor in (x, *weights.tensors)))
    torch.testing.assert_close(result.cpu(), block(x), atol=1e-3, rtol=1e-3)


def test_job_goes_to_an_ordinary_worker_if_a_card_cannot_be_pretended(monkeypatch):
    monkeypatch.setattr(absent_gpu, "describe", lambda device: "no description")
    task = {"run": "builtins:tuple", "device": "cpu"}  # which answers with the task's keys
    job = Job(ToyHost(torch.device("cpu")), None, lambda *answer: answer[:2], task, vram=0)
    CompileQueue().submit(job)
    assert job.result.result(timeout=300) == ("run", "device")
    assert job.vram and not job.card
