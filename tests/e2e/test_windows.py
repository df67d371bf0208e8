"""ComfyUI's portable build for Windows, without a GPU or a compiler. `dev.py windows` makes one.

Its Python ignores PYTHONPATH and a script's folder, and has no header files.
"""

import json
import os
import shutil
import subprocess
import sys
import tempfile
from pathlib import Path

import psutil
import pytest

import warmstart
from support import CHECKOUT, comfyui_version, stores, toys
from support.comfyui import batches
from support.comfyui.server import Server
from support.comfyui.workflows import COMPILE, Workflow, error, stock, switch, text_to_image
from support.processes import is_gone, wait_until
from support.simulated import interpreted
from warmstart.store.store import Store
from warmstart.torchutil import toolchain

pytestmark = pytest.mark.skipif("PORTABLE_BUILD" not in os.environ, reason="run `dev.py windows`")

TOP = Path(os.environ.get("PORTABLE_BUILD", ""))
PYTHON = TOP / "python_embeded" / "python.exe"
PLUGIN = Path("ComfyUI", "custom_nodes", "warmstart")
PRELUDE = f"import sys; sys.path.append({str(CHECKOUT / 'tests')!a})\n"
PRELUDE += "import support; support.load_plugin()\n"
# The index has no torch for NVIDIA's cards on Windows, so this one says that it is one.
INSTALL = """
import runpy, sys, torch
torch.version.cuda = "13.0"
runpy.run_path(sys.argv[1], run_name="__main__")
"""
BUILD = """
import importlib.metadata, pathlib, torch
from warmstart import kernels
from warmstart.kernels.binaries import Target
from warmstart.kernels.library import Library
x = torch.zeros(1, 2, 32, dtype=torch.float16)
(form,) = kernels.forms_for(lambda given: given.residual_add(x, x, x[0, 0]))
image = Library(Target("cuda", 89, 32), pathlib.Path(sys.argv[1])).binary(form).image
print(importlib.metadata.version("triton-windows")[:3], image[1:4].decode(), torch.__version__)
"""
COMPILE_FOR_A_CARD = """
from support import absent_card
code = absent_card.compiled_by_a_torch_for_cpus(sys.argv[1])
print(code.startswith(b'{"wrapper"'), b"\\x7fELF" in code, b"sm_86" in code)
"""
WORKERS = """
import threading
from warmstart.compiler.worker import Worker
news = threading.Event()
workers = [Worker(low_priority=low, news=news.set) for low in (True, False)]
workers[0].start({"run": "builtins:tuple", "device": "cpu"})
while workers[0].reply is None and workers[0].process.poll() is None:
    news.wait(1)
workers[0].stop()
print(*workers[0].reply[:2], *(worker.process.pid for worker in workers), flush=True)
sys.stdin.read()
"""


def portable(*arguments, status=0, **env):
    """As its .bat files start Python. Returns what it printed, in the system's code page."""
    inherited = {k: v for k, v in os.environ.items() if not k.startswith(("COMFYUI", "TRITON"))}
    done = subprocess.run(
        [PYTHON, "-s", *arguments], cwd=TOP, env=inherited | {k: str(v) for k, v in env.items()},
        stdin=subprocess.DEVNULL, capture_output=True, text=True, errors="replace",
    )  # fmt: skip
    assert done.returncode == status, done.stdout + done.stderr
    return done.stdout


def test_folders_are_awkward(tmp_path):
    for folder in map(str, (CHECKOUT, tmp_path, tempfile.gettempdir())):
        assert " " in folder and "ü" in folder and "作" in folder


def test_installer_gives_the_portable_python_all_that_it_needs_to_compile_for_a_card(tmp_path):
    """The user's other Python has a Triton already, which ComfyUI does not see."""
    theirs = tmp_path / "Python" / "Python{}{}".format(*sys.version_info) / "site-packages"
    (record := theirs / "triton_windows-3.6.0.dist-info").mkdir(parents=True)
    (record / "METADATA").write_text(
        "Metadata-Version: 2.1\nName: triton-windows\nVersion: 3.6.0\n"
    )
    env = {"PIP_NO_INDEX": 1, "PIP_FIND_LINKS": (PYTHON.parent / "wheels").as_uri()}
    env |= {"PIP_COMPILE": 0, "APPDATA": tmp_path}
    try:
        said = portable("-c", INSTALL, PLUGIN / "install.py", **env)
        assert "Successfully installed nvidia-ml-py" in said and "triton-windows-3.6" in said
        built = portable("-c", PRELUDE + BUILD, tmp_path / "kernels")
        assert built.split() == ["3.6", "ELF", "2.11.0+cpu"]
        compiled = portable("-c", PRELUDE + COMPILE_FOR_A_CARD, tmp_path / "kernels")
        assert compiled.split() == ["True"] * 3
    finally:
        portable("-m", "pip", "uninstall", "--yes", "triton-windows", "nvidia-ml-py")


def test_installer_installs_nothing_for_a_torch_without_cuda():
    assert "needs nothing installed" in portable(PLUGIN / "install.py")


