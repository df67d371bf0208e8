import json
import random
import zipfile

import pytest

from support import stores
from support.toys import Session, Stack, tokens
from warmstart.base.checksum import digest
from warmstart.store import bundle, prune
from warmstart.store.bundle import BadBundle
from warmstart.store.store import Store

FIXTURE, INDEX, LIMIT = stores.FIXTURES / "bundle-1.zip", "warmstart-bundle.json", 2**40
CONTENTS = stores.files(stores.FIXTURES / "store-1")
CODE = next(name for name in CONTENTS if name.endswith(".bin"))


@pytest.fixture
def target(tmp_path):
    return Store(tmp_path / "deep" / "Müller's store")


def pack(path, files, index=None):
    index = index or {"format": 1, "files": {name: digest(data) for name, data in files.items()}}
    with zipfile.ZipFile(path, "w", zipfile.ZIP_DEFLATED) as archive:
        for name, data in {**files, INDEX: json.dumps(index)}.items():
            archive.writestr(name, data)
    return path


def test_bundle_of_format_1_gives_its_store(target):
    for _ in range(2):
        assert len(bundle.import_trusted(target, FIXTURE, LIMIT)) == 1
        assert stores.files(target.root) == CONTENTS


def test_kernels_that_the_index_lists_apart_are_imported(target, tmp_path):
    """As 0.1.0 lists them."""
    kernel = f"v1/kernels/{stores.add_kernel(Store(tmp_path / 'source'), 0)}"
    files = {name: digest(data) for name, data in CONTENTS.items()}
    index = {"format": 1, "files": files, "kernels": {kernel: digest(bytes(1000))}}
    contents = CONTENTS | {kernel: bytes(1000)}
    bundle.import_trusted(target, pack(tmp_path / "b.zip", contents, index), LIMIT)
    assert stores.files(target.root) == contents


def test_imported_code_runs_without_a_trace(warm_folder, engine, tmp_path):
    source = Store(warm_folder)
    bundle.export(source, tmp_path / "toy.zip", [item.id for item in prune.listing(source)])
    bundle.import_trusted(engine.store, tmp_path / "toy.zip", LIMIT)
    with Session(engine, Stack()) as step:
        step(tokens())
    assert [step.counted[name] for name in ("cache_loads", "traces", "compiled_calls")] == [1, 0, 2]


def test_import_keeps_this_machines_own_choices_and_the_limit(target):
    name = next(name for name in CONTENTS if "choices" in name)
    question = json.loads(CONTENTS[name])["question"]
    target.save_choice(question, "flash", {})
    stores.add(target, 0, size=50_000)
    imported = bundle.import_trusted(target, FIXTURE, 50_000)
    assert target.choice(question) == "flash"
    assert [item.id for item in prune.listing(target)] == imported


def test_files_that_the_index_does_not_list_are_not_written(target, tmp_path):
    index = {"format": 1, "files": {name: digest(data) for name, data in CONTENTS.items()}}
    path = pack(tmp_path / "b.zip", CONTENTS | {"__MACOSX/._v1": b"", "../out.py": b""}, index)
    bundle.import_trusted(target, path, LIMIT)
    assert stores.files(tmp_path / "deep") == {
        f"{target.root.name}/{name}": data for name, data in CONTENTS.items()
    }


@pytest.mark.parametrize(
    ("files", "index", "cause"),
    [
        (CONTENTS | {"../out.py": b""}, None, "does not belong in a store"),
        (CONTENTS | {f"/{CODE}": b""}, None, "does not belong in a store"),
        (CONTENTS | {f"{CODE}/../../../x": b""}, None, "does not belong in a store"),
        (CONTENTS | {CODE: b"other code"}, None, "not the code that its manifest describes"),
        ({n: d for n, d in CONTENTS.items() if n != CODE}, None, f"lacks {CODE}"),
        (CONTENTS, {"format": 1, "files": dict.fromkeys(CONTENTS, "0")}, "match its checksum"),
        (CONTENTS | {f"v1/kernels/{'0' * 16}-{'0' * 16}.so": b""}, None, "checksum in its name"),
        (CONTENTS, {"format": 1, "files": {}, "kernels": {"../x.so": ""}}, "does not belong"),
        (CONTENTS, {"format": 2}, "has format 2"),
        (CONTENTS, {"format": 1, "files": []}, "lists no files"),
    ],
)
def test_bad_bundle_is_refused_before_anything_is_written(target, tmp_path, files, index, cause):
    with pytest.raises(BadBundle, match=cause):
        bundle.import_trusted(target, pack(tmp_path / "bad.zip", files, index), LIMIT)
    assert list(stores.files(tmp_path)) == ["bad.zip"]


def test_bundle_past_a_limit_is_refused_without_being_unpacked(target, tmp_path, monkeypatch):
    many = pack(tmp_path / "many.zip", {str(n): b"" for n in range(bundle.MAX_FILES)})
    swollen = pack(tmp_path / "swollen.zip", CONTENTS | {CODE: bytes(2**22)})
    with (tmp_path / "large.zip").open("wb") as file:
        file.truncate(bundle.MAX_BYTES + 1)
    monkeypatch.setattr(bundle, "MAX_CODE_BYTES", 2**21)
    for path, limit, cause in [
        (many, LIMIT, "more than 10,000 files"),
        (tmp_path / "large.zip", LIMIT, "the limit is 2,130,706,432"),
        (swollen, LIMIT, "has 4,194,304 bytes, and the limit is 2,097,152"),
        (swollen, 2**20, "Raise WARMSTART_CACHE_LIMIT"),
    ]:
        with pytest.raises(BadBundle, match=cause):
            bundle.import_trusted(target, path, limit)
    assert not target.root.exists()


def test_any_damage_gives_a_refusal_or_the_same_store(tmp_path):
    dice, whole, refused = random.Random(0), FIXTURE.read_bytes(), 0
    for number in range(600):
        data = bytearray(whole[: dice.randrange(len(whole))] if number % 6 == 0 else whole)
        for _ in range(dice.randrange(1, 3) if data else 0):
            # The directory at the end has the most structure.
            at = dice.randrange(max(len(data) - dice.choice((400, len(data))), 0), len(data))
            data[at] = dice.randrange(256)
        (tmp_path / "b.zip").write_bytes(data)
        store = Store(tmp_path / str(number))
        try:
            bundle.import_trusted(store, tmp_path / "b.zip", LIMIT)
        except BadBundle:
            refused += 1
            assert not store.root.exists()
        else:
            assert stores.files(store.root) == CONTENTS
    assert 300 < refused < 600
