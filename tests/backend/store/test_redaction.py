"""What a bundle leaves out, and that what it holds still runs."""

import json
import os
import zipfile

import pytest
from torch.testing import assert_close
from torch.utils._appending_byte_serializer import BytesReader, BytesWriter

from support import small_code, stores
from support.toys import Session, Stack, tokens
from warmstart.compiler import stored_code
from warmstart.store import bundle, prune, scratch
from warmstart.store.store import Store, save_kernel_file
from warmstart.torchutil import environment

TOKEN = "hf_secret"


@pytest.fixture
def source(tmp_path):
    return Store(tmp_path / "source")


def send(source, target):
    """Returns all that was in the bundle."""
    before, file = stores.files(source.root), source.root.with_suffix(".zip")
    bundle.export(source, file, [item.id for item in prune.listing(source)])
    bundle.import_trusted(target, file, 2**30)
    assert stores.files(source.root) == before
    assert not any(item.problem for item in prune.listing(target, verify=True))
    with zipfile.ZipFile(file) as archive:
        return b"".join(map(archive.read, archive.infolist()))


def only(store):
    (item,) = prune.listing(store)
    return store.entry(item.id)


@pytest.mark.parametrize(
    "fields",
    [
        {"globals": {"pack:CONFIG": f"dict(tuple('scale', 2.0), tuple('token', '{TOKEN}'))"}},
        {"structure": [f".: pack.Block#0 token='{TOKEN}'"]},
        {"structure": TOKEN},
        {"arguments": f"tuple('constant', '{TOKEN}')"},
        {"output": ["tuple", [["tensor", 0], ["constant", TOKEN, repr(TOKEN)]]]},
        {"sources": {f"/srv/{TOKEN}/custom_nodes/pack": "0"}},
        {"globals": {f"C:\\{TOKEN}\\custom_nodes\\pack:GAIN": "1.0"}},
        {"unknown": TOKEN},
    ],
    ids=lambda fields: next(iter(fields)),
)
def test_old_entry_is_exported_whole_but_without_its_values(source, tmp_path, fields):
    old, target = stores.save(source, 0, **fields), Store(tmp_path / "target")
    assert TOKEN.encode() not in send(source, target)
    assert prune.listing(target)[0].name == prune.listing(source)[0].name
    built = (entry.manifest["environment"] for entry in (only(target), old))
    assert bool(environment.first_difference(*built)) == ("output" in fields)

    send(target, source)  # which now has the original and the copy
    send(source, again := Store(tmp_path / "again"))
    assert stores.files(again.root) == stores.files(target.root)


@pytest.mark.parametrize(
    ("home", "text"),
    [
        ("/srv/Jane Doe", 'loc("/srv/Jane Doe/venv/standard.py")'),
        ("/srv/Jane ü", json.dumps("/srv/Jane ü/libdevice.bc")),
        ("/srv/Jane ü", r'loc("/srv/Jane \C3\BC/x.py")'),
        ("/srv/Jane ü", "\0/srv/Jane ü\0"),
        ("/srv/me", json.dumps(r"C:\Users\Jane\AppData\Local\Temp\x.py")),
        ("/srv/me", "/tmp/torchinductor_Jane/ab/c.py"),
        ("/srv/me", "/data/Jane/ws/triton\n# kernel path: /data/Jane/ws/ab/c.py"),
        ("/srv/me", "os.environ['TRITON_TOKEN'] = 'Jane'"),
    ],
)
def test_code_and_kernels_name_no_user(source, tmp_path, monkeypatch, home, text):
    monkeypatch.setattr(os.path, "expanduser", lambda _: home)
    data = bytes(2**20 - 12) + text.encode() + b" end"  # across two windows of the search
    stores.save(source, 0, data, digests=True)
    save_kernel_file(source.kernel_folder, "kernel.cubin", data)
    target = Store(tmp_path / "target")
    assert b"Jane" not in send(source, target)
    (kernel,) = stores.files(target.kernel_folder).values()
    assert kernel == only(target).read_code()
    assert (len(kernel), kernel[-4:]) == (len(data), b" end")


@pytest.mark.parametrize("pack", ["/home/Jane/ComfyUI/Pack", r"C:\Users\Jane\ComfyUI\Pack"])
@pytest.mark.parametrize("field", ["settings", "sources", "globals"])
def test_manifest_names_no_user_and_loses_no_guard_unnoticed(source, tmp_path, pack, field):
    texts = {".up:Linear.left": f"{pack}.helper"} if field == "settings" else {pack: "0"}
    entry = stores.save(source, 0, digests=True, structure=[f".: {pack}.Block"], **{field: texts})
    target = Store(tmp_path / "target")
    assert b"Jane" not in send(source, target)
    built = (it.manifest["environment"] for it in (only(target), entry))
    assert bool(environment.first_difference(*built)) == (field != "settings")


def test_module_that_needs_a_library_of_this_machine_stays_behind(source, tmp_path):
    save_kernel_file(source.kernel_folder, "hip.so", b"\0/home/jane/lib/libamdhip64.so\0")
    save_kernel_file(source.kernel_folder, "cuda.so", b"\0/home/jane/Python.h\0libcuda.so\0")
    send(source, target := Store(tmp_path / "target"))
    assert [*stores.files(target.kernel_folder).values()] == [
        b"\0__________/Python.h\0libcuda.so\0"
    ]


def with_a_path(code):
    """Code for a GPU has many. This puts one in a note of an artifact, by torch's own writer."""
    header, _, artifact = code.partition(b"\n")
    reader, outer, inner = BytesReader(artifact), BytesWriter(), BytesWriter()
    for _ in range(3):
        outer.write_bytes(reader.read_bytes())
    inner._data += reader.read_bytes()[4:].replace(b"inductor_config[", b"/home/Jane/notes")
    outer.write_bytes(inner.to_bytes())
    return header + b"\n" + outer.to_bytes()


def test_artifact_with_masked_paths_loads_and_is_right(warm_folder, source, engine):
    entry, code = only(Store(warm_folder)), with_a_path(small_code.compiled()[1])
    assert b"Jane" in code
    source.save(entry.manifest["key"], entry.manifest, code)
    assert b"Jane" not in send(source, engine.store)
    small_code.assert_right(stored_code.load(only(engine.store).read_code())[0])


def test_code_with_masked_paths_loads_and_is_right(warm_folder, engine):
    private = os.fsencode(scratch.folder())
    assert private in only(Store(warm_folder)).read_code()
    assert private not in send(Store(warm_folder), engine.store)
    with Session(engine, Stack()) as step:
        assert_close(step(tokens()), step.model(tokens()))
    assert [step.counted[name] for name in ("cache_loads", "traces", "compiled_calls")] == [1, 0, 2]
