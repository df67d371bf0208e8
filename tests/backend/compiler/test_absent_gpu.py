"""A worker traces and compiles for a card that it cannot reach. Here there is none at all."""

import json

import pytest
import torch

from support.absent_card import RTX_3060, trace_input
from support.toys import Block, ToyHost, tokens
from warmstart.base.errors import Unsupported
from warmstart.compiler import absent_gpu, stored_code
from warmstart.compiler.queue import CompileQueue, Job, RemoteTrace
from warmstart.compiler.tracing import places
from warmstart.store import scratch
from warmstart.torchutil import toolchain


def compiled_for_second_card(block, card, folder, monkeypatch):
    """The code, the worker's answer to the trace, and the weights."""
    monkeypatch.setattr(absent_gpu, "describe", lambda device: json.dumps([1, card]))
    monkeypatch.delenv("TRITON_INTERPRET", raising=False)
    (source, weights), answers = trace_input(block, torch.device("cuda", 1)), []

    def accept(answer):
        answers.append(json.loads(answer))
        return answers[0]["trace"]["task"] | {"kernel_folder": str(folder)}

    def declined(reason):
        job.result.set_result(reason)

    remote = RemoteTrace(places.task_for_worker(source), accept, declined)
    job = Job(source.host, None, lambda code, *_: code, vram=0, remote=remote)
    CompileQueue().submit(job)
    code = job.result.result(timeout=300)
    assert type(code) is bytes and job.card, code
    return code, answers[0], weights


@pytest.fixture
def no_c_tools(monkeypatch, tmp_path):
    """As in ComfyUI's portable build. No earlier compile has left anything that needed them."""
    if torch.version.cuda is None:
        pytest.skip("needs a build of torch for CUDA")
    for name in ("CC", "CXX"):
        monkeypatch.setenv(name, "no-such-compiler")
    monkeypatch.setenv("PATH", str(tmp_path))
    monkeypatch.setattr(scratch, "inductor_folder", lambda: str(tmp_path / "inductor"))


def test_nvidias_cards_need_no_c_tools(no_c_tools, monkeypatch):
    card = torch.device("cuda", 0)
    assert toolchain.missing(card) is None
    with pytest.raises(Unsupported, match="needs a C compiler"):  # but Inductor's own form does
        stored_code.load(stored_code.pack({"winners": {}, "device": "cuda:0"}, b""), card)
    monkeypatch.setattr(torch.version, "cuda", None)  # as for AMD's
    assert "needs a C compiler" in toolchain.missing(card)


def test_compile_that_needs_the_card_itself_names_the_tools_that_it_lacks(no_c_tools, monkeypatch):
    monkeypatch.setattr(absent_gpu, "describe", lambda device: "no description")
    job = Job(ToyHost(torch.device("cpu")), None, print, {"device": "cpu"}, vram=0)
    CompileQueue().submit(job)
    assert "no-such-compiler" in str(job.result.exception(timeout=300))


def test_block_is_traced_and_compiled_for_a_second_card_that_is_not_there(
    no_c_tools, tmp_path, monkeypatch
):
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
