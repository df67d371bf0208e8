"""A ComfyUI that we do not know gets a message and an eager run."""

import os
import shutil
from pathlib import Path

import pytest

from support import comfyui_path
from support.server import Server
from support.workflows import COMPILE, error, lora, switch, text_to_image, with_controlnet


def assert_runs_eagerly(base, model_folder, comfyui, message):
    with Server(base, model_folder, "--cpu", comfyui=comfyui) as server:
        ours = server.run(text_to_image(nodes=[switch(), COMPILE], edit=with_controlnet))
        plain = server.run(text_to_image(nodes=[lora()], edit=with_controlnet))
        assert error(ours.latent, plain.latent) == 0 == ours.counted["compiled_calls"]
        assert message in server.log()


def test_host_whose_internals_have_changed(tmp_path, model_folder):
    unneeded = shutil.ignore_patterns(".*", "tests*", "models", "custom_nodes", "output")
    changed = tmp_path / "ComfyUI"
    shutil.copytree(comfyui_path(), changed, ignore=lambda at, names: (
        unneeded(at, names) if Path(at) == comfyui_path() else ()
    ))  # fmt: skip
    for file in (changed / "comfy").glob("*.py"):
        file.write_bytes(file.read_bytes().replace(b"get_offload_stream", b"next_stream"))
    message = "changed (comfy.model_management.get_offload_stream is missing). Update Warmstart"
    assert_runs_eagerly(tmp_path / "base", model_folder, changed, message)


@pytest.mark.skipif("COMFYUI_OLD" not in os.environ, reason="COMFYUI_OLD names no old ComfyUI")
def test_host_that_is_too_old(tmp_path, model_folder):
    assert_runs_eagerly(tmp_path, model_folder, Path(os.environ["COMFYUI_OLD"]), "is too old")
