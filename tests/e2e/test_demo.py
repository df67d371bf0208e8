import os
import re
import subprocess
import sys

from support import CHECKOUT, comfyui_path


def demo(*arguments, cwd):
    command = [sys.executable, CHECKOUT / "dev.py", "--here", "demo", *arguments]
    env = {**os.environ, "COMFYUI_PATH": str(comfyui_path()), "PYTHONUTF8": "1"}
    return subprocess.run(command, cwd=cwd, env=env, capture_output=True, encoding="utf-8")


def test_demo_compares_plain_and_compiled_on_a_given_checkpoint(model_folder, store, tmp_path):
    for folder in (store, tmp_path / "out"):
        folder.mkdir(exist_ok=True)
    (tmp_path / "out" / "store").symlink_to(store)  # other tests compile the same blocks
    name = "my modèle (v2).safetensors"
    (tmp_path / name).symlink_to(model_folder / "checkpoints" / "small_sd15.safetensors")
    done = demo("--checkpoint", name, "--size", "64", "--steps", "2", "--out", "out", cwd=tmp_path)
    assert done.returncode == 0, done.stderr
    assert "26 of 26 blocks ran compiled" in done.stdout
    assert float(re.search(r"between the latents: (\S+)", done.stdout)[1]) < 1e-2
    assert "noise" not in done.stdout
    assert {path.name for path in (tmp_path / "out").glob("*.png")} == {"plain.png", "compiled.png"}


def test_demo_names_a_missing_checkpoint(tmp_path):
    done = demo("--checkpoint", "absent.safetensors", cwd=tmp_path)
    assert done.returncode == 2
    assert "there is no file absent.safetensors" in done.stderr
