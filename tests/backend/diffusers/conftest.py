import os

import pytest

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


@pytest.fixture(scope="module")
def pipeline_engine(shared_engine):
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(process, "_make_engine", lambda: shared_engine)
        patch.setattr(Checks, "require_faster", lambda *_: None)  # on a CPU the plain VAE would win
        patch.setattr(Memory, "may_keep_between_runs", lambda _: True)  # as on a GPU
        yield


@pytest.fixture(params=["cpu", pytest.param("cuda", marks=pytest.mark.gpu)])
def device(request):
    return request.param
