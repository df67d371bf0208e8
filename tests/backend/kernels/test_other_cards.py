"""Most users have an RTX 30, 40 or 50 card. Compiling for those needs no GPU."""

import json
import os
import subprocess
import sys

import pytest
import torch

from warmstart.compiler.passes import patterns
from warmstart.kernels import Kernels

pytest.importorskip("triton")
SHARED_MEMORY = 99 * 1024  # what one program may have, on all three


def shared_memory(capability, *names):
    env = {name: value for name, value in os.environ.items() if name != "TRITON_INTERPRET"}
    command = [sys.executable, "-m", "support.other_cards", str(capability), *names]
    done = subprocess.run(command, env=env, capture_output=True, text=True)
    assert done.returncode == 0, done.stderr[-3000:]
    return json.loads(done.stdout.splitlines()[-1])


def test_hoppers_own_kernels_compile_and_fit():
    needed = shared_memory(90, "int8_product", "attend_blocks")
    assert [SHARED_MEMORY < max(sizes) <= 227 * 1024 for sizes in needed.values()] == [True] * 2


@pytest.mark.parametrize("capability", [86, 89, 120])
def test_every_kernel_that_the_card_uses_compiles_and_fits(capability, monkeypatch):
    needed = shared_memory(capability)
    assert all(0 <= max(sizes) <= SHARED_MEMORY for sizes in needed.values()), needed

    monkeypatch.setattr(torch.version, "cuda", "13.0")
    monkeypatch.setattr(torch.cuda, "get_device_capability", lambda _: divmod(capability, 10))
    fusions = patterns._available.__wrapped__(torch.device("cuda"), with_kernels=True)
    assert "int8" in fusions and "geglu" not in fusions
    unused = {"geglu", *["quantise"] * (capability < 89)}
    assert set(Kernels._fields) - needed.keys() == unused
