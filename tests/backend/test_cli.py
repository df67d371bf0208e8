import json
import os
import shutil
import subprocess
import sys

import pytest
import torch

import warmstart
from plugin.nodes.comfyui import survey
from support import CHECKOUT, comfyui_path, comfyui_version, stores
from warmstart import cli, doctor
from warmstart.store import prune, scratch
from warmstart.store.store import Store
from warmstart.torchutil import devices, environment

HERE = environment.local_machines()[0]


@pytest.fixture
def store(tmp_path, monkeypatch):
    monkeypatch.setattr(scratch, "folder", lambda: tmp_path / "ws")  # pruning reaches it
    return Store(tmp_path / "störe 店")


@pytest.fixture
def run(store, capsys):
    def run(*arguments, status=0, on=store):
        assert cli.main([*map(str, arguments), "--json", "--store", str(on.root)]) == status
        return json.loads(capsys.readouterr().out)

    return run


def spoil(store, name, suffix):
    path = store.regions / f"{name}.{suffix}"
    path.write_bytes(path.read_bytes()[:-9])


def test_list_says_why_this_machine_cannot_use_an_entry(run, store, warm_folder):
    shutil.copytree(warm_folder, store.root)
    (own,) = run("cache", "list")["entries"]
    assert (own["name"], own["unusable"]) == ("Block, float32, CPU", None)
    entry = store.entry(own["id"])
    environment = entry.manifest["environment"] | {"torch": "2.5"}
    other = store.save(entry.manifest["key"], entry.manifest | {"environment": environment}, b"")
    reasons = {item["id"]: item["unusable"] for item in run("cache", "list")["entries"]}
    assert reasons[other.path.stem] == f"built with torch 2.5, this is {torch.__version__}"
    assert run("cache", "prune")["removed"] == []
    assert [item["id"] for item in run("cache", "prune", "--unusable")["removed"]] == [
        other.path.stem
    ]


def test_missing_store_is_empty_and_is_not_made(run, store):
    assert run("cache", "list")["entries"] == run("cache", "prune")["removed"] == []
    assert run("cache", "verify")["checked"] == 0 and not store.root.exists()


def test_verify_finds_damage_and_prune_removes_only_that(run, store):
    whole, code, manifest, gone = (stores.add(store, n, used=100 - n) for n in range(4))
    spoil(store, code, "bin")
    spoil(store, manifest, "json")
    (store.regions / f"{gone}.bin").unlink()
    assert {item["id"]: item["damage"] for item in run("cache", "verify", status=1)["bad"]} == {
        code: "the stored code is damaged",
        manifest: "its manifest was altered or cut off",
        gone: "the stored code is missing",
    }
    before = stores.files(store.root)
    assert len(run("cache", "prune", "--dry-run")["removed"]) == 3
    assert stores.files(store.root) == before
    run("cache", "prune")
    assert [item.id for item in prune.listing(store)] == [whole]
    stores.add_kernel(store, 0)
    assert run("cache", "list")["kernel_bytes"] == 1000
    pruned = run("cache", "prune", "--to", "0MB")
    assert (len(pruned["removed"]), pruned["kernel_files"], stores.files(store.root)) == (1, 1, {})


def test_export_and_import_need_consent(run, store, tmp_path):
    first, second, broken = (stores.add(store, n) for n in range(3))
    spoil(store, broken, "bin")
    file, other = tmp_path / "my bündle.zip", Store(tmp_path / "other")
    assert run("cache", "export", file)["skipped"] == 1
    assert "--force" in run("cache", "export", file, first, status=1)["error"]
    assert "no whole entry" in run("cache", "export", file, broken, "--force", status=1)["error"]
    assert "--trust" in run("cache", "import", file, status=1, on=other)["error"]
    assert not other.root.exists()
    assert run("cache", "import", file, "--trust", on=other)["entries"] == sorted([first, second])
    file.write_bytes(file.read_bytes()[:500])
    assert "cut off" in run("cache", "import", file, "--trust", status=1)["error"]