def test_doctor_finds_comfyui_and_names_what_the_build_lacks():
    assert portable(PLUGIN, "--version").split() == ["warmstart", warmstart.__version__]
    lines = portable(PLUGIN, "doctor", status=1).splitlines()
    failed = [line[8:] for line in lines if line.startswith("failed")]
    assert [line.partition(":")[0] for line in failed] == ["compiler", "Python headers"]
    assert "Copy the include and libs folders" in failed[1]
    shown = str(TOP / "ComfyUI").encode("cp1252", "backslashreplace").decode("cp1252")
    assert f"ok      store: {shown}\\user\\__warmstart" in lines
    assert f"ok      ComfyUI: {comfyui_version()}, in {shown}" in lines
    capabilities = [line for line in lines if line[8:].startswith("capability")]
    assert capabilities and all(line.startswith("ok") for line in capabilities), lines


def test_bundle_moves_entries_into_a_store_whose_files_are_held_open(tmp_path):
    def cache(store, *arguments):
        return json.loads(portable(PLUGIN, "cache", *arguments, "--json", "--store", store.root))

    source, target, bundle = Store(tmp_path / "a"), Store(tmp_path / "b 店"), tmp_path / "ü 束.zip"
    names = sorted(stores.add(source, number) for number in range(3))
    stores.add_kernel(source, 0)
    assert sorted(cache(source, "export", bundle)["entries"]) == names
    assert cache(target, "import", bundle, "--trust")["entries"] == names
    with (target.regions / f"{names[0]}.bin").open("rb"):  # Windows then refuses to replace it
        assert cache(target, "import", bundle, "--trust")["entries"] == names
    assert cache(target, "verify") == {"checked": 3, "bad": []}
    assert len(cache(target, "prune", "--to", "0MB")["removed"]) == 3 and not stores.files(
        target.root
    )


def test_worker_answers_is_killed_and_ends_with_a_parent_that_is_killed():
    pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE, "text": True}
    with subprocess.Popen([PYTHON, "-s", "-c", PRELUDE + WORKERS], **pipes) as parent:
        *answer, stopped, left = parent.stdout.readline().split()
        assert answer == ["run", "device"] and is_gone(int(stopped)) and not is_gone(int(left))
        parent.kill()
    wait_until(lambda: is_gone(int(left)), seconds=120)


def test_traced_block_is_stored_found_again_and_guarded(tmp_path, monkeypatch):
    """All but Inductor, which would need a compiler."""
    monkeypatch.setattr(toolchain, "missing", lambda device: None)
    counts = []
    for gain in (toys.GAIN, toys.GAIN, 3.0):
        monkeypatch.setattr(toys, "GAIN", gain)
        with toys.Session(interpreted.engine(tmp_path, monkeypatch), toys.Stack()) as step:
            assert error(step(toys.tokens()), step.model(toys.tokens())) < 1e-6
        counts.append([step.counted[it] for it in ("compiles", "cache_loads", "compiled_calls")])
    assert counts == [[1, 0, 2], [0, 1, 2], [1, 0, 2]]


def test_job_without_a_compiler_gives_stocks_latent_and_says_why(
    tmp_path, model_folder, monkeypatch
):
    monkeypatch.setattr(sys, "executable", str(PYTHON))
    nodes = [switch(), COMPILE]
    with Server(tmp_path, model_folder, "--cpu", folder_name="Warm stärt") as server:
        ours = server.run(text_to_image(nodes=nodes, decode=True))
        plain = server.run(text_to_image(nodes=stock(nodes)))
        assert error(ours.latent, plain.latent) < 1e-4 and ours.counted["compiled_calls"] == 0
        assert any("no C++ compiler was found (cl)" in it for it in server.status()["messages"])
        assert "Traceback" not in server.log()
        report = json.dumps(server.request("/warmstart/report"), ensure_ascii=False)
        assert "Windows AMD64" in report and "作" not in report
        assert server.request("/extensions/Warm%20st%C3%A4rt/main.js", parse=False)


def test_run_that_is_killed_takes_its_comfyui_along_and_resumes(tmp_path, monkeypatch):
    monkeypatch.setattr(sys, "executable", str(PYTHON))
    monkeypatch.delenv("COMFYUI_PATH")
    shutil.copytree(batches.NODES, tmp_path / "base" / "custom_nodes" / "batch_nodes")
    graph = Workflow()
    latent = graph.add("EmptyLatentImage", width=64, height=64, batch_size=1)
    latent = graph.add("Hold", latent=latent, folder=str(tmp_path), step="pass")
    graph.add("SaveLatent", samples=latent, filename_prefix="latent")
    jobs = [{"name": "für 狐"}, {"name": "NUL", "step": "wait"}, {"name": "a:b?", "width": 128}]
    arguments = *batches.files(tmp_path, graph, jobs), "--", "--cpu", "--disable-api-nodes"
    arguments += "--base-directory", tmp_path / "base"

    with batches.command(*arguments) as first:
        (comfyui,) = batches.held_at("wait1", 1, tmp_path, first)
        wait_until(lambda: batches.results(tmp_path / "out"))
        command = psutil.Process(comfyui).cmdline()
        first.kill()
    temp = Path(command[command.index("--temp-directory") + 1])
    wait_until(lambda: is_gone(comfyui) and not temp.exists(), seconds=120)

    (tmp_path / "wait1.go").touch()
    done = batches.summary(batches.command(*arguments))
    assert (done["done_earlier"], done["done"], done["failed"]) == (1, 2, 0)
    records = batches.results(tmp_path / "out")
    assert [record["name"] for record in records] == [job["name"] for job in jobs]
    assert all((tmp_path / "out" / it["files"][0]["name"]).is_file() for it in records)
