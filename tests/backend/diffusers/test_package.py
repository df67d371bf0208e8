"""The `warmstart` package, built and installed by pip away from the checkout."""

import email
import json
import shutil
import subprocess
import sys
import zipfile
from pathlib import Path

import pytest
import torch
from packaging.requirements import Requirement

import warmstart
from support import CHECKOUT, installs

METADATA = f"warmstart-{warmstart.__version__}.dist-info"
JOB = """
import json
import pipelines, torch, warmstart

ours, plain = warmstart.compile(pipelines.sd15()), pipelines.sd15()
images = [[pipelines.image(pipe) for pipe in (ours, plain)]]
for pipe in (ours, plain):
    pipe.load_lora_weights(pipelines.lora(pipelines.sd15, 2, ["to_q", "to_v"]))
images += [[pipelines.image(pipe, height=32, tokens=9) for pipe in (ours, plain)]]
errors = [((got - wanted).norm() / wanted.norm()).item() for got, wanted in images]
files = [warmstart.__file__, torch.__file__]
print(json.dumps(warmstart.snapshot() | {"errors": errors, "files": files}))
"""


@pytest.fixture(scope="module")
def scratch(tmp_path_factory):
    return tmp_path_factory.mktemp("package")


@pytest.fixture(scope="module")
def clone(scratch):
    pytest.importorskip("setuptools", "77", reason="it builds offline, with the one that is here")
    return installs.clone(scratch / "clone", scratch)


@pytest.fixture(scope="module")
def wheel(scratch, clone):
    installs.pip(sys.executable, "wheel", "--no-deps", "-w", "wheels", clone, cwd=scratch)
    (built,) = (scratch / "wheels").iterdir()
    return built


def test_wheel_holds_the_whole_engine_and_nothing_else_and_never_asks_for_torch(wheel, clone):
    with zipfile.ZipFile(wheel) as archive:
        names = {name for name in archive.namelist() if not name.startswith(f"{METADATA}/")}
        metadata = email.message_from_bytes(archive.read(f"{METADATA}/METADATA"))
    engine = [path for path in (clone / "backend").rglob("*") if path.is_file()]
    assert names == {f"warmstart/{p.relative_to(clone / 'backend').as_posix()}" for p in engine}
    for requirement in map(Requirement, metadata.get_all("Requires-Dist", ())):
        assert requirement.name in ("filelock", "psutil") or "extra" in str(requirement.marker)
        assert not requirement.name.startswith(("torch", "triton"))


def test_installed_from_a_wheel_and_from_git_it_runs_a_pipeline_and_compiles_once(scratch, wheel):
    (scratch / "job.py").write_text(JOB, encoding="utf-8")
    shutil.copy(CHECKOUT / "tests" / "support" / "seeded" / "pipelines.py", scratch)
    env = installs.outside() | dict.fromkeys(("XDG_CACHE_HOME", "LOCALAPPDATA"), str(scratch))

    def run(*command):
        done = subprocess.run(command, cwd=scratch, env=env, capture_output=True, encoding="utf-8")
        assert done.returncode == 0, done.stdout + done.stderr
        return json.loads(done.stdout)

    counts = []
    for name, source in (("wheel", wheel), ("git", f"git+{(scratch / 'origin.git').as_uri()}")):
        paths = installs.environment(scratch / name)
        python, packages = paths["scripts"] / "python", paths["purelib"]
        installs.pip(python, "install", "--upgrade", source, cwd=scratch)
        assert {path.name for path in packages.iterdir()} == {"theirs.pth", "warmstart", METADATA}
        status = run(python, "job.py")
        assert [*map(Path, status["files"])] == [
            packages / "warmstart" / "__init__.py",
            Path(torch.__file__),
        ]
        assert max(status["errors"]) < 2e-4
        (unet,) = (model for model in status["models"] if model["family"] == "UNet")
        assert unet["state"] == "compiled", status["messages"]
        assert status["counters"]["compiled_calls"] > 0
        counts.append([status["counters"][name] for name in ("compiles", "cache_loads")])
    compiles = counts[0][0]
    assert compiles > 0
    assert counts == [[compiles, 0], [0, compiles]]
    assert (
        len(run(paths["scripts"] / "warmstart", "cache", "list", "--json")["entries"]) == compiles
    )
