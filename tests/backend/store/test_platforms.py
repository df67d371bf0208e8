"""The store on a full or read-only disk, for another user, and with awkward paths and locales."""

import os
import re
import shutil
import stat
import subprocess
import sys
from pathlib import Path

import pytest
from torch.testing import assert_close

from support import CHECKOUT, stores
from support.processes import mounted, python, wait_until
from support.toys import Session, Stack, tokens
from warmstart.runtime.engine import Engine
from warmstart.store import bundle, prune
from warmstart.store.store import Store

SAMPLE = """
from pathlib import Path
import torch
from support.toys import Session, Stack, tokens
from warmstart.runtime.engine import Engine
model, x = Stack().to(sys.argv[2]), tokens(device=sys.argv[2])
with Session(Engine(Path(sys.argv[1])), model) as step:
    result, imported = step(x), {"torch._inductor", "sympy"} & sys.modules.keys()
    torch.testing.assert_close(result, model(x))
assert step.counted["traces"] or not imported
print(*(step.counted[name] for name in ("compiles", "cache_loads", "compiled_calls")), end=" ")
print(ascii(step.engine.snapshot()["messages"]))
"""
# Builds one of our kernels for an H100, which needs no card.
BUILD = """
from pathlib import Path
import torch
from warmstart import kernels
from warmstart.kernels.binaries import Target
from warmstart.kernels.library import Library
x = torch.zeros(1, 2, 32, dtype=torch.float16)
(form,) = kernels.forms_for(lambda given: given.residual_add(x, x, x[0, 0]))
for folder in sys.argv[1:]:
    library = Library(Target("cuda", 90, 32), Path(folder))
    print("found" if library.find(form) else "built")
    assert library.binary(form).image.startswith(b"\\x7fELF") and library.find(form)
"""
NOTE_PATHS = """
import os, sys
log = open(os.environ["PATHS_LOG"], "ab", buffering=0)
def note(event, args):
    if event in ("open", "os.mkdir", "os.rename"):
        log.write(b"".join(os.fsencode(a) + b"\\n" for a in args[:2] if isinstance(a, str)))
sys.addaudithook(note)
"""
# As long as Windows' own folders for a user with a long name.
TEMP_LENGTH, STORE_LENGTH = 60, 120
INDUCTOR = "torchinductor_a_user_with_a_long_name"


def sample(engine, *scale):
    with Session(engine, Stack()) as step:
        assert_close(step(tokens(), *scale), step.model(tokens(), *scale))
    assert step.counted["compiled_calls"] == 2
    return step.counted


def caches_in(folder):
    folder.mkdir(exist_ok=True)
    return {
        "TMPDIR": folder, "TEMP": folder, "TRITON_CACHE_DIR": folder / "triton",
        "TORCHINDUCTOR_CACHE_DIR": folder / INDUCTOR,
    }  # fmt: skip


def test_full_disk_fails_no_job_and_loses_no_entry(warm_folder, tmp_path, queue):
    with mounted(tmp_path, "-t", "tmpfs", "-o", "size=4m", "small") as disk:
        folder = shutil.copytree(warm_folder, disk / "store")
        before = stores.files(folder)
        with pytest.raises(OSError, match="No space left"):
            (disk / "filler").write_bytes(bytes(2**22))
        os.truncate(disk / "filler", (disk / "filler").stat().st_size - 4096)  # a write can begin
        engine = Engine(folder, queue)
        assert sample(engine, 0.5)["compiles"] == 1
        assert "(No space left on device)" in engine.snapshot()["messages"][0]
        with pytest.raises(OSError, match="No space left"):
            bundle.export(engine.store, disk / "b.zip", [i.id for i in prune.listing(engine.store)])
        assert stores.files(folder) == before
        assert sorted(path.name for path in disk.iterdir()) == ["filler", "store"]
        assert sample(Engine(folder, queue))["cache_loads"] == 1


def test_rename_that_is_refused_fails_no_job_and_loses_no_entry(warm_engine, monkeypatch):
    def held_open(draft, target, replace=os.replace):  # as Windows does it
        if str(target).startswith(str(warm_engine.store.regions)) and target.suffix == ".json":
            raise PermissionError(13, "Access is denied")
        replace(draft, target)

    before = prune.listing(warm_engine.store, verify=True)
    monkeypatch.setattr(os, "replace", held_open)
    assert sample(warm_engine, 0.5)["compiles"] == 1
    assert prune.listing(warm_engine.store, verify=True) == before


def test_four_processes_sample_from_one_store_while_each_writes_to_it(warm_engine):
    code = """
import time
from pathlib import Path
import torch
from support import stores
from support.toys import Session, Stack, tokens
from warmstart.store import prune
from warmstart.runtime.engine import Engine
for number in range(1000):
    engine = Engine(Path(sys.argv[1]))
    stores.add(engine.store, number % 20, 50_000)
    prune.evict(engine.store, 2**30)
    with Session(engine, Stack(), background=True, on_miss="eager") as step:
        torch.testing.assert_close(step(tokens(), 0.5), step.model(tokens(), 0.5))
    if number == 0:
        print("started", flush=True)
    if step.counted["compiled_calls"] == 2:
        sys.exit(print("compiled"))
    time.sleep(0.3)
"""
    others = [python(code, warm_engine.store.root) for _ in range(3)]
    assert [other.stdout.readline() for other in others] == ["started\n"] * 3
    assert sample(warm_engine, 0.5)["compiles"] == 1
    assert [other.communicate()[0] for other in others] == ["compiled\n"] * 3
    assert not any(item.problem for item in prune.listing(warm_engine.store, verify=True))
    assert sample(Engine(warm_engine.store.root))["cache_loads"] == 1


