import json
import os
import shutil
from pathlib import Path

import pytest
import torch
from torch.testing import assert_close

from support import CHECKOUT, toys
from support.toys import Session, Stack, tokens
from warmstart.base.checksum import digest
from warmstart.runtime.engine import Engine
from warmstart.store.store import Store
from warmstart.torchutil import environment


def sample(engine, block=toys.Block, sizes=(2, 6)):
    with Session(engine, Stack(block)) as step:
        assert_close(step(tokens(*sizes)), step.model(tokens(*sizes)))
    assert step.counted["compiled_calls"] == 2
    return step.counted


def restarted(engine):
    return Engine(engine.store.root, engine.queue)


def cause(engine):
    return engine.snapshot()["compiles"][-1]["cause"]


def only(engine, pattern):
    (path,) = engine.store.root.rglob(pattern)
    return path


def test_new_engine_loads_without_tracing(warm_engine):
    counted = sample(warm_engine)
    assert (counted["cache_loads"], counted["traces"], counted["compiles"]) == (1, 0, 0)


def test_manifest_is_readable_and_names_no_path(warm_engine):
    text = only(warm_engine, "*.json").read_text()
    manifest = json.loads(text)
    assert (manifest["format"], manifest["block"]) == (1, "Block")
    assert manifest["environment"]["torch"] == torch.__version__
    assert digest("1.0").startswith(manifest["globals"]["support.toys:GAIN"])
    assert list(manifest["sources"]) == ["support.toys"]
    assert str(CHECKOUT) not in text


def test_shape_guards_are_stored(engine):
    sample(engine, toys.Branching, (2, 6))
    later = restarted(engine)
    assert sample(later, toys.Branching, (2, 20))["compiles"] == 1
    assert "sizes" in cause(later)


def test_guards_added_by_the_compiler_are_checked(warm_engine):
    path = only(warm_engine, "*.json")
    manifest = json.loads(path.read_text())
    assert "L['t0']" in manifest["guards"]["compiler"]
    manifest["guards"]["compiler"] += (
        " and L['t1'] < 100"  # as for 32-bit indices, at a toy's scale
    )
    warm_engine.store.save(manifest["key"], manifest, path.with_suffix(".bin").read_bytes())
    path.unlink()
    assert sample(warm_engine)["cache_loads"] == 1
    assert sample(warm_engine, sizes=(2, 100))["compiles"] == 1


def test_other_torch_is_a_miss_that_says_so(warm_engine, monkeypatch):
    facts = {**environment.machine(torch.device("cpu")), "torch": "9.9"}
    monkeypatch.setattr(environment, "machine", lambda device: facts)
    assert sample(warm_engine)["compiles"] == 1
    assert cause(warm_engine) == f"built with torch {torch.__version__}, this is 9.9"
    assert len(list(warm_engine.store.root.rglob("*.bin"))) == 2


def test_changed_source_is_a_miss(warm_engine, monkeypatch, tmp_path):
    edited = tmp_path / "toys.py"
    edited.write_text(Path(toys.__file__).read_text() + "# edited\n")
    monkeypatch.setattr(toys, "__file__", str(edited))
    assert sample(warm_engine)["compiles"] == 1
    assert cause(warm_engine) == "the source of support.toys changed"


def test_windows_line_endings_are_the_same_source(tmp_path):
    (tmp_path / "a.py").write_bytes(b"x = 1\n")
    (tmp_path / "b.py").write_bytes(b"x = 1\r\n")
    assert len({environment.source_digest(tmp_path / name) for name in ("a.py", "b.py")}) == 1


def test_global_that_differs_after_a_restart_is_a_miss(warm_engine, monkeypatch):
    monkeypatch.setattr(toys, "GAIN", 4.0)
    assert sample(warm_engine)["cache_loads"] == 0


@pytest.mark.parametrize("cut_off", [False, True])
@pytest.mark.parametrize("pattern", ["*.bin", "*.json"])
def test_damaged_entry_is_rebuilt_and_never_loaded(warm_engine, pattern, cut_off):
    path = only(warm_engine, pattern)
    data = path.read_bytes()
    path.write_bytes(data[:-10] if cut_off else data.replace(b"torch", b"Torch", 1))
    counted = sample(warm_engine)
    assert (counted["cache_loads"], counted["compiles"]) == (0, 1)
    assert sample(restarted(warm_engine))["cache_loads"] == 1


def test_unrelated_files_are_ignored_and_kept(warm_engine):
    entry = only(warm_engine, "*.json")
    strays = [warm_engine.store.root / "notes.json", entry.with_name(f"{entry.stem} - Copy.json")]
    for stray in strays:
        stray.write_text("[1, 2]")
    assert sample(warm_engine)["cache_loads"] == 1
    assert all(stray.exists() for stray in strays)


def test_store_that_cannot_be_written_still_gives_compiled_code(tmp_path, queue):
    (tmp_path / "file").touch()
    engine = Engine(tmp_path / "file" / "store", queue)
    assert sample(engine)["compiles"] == 1
    assert "could not be saved" in engine.snapshot()["messages"][0]


def test_failed_rename_leaves_no_half_entry(tmp_path, monkeypatch):
    def held_open(*_):
        raise PermissionError

    monkeypatch.setattr(os, "replace", held_open)
    with pytest.raises(PermissionError):
        Store(tmp_path).save("0" * 64, {}, b"code")
    assert not [path for path in tmp_path.rglob("*") if path.is_file()]


def test_store_works_from_an_awkward_folder(warm_folder, tmp_path, queue):
    folder = shutil.copytree(warm_folder, tmp_path / "Müller [copy] *")
    assert sample(Engine(folder, queue))["cache_loads"] == 1


def test_tuning_choice_is_kept_for_its_question_alone(tmp_path):
    Store(tmp_path).save_choice({"GPU": "A"}, "cudnn", {"cudnn": 1.0})
    assert Store(tmp_path).choice({"GPU": "A"}) == "cudnn"
    assert Store(tmp_path).choice({"GPU": "B"}) is None
    next(tmp_path.rglob("*.json")).write_text("[")
    assert Store(tmp_path).choice({"GPU": "A"}) is None