def test_doctor_names_what_is_missing_and_the_remedy(run, monkeypatch):
    monkeypatch.setenv("COMFYUI_PATH", str(comfyui_path()))
    found = {check["name"]: (check["state"], check["detail"]) for check in run("doctor")["checks"]}
    assert found["Warmstart"] == ("ok", warmstart.__version__)
    assert found["torch"] == ("ok", HERE["torch"])
    assert found["ComfyUI"] == ("ok", f"{comfyui_version()}, in {comfyui_path()}")
    monkeypatch.setattr(devices, "accelerators", tuple)
    monkeypatch.setenv("CXX", "no-such-compiler")
    (failed,) = (check for check in run("doctor", status=1)["checks"] if check["state"] == "failed")
    assert "no-such-compiler" in failed["detail"] and "Install" in failed["detail"]


def test_doctor_finds_the_capabilities_that_a_changed_comfyui_lacks(tmp_path):
    changed = tmp_path / "Comfy Ü"
    (changed / "comfy").mkdir(parents=True)
    for path in (*comfyui_path().iterdir(), *(comfyui_path() / "comfy").iterdir()):
        if path.name not in ("comfy", "__pycache__"):
            (changed / path.relative_to(comfyui_path())).symlink_to(path)
    file = changed / "comfy" / "conds.py"
    source = file.read_text(encoding="utf-8")
    file.unlink()
    file.write_text(f"{source}\ndel CONDCrossAttn", encoding="utf-8")
    _, *checks = doctor.examine_comfyui(changed, CHECKOUT)
    off = {check.name: check.detail for check in checks if check.state is not doctor.State.OK}
    assert len(checks) == len(survey.Capability) and list(off) == ["capability prompts"], off
    assert all(it in off["capability prompts"] for it in ("in every step", "CONDCrossAttn"))


def test_doctor_says_why_it_cannot_check_a_comfyui(run, tmp_path):
    assert (
        "comfyui_version.py"
        in run("doctor", "--comfyui", tmp_path, status=1)["checks"][-1]["detail"]
    )
    (tmp_path / "comfyui_version.py").write_text('__version__ = "1.2"', encoding="utf-8")
    found, failed = doctor.examine_comfyui(tmp_path, CHECKOUT)
    assert found.detail.startswith("1.2, in") and "No module named 'comfy'" in failed.detail


@pytest.mark.parametrize("source", [CHECKOUT, CHECKOUT / "backend"], ids=["checkout", "package"])
def test_it_runs_as_a_module_and_tells_its_version(tmp_path, source):
    (tmp_path / "warmstart").symlink_to(source, target_is_directory=True)
    command = [sys.executable, "-S", "-m", "warmstart", "--version"]
    done = subprocess.run(command, cwd=tmp_path, capture_output=True, text=True)
    assert (done.stdout, done.stderr) == (f"warmstart {warmstart.__version__}\n", "")


def test_doctor_knows_which_triton_a_torch_needs():
    requires = ["filelock", 'triton==3.6.0; platform_system == "Linux"']
    assert doctor.triton_mismatch(requires, "3.6.0.post25") is None
    assert "needs Triton 3.6, not 3.5.1" in doctor.triton_mismatch(requires, "3.5.1")


def test_command_runs_from_a_checkout_and_finds_its_comfyuis_store(tmp_path):
    """Without torch, and on a console that knows only ASCII."""
    checkout = tmp_path / "Comfy Ü" / "custom_nodes" / "Warm start"
    checkout.parent.mkdir(parents=True)
    checkout.symlink_to(CHECKOUT, target_is_directory=True)
    shutil.copytree(stores.FIXTURES / "store-1", tmp_path / "Comfy Ü" / "user" / "__warmstart")
    env = {k: v for k, v in os.environ.items() if not k.startswith(("WARM", "PYTHONP", "COMFY"))}

    def run(*arguments):
        command = [sys.executable, "-S", checkout, *arguments]
        settings = {
            "env": env | {"PYTHONIOENCODING": "ascii"},
            "capture_output": True,
            "cwd": tmp_path,
            "text": True,
        }
        return subprocess.run(command, **settings).stdout

    assert run("cache", "verify") == "1 of 1 entries are whole.\n"
    assert "float16, NVIDIA H200\n1 entries" in run("cache", "list")
    report = run("doctor")
    assert "failed  torch: it cannot be imported" in report and "Comfy \\xdc" in report