def as_nobody(home, read_only):
    """What to start a command through. Only root on Linux can do this; others get nothing."""
    if not shutil.which("setpriv") or os.geteuid() or subprocess.call(["unshare", "-m", "true"]):
        return []
    os.chown(home, 65534, 65534)
    script = 'mount -o bind,ro "$1" "$1" && shift && exec "$@"'
    return [
        "unshare", "-m", "sh", "-c", script, "sh", read_only,
        "setpriv", "--reuid=65534", "--regid=65534", "--clear-groups",
        # Python itself may be in root's home.
        "--inh-caps=+dac_read_search", "--ambient-caps=+dac_read_search",
    ]  # fmt: skip


def test_entry_serves_another_user_from_a_read_only_copy_with_no_other_cache(warm_folder, tmp_path):
    assert all(path.stat().st_mode & stat.S_IROTH for path in warm_folder.rglob("*"))
    folder = shutil.copytree(warm_folder, tmp_path / "elsewhere")
    env = caches_in(tmp_path / "temp") | {"HOME": tmp_path / "temp"}
    user = python(SAMPLE, folder, "cpu", env=env, through=as_nobody(tmp_path / "temp", folder))
    assert user.communicate()[0] == "0 1 2 []\n"
    assert stores.files(folder) == stores.files(warm_folder)
    assert [path.name for path in env["TORCHINDUCTOR_CACHE_DIR"].iterdir()] == ["ws"]


@pytest.mark.parametrize("device", ["cpu", pytest.param("cuda:0", marks=pytest.mark.gpu)])
def test_awkward_paths_in_an_ascii_locale_compile_then_load_and_stay_short(tmp_path, device):
    temp, store = tmp_path / "Jürgen's files", tmp_path / "模型 (copy) ü"
    (tmp_path / "sitecustomize.py").write_text(NOTE_PATHS)
    env = caches_in(temp) | {
        "LC_ALL": "C", "PYTHONCOERCECLOCALE": "0", "PYTHONUTF8": "0", "PATHS_LOG": tmp_path / "log",
        "PYTHONPATH": os.pathsep.join([str(tmp_path), os.environ.get("PYTHONPATH", "")]),
    }  # fmt: skip
    code = f"import locale\nassert 'utf' not in locale.getpreferredencoding().lower()\n{SAMPLE}"
    for expected in ("1 0 2 []\n", "0 1 2 []\n"):
        assert python(code, store, device, env=env).communicate()[0] == expected
    paths = os.fsdecode((tmp_path / "log").read_bytes()).splitlines()
    # Inductor was moved to a plain folder, which went with the process. Its usual name is longer.
    moved = next(path for path in paths if re.search(r"ws\w{8}.ws$", path))
    usual = TEMP_LENGTH + len(f"/{INDUCTOR}")
    assert not os.path.exists(os.path.dirname(moved))
    for root, length in ((os.path.dirname(moved), usual), (str(store), STORE_LENGTH)):
        longest = max((path for path in paths if path.startswith(root)), key=len)
        assert len(longest) - len(root) + length < 260, longest


def test_private_folder_goes_with_a_process_that_is_killed(tmp_path):
    code = "from warmstart.store import scratch\nprint(scratch.folder().parent, flush=True)\n"
    with python(code + "import time\ntime.sleep(60)", env=caches_in(tmp_path / "a b")) as process:
        folder = Path(process.stdout.readline().strip())
        assert folder.is_dir() and " " not in str(folder)
        process.kill()
    wait_until(lambda: not folder.exists(), seconds=60)


@pytest.mark.skipif(sys.platform != "linux", reason="needs Triton's compiler")
def test_own_kernels_travel_in_a_bundle_and_survive_damage_and_a_store_that_is_shut(tmp_path):
    def build(*folders):
        env = caches_in(tmp_path / "temp") | {"TRITON_INTERPRET": "0"}
        return python(BUILD, *folders, env=env).communicate()[0].split()

    source, target, damaged = (Store(tmp_path / name) for name in ("a", "b ü", "c"))
    assert build(source.kernel_folder) == ["built"]
    assert not (tmp_path / "temp" / "triton").exists()
    assert max(map(len, stores.files(source.root))) < 60
    bundle.export(source, tmp_path / "b.zip", [stores.add(source, 0)])
    for store in (target, damaged):
        bundle.import_trusted(store, tmp_path / "b.zip", 2**30)
    for store, is_told in ((source, True), (target, False)):
        assert any(os.fsencode(CHECKOUT) in x for x in stores.files(store.root).values()) == is_told
    shutil.rmtree(source.root)
    (binary,) = damaged.kernel_folder.glob("*.bin")
    binary.write_bytes(binary.read_bytes()[:100])
    shut = tmp_path / "b.zip" / "kernels"
    folders = (target.kernel_folder, *[damaged.kernel_folder] * 2, shut)
    assert build(*folders) == ["found", "built", "found", "built"]
