import os
import shutil
from contextlib import nullcontext

import pytest
import torch
import torch._inductor.config  # it reads CXX once, and some tests spoil that

from support import toys
from support.simulated import interpreted
from support.simulated.graphs import simulated_graphs
from warmstart.compiler.queue import CompileQueue
from warmstart.runtime.engine import Engine


@pytest.fixture(scope="session")
def queue():
    """One compile process for all tests, since starting it takes longer than a toy's compile."""
    if "PORTABLE_BUILD" in os.environ:
        pytest.skip("Wine has no C++ compiler")
    return CompileQueue(linger=60)


@pytest.fixture(scope="session")
def warm_folder(tmp_path_factory, queue):
    """A store that holds the plain toy block, for inputs like `toys.tokens()`."""
    folder = tmp_path_factory.mktemp("warm")
    with toys.Session(Engine(folder, queue), toys.Stack()) as step:
        step(toys.tokens())
    assert step.counted["compiles"] == 1
    return folder


@pytest.fixture
def engine(tmp_path, queue):
    return Engine(tmp_path / "store", queue)


@pytest.fixture
def warm_engine(tmp_path, queue, warm_folder):
    return Engine(shutil.copytree(warm_folder, tmp_path / "warm"), queue)


@pytest.fixture(params=["simulated", pytest.param("gpu", marks=pytest.mark.gpu)])
def device_with_graphs(request):
    with simulated_graphs() if request.param == "simulated" else nullcontext():
        yield torch.device("cpu" if request.param == "simulated" else "cuda:0")


@pytest.fixture
def quick_engine(tmp_path, monkeypatch):
    return interpreted.engine(tmp_path / "quick", monkeypatch)
