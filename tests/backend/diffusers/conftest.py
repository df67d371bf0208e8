import os

import pytest

from support.simulated import interpreted
from warmstart.compiler.queue import CompileQueue
from warmstart.diffusers import process
from warmstart.host.memory import Memory
from warmstart.runtime.engine import Engine
from warmstart.vae.checks import Checks

pytest.register_assert_rewrite("support.seeded.pipeline_pairs")


@pytest.fixture(scope="session")
def shared_engine(tmp_path_factory):
    """Its store serves all files and all of xdist's processes, so that a block compiles once."""
    base = tmp_path_factory.getbasetemp()
    folder = base.parent if "PYTEST_XDIST_WORKER" in os.environ else base
    return Engine(folder / "pipelines", CompileQueue(linger=20))


def _use(engine, patch):
    patch.setattr(process, "_make_engine", lambda: engine)
    patch.setattr(Checks, "require_faster", lambda *_: None)  # on a CPU the plain VAE would win
    patch.setattr(Memory, "may_keep_between_runs", lambda _: True)  # as on a GPU


@pytest.fixture(scope="module")
def pipeline_engine(shared_engine):
    with pytest.MonkeyPatch.context() as patch:
        _use(shared_engine, patch)
        yield


@pytest.fixture(scope="module")
def traced_engine(tmp_path_factory):
    """It runs each traced graph as it is, since Inductor takes long. `ALL_FAMILIES` adds that."""
    folder = tmp_path_factory.mktemp("traced")  # of its own, since tests look at the traces
    with pytest.MonkeyPatch.context() as patch:
        if os.environ.get("ALL_FAMILIES"):
            _use(Engine(folder, CompileQueue(linger=20)), patch)
        else:
            _use(interpreted.engine(folder, patch), patch)
        yield


@pytest.fixture(params=["cpu", pytest.param("cuda", marks=pytest.mark.gpu)])
def device(request):
    return request.param
