"""The store's size limit, and what it survives."""

import json
import os
import random
import signal
import time

import pytest

from support import stores, toys
from support.processes import python
from support.toys import Session, Stack, tokens
from warmstart.base.errors import Damaged
from warmstart.store import manifest, prune, scratch
from warmstart.store.prune import Condition
from warmstart.store.store import Store, find_kernel_file


def ids(store):
    return [item.id for item in prune.listing(store)]


def damage(store):
    return [item.problem for item in prune.listing(store, verify=True) if item.problem]


def test_store_of_format_1_opens_whole():
    store = Store(stores.FIXTURES / "store-1")
    (item,) = prune.listing(store, verify=True)
    assert item.name == "BasicTransformerBlock, float16, NVIDIA H200"
    assert (item.condition, item.problem) == (Condition.WHOLE, None)
    question = json.loads(next(store.choices.iterdir()).read_bytes())["question"]
    assert store.choice(question) == "cudnn"


def test_least_recently_used_go_first(tmp_path):
    store = Store(tmp_path)
    oldest, middle, newest, spared = (
        stores.add(store, n, used=used) for n, used in enumerate((100, 200, 300, 50))
    )
    store.entry(oldest).note_use()
    size = prune.listing(store)[0].bytes
    assert [item.id for item in prune.evict(store, 3 * size, spare=[spared])] == [middle]
    assert ids(store) == [oldest, newest, spared]


def test_kernels_count_and_go_by_last_use(tmp_path):
    store = Store(tmp_path)
    entry = stores.add(store, 0, used=200)
    used, unused = (stores.add_kernel(store, n, 50_000, used=100 + n) for n in range(2))
    store.save_choice({"attention": "a"}, "cudnn", {})
    total = prune.overview(store, prune.listing(store))["bytes"]
    assert total == 100_000 + prune.entries(store)[0].bytes
    assert prune.evict(store, total) == []
    assert find_kernel_file(store.kernel_folder, "0.cubin").name == used
    assert [item.id for item in prune.evict(store, total - 1)] == [unused]
    assert (ids(store), [path.name for path in store.kernel_folder.iterdir()]) == ([entry], [used])
    assert store.choice({"attention": "a"}) == "cudnn"


