"""What the workers of a batch pass to each other, and what the user's store keeps of it."""

import pytest

from support import stores
from warmstart.batch.client import Lost
from warmstart.batch.ray.sharing import SharedStore, WorkerStore
from warmstart.store import prune
from warmstart.store.store import Store

QUESTION = {"attention": "a"}


@pytest.fixture
def users(tmp_path):
    stores.save(store := Store(tmp_path / "user"), 9)  # packing gives this one another id
    return store


@pytest.fixture
def shared(users):
    return SharedStore(users, pytest.fail)


@pytest.fixture
def workers(tmp_path, shared):
    return [WorkerStore(name, tmp_path / name, shared.additions) for name in "ab"]


def test_what_one_worker_makes_reaches_the_other_and_the_user_once(users, shared, workers):
    a, b = workers
    assert a.unshared(last=True) is None
    made = stores.add(a.store, 0)
    a.store.save_choice(QUESTION, "cudnn", {})
    shared.add(a.unshared(), received=1)
    b.receive(shared.additions[1:])
    for store in (b.store, users):
        assert store.entry(made).read_code() and store.choice(QUESTION) == "cudnn"
        assert len(prune.entries(store)) == 2
    assert a.unshared() is b.unshared() is None


@pytest.mark.parametrize("delivered", [False, True])
@pytest.mark.parametrize(
    "make",
    [
        lambda store, way: store.save_choice(QUESTION, way, {}),
        lambda store, way: stores.save(store, 0, way.encode(), digests=True),
    ],
    ids=["choice", "region"],
)
def test_of_two_workers_that_made_a_thing_at_once_the_second_restarts_with_the_firsts(
    shared, workers, make, delivered
):
    a, b = workers
    make(a.store, "flash")
    make(b.store, "cudnn")
    shared.add(a.unshared(), received=1)
    if delivered:  # with the job that was queued behind
        b.receive(shared.additions[1:])
    with pytest.raises(Lost, match="made the same code first"):
        shared.add(b.unshared(), received=1)
    restarted = WorkerStore("b", b.store.root, shared.additions)
    assert stores.files(restarted.store.root) == stores.files(a.store.root)


def test_other_things_equal_things_and_further_variants_all_count(shared, workers):
    a, b = workers
    for number, worker in enumerate(workers):
        stores.add(worker.store, number)
        worker.store.save_choice(QUESTION, "flash", {"flash": number})
        shared.add(worker.unshared(), received=1)
    stores.add(a.store, 0, size=10)  # in the job that was queued behind its first
    shared.add(a.unshared(), received=1)
    b.receive(shared.additions[1:])
    stores.add(b.store, 0, size=20)
    shared.add(b.unshared(), received=4)
    assert len(prune.entries(b.store)) == 5


def test_kernels_alone_are_kept_at_the_end(users, shared, workers):
    kernel = stores.add_kernel(workers[0].store, 0)
    assert workers[0].unshared() is None
    shared.keep(workers[0].unshared(last=True))
    assert [item.id for item in prune.kernel_files(users)] == [kernel]


def test_workers_share_although_the_users_store_cannot_be_written(tmp_path):
    shared = SharedStore(Store(tmp_path / "file" / "store"), (said := []).append)
    (tmp_path / "file").touch()
    worker = WorkerStore("a", tmp_path / "a", shared.additions)
    for number in range(2):
        stores.add(worker.store, number)
        shared.add(worker.unshared(), received=1)
    assert len(prune.entries(WorkerStore("b", tmp_path / "b", shared.additions).store)) == 2
    assert len(said) == 1 and "cannot be saved" in said[0]