def test_inductors_files_are_held_to_a_share_of_the_limit(tmp_path, monkeypatch):
    monkeypatch.setattr(scratch, "folder", lambda: tmp_path / "ws")
    names = ["ws/triton/A/k.cubin", "ws/triton/A/k.json", "ws/ab/c.py", "ws/fxgraph/ab/key/graph"]
    for number, name in enumerate(["theirs/ab/c.py", *names], 1):
        (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
        (tmp_path / name).write_bytes(bytes(100_000))
        if name != names[-1]:  # which a compile may be using
            for path in (tmp_path / name, (tmp_path / name).parent):
                os.utime(path, (number, number))
    for share, left in ((500_000, names), (350_000, names[2:]), (0, names[3:])):
        prune.evict(Store(tmp_path / "store"), 8 * share)
        assert set(stores.files(tmp_path)) == {"theirs/ab/c.py", *left}


def test_huge_texts_and_choices_are_cut_short_or_passed_over(engine):
    store, huge = engine.store, "x" * 2**20
    stores.save(store, 0, block=huge, family=huge, environment={"GPU": huge})
    (item,) = prune.listing(store, lambda built: f"built for {built['GPU']}", verify=True)
    assert [len(text) for text in (item.name, item.block, item.problem)] == [200] * 3
    assert (item.condition, engine.caches.names()) == (Condition.FOREIGN, [item.name])
    store.save_choice({"GPU": "A"}, huge, {})
    assert (store.choice({"GPU": "A"}), list(store.choice_records())) == (None, [])


def test_names_for_the_server_are_read_a_part_at_a_time(engine):
    for number in range(8):
        stores.save(engine.store, number, family=f"F{number}", arguments="x" * 3 * 2**20)
    assert [len(engine.caches.names()) for _ in range(2)] == [6, 8]


def sample(engine, block=toys.Block):
    with Session(engine, Stack(block)) as step:
        step(tokens())
    assert step.counted["compiled_calls"] == 2
    return step.counted


def test_loading_counts_as_use_and_a_compile_keeps_the_limit(warm_engine, monkeypatch):
    store = warm_engine.store
    (real,) = ids(store)
    os.utime(store.regions / f"{real}.bin", (1, 1))
    unused = stores.add(store, 0, size=2**21, used=100)
    monkeypatch.setenv("WARMSTART_CACHE_LIMIT", "2 MB")
    assert (sample(warm_engine)["cache_loads"], ids(store)) == (1, [real, unused])
    assert sample(warm_engine, toys.Casting)["compiles"] == 1
    assert ids(store)[1:] == [real]


def test_unreadable_limit_removes_nothing_and_says_so(engine, monkeypatch):
    stores.add(engine.store, 0)
    monkeypatch.setenv("WARMSTART_CACHE_LIMIT", "5")
    assert (sample(engine)["compiles"], len(ids(engine.store))) == (1, 2)
    assert "WARMSTART_CACHE_LIMIT: '5' is not a size" in engine.snapshot()["messages"][0]


@pytest.mark.parametrize(
    ("text", "size"), [("2GB", 2**31), (" 1.5 gib", 3 * 2**29), ('"500M"', 500 * 2**20), ("0kb", 0)]
)
def test_sizes_as_people_write_them(text, size):
    assert prune.parse_size(text) == size


@pytest.mark.parametrize("text", ["", "500", "1,5GB", "-1GB", "1e9GB", "GB"])
def test_ambiguous_size_is_refused(text):
    with pytest.raises(ValueError, match="is not a size"):
        prune.parse_size(text)


def test_code_that_cannot_be_read_for_now_is_not_deleted(warm_engine):
    (name,) = ids(warm_engine.store)
    code = warm_engine.store.regions / f"{name}.bin"
    code.rename(warm_engine.store.root / "aside")
    code.mkdir()  # which fails to open, as a locked file does
    assert sample(warm_engine)["compiles"] == 1
    code.rmdir()
    (warm_engine.store.root / "aside").rename(code)
    assert name in ids(warm_engine.store) and not damage(warm_engine.store)


def test_only_our_own_old_leftovers_are_removed(tmp_path):
    store = Store(tmp_path)
    stores.add(store, 0, used=1)
    kept = set(stores.files(tmp_path)) | {f"v1/regions/{n}" for n in ("a.tmp", "a.json", "a.bin")}
    for name in (*kept, f"v1/regions/{'1' * 12}.tmp", f"v1/regions/{'1' * 16}-{'1' * 16}.bin"):
        (tmp_path / name).touch()
        os.utime(tmp_path / name, (1, 1))
    kept.add(young := f"v1/regions/{'2' * 12}.tmp")
    (tmp_path / young).touch()
    prune.evict(store, 2**30)
    assert set(stores.files(tmp_path)) == kept


def test_entry_that_is_there_and_held_open_is_saved_without_a_rename(tmp_path, monkeypatch):
    name = stores.add(Store(tmp_path), 0)
    monkeypatch.delattr(os, "replace")
    assert stores.add(Store(tmp_path), 0) == name


_JUNK = [None, True, 7, 1.5, "", "text", [], [None], {}, {"a": 1}, {"a": {}}]


def test_any_manifest_is_either_usable_or_called_damaged():
    dice = random.Random(0)
    path = next((stores.FIXTURES / "store-1/v1/regions").glob("*.json"))
    whole, accepted = path.read_bytes(), 0
    for _ in range(500):
        fields = json.loads(whole)
        target = dice.choice([fields, fields, fields["guards"], fields["environment"]])
        field = dice.choice(sorted(target))
        target[field] = dice.choice(_JUNK)
        if dice.random() < 0.3:
            del target[field]
        raw = dice.choice(
            [json.dumps(fields).encode()] * 8 + [whole[: dice.randrange(999)], b"[" * 9999]
        )
        with pytest.raises(Damaged):
            manifest.parse(path.stem, raw)
        try:
            parsed = manifest.parse(manifest.entry_name(path.stem, raw), raw)
        except Damaged:
            continue
        accepted += 1
        assert isinstance(manifest.title(parsed), str)
        assert {type(v) for v in (*parsed["guards"].values(), *parsed["environment"].values())} == {
            str
        }
    assert 0 < accepted < 500


PRELUDE = """
from pathlib import Path
from support import stores
from warmstart.store import prune
from warmstart.store.store import Store
store = Store(Path(sys.argv[1]))
"""


def process(code, *arguments):
    return python(PRELUDE + code, *arguments)


def test_process_that_is_killed_while_writing_leaves_every_entry_whole(tmp_path):
    code = (
        "for n in range(10**6): print(stores.add(store, int(sys.argv[2]) + n, 2**20), flush=True)"
    )
    dice, saved = random.Random(0), []
    for number in range(12):
        with process(code, tmp_path, number * 10**6) as writer:
            saved.append(writer.stdout.readline().strip())
            time.sleep(dice.uniform(0, 0.02))
            writer.kill()
            saved += writer.stdout.read().split()
    assert set(saved) <= set(ids(Store(tmp_path))) and not damage(Store(tmp_path))


def test_four_processes_share_a_store(tmp_path, monkeypatch):
    # Each eviction also walks the scratch folder, which other tests have filled.
    monkeypatch.setenv("TORCHINDUCTOR_CACHE_DIR", str(tmp_path / "scratch"))
    code = """
import random
dice = random.Random(sys.argv[2])
for turn in range(150):
    name = stores.add(store, dice.randrange(turn // 10 + 2), 50_000)
    store.entry(name).read_code()
    prune.evict(store, 2**30)
    assert not any(item.problem for item in prune.listing(store, verify=dice.random() < 0.1))
    print(name)
"""
    workers = [process(code, tmp_path, seed) for seed in range(4)]
    saved = {name for worker in workers for name in worker.communicate()[0].split()}
    assert [worker.returncode for worker in workers] == [0] * 4
    assert saved == set(ids(Store(tmp_path))) and len(stores.files(tmp_path)) == 2 * len(saved)


@pytest.mark.skipif(not hasattr(signal, "SIGXFSZ"), reason="needs a limit on the size of files")
def test_write_that_runs_out_of_space_loses_nothing_and_leaves_nothing(tmp_path):
    stores.add(Store(tmp_path), 0)
    before = stores.files(tmp_path)
    code = """
import resource
resource.setrlimit(resource.RLIMIT_FSIZE, (20_000, 20_000))
try:
    stores.add(store, 1, 50_000)
except OSError as error:
    print(error.strerror)
"""
    assert process(code, tmp_path).communicate()[0] == "File too large\n"
    assert stores.files(tmp_path) == before
