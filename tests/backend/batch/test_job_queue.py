import itertools
import random

import pytest

from warmstart.batch.graph.inputs import Input
from warmstart.batch.job_queue import JobQueue, ordered
from warmstart.batch.jobs import Job


def target(name, kind, *makes, at_source=False):
    return Input("1", name, kind, None, (), frozenset(makes), at_source)


SEED, TEXT = target("seed", "INT", "LATENT"), target("text", "STRING", "CONDITIONING")
LORA, CFG = target("lora_name", "COMBO", "MODEL", "CLIP"), target("cfg", "FLOAT", "LATENT")
CHECKPOINT = target("ckpt_name", "COMBO", "MODEL", "CLIP", "VAE", at_source=True)


def jobs_of(targets, rows):
    return [Job(n, n, dict(zip(targets, row, strict=True)), "") for n, row in enumerate(rows)]


@pytest.fixture
def shuffled():
    """Two checkpoints, three LoRAs, two prompts and four seeds."""
    grid = list(itertools.product(range(4), "pq", "xyz", "AB"))
    random.Random(0).shuffle(grid)
    return jobs_of((SEED, TEXT, LORA, CHECKPOINT), grid)


def loads(jobs, target):
    return len(list(itertools.groupby(job.values[target] for job in jobs)))


def test_each_checkpoint_lora_and_prompt_is_loaded_as_seldom_as_can_be(shuffled):
    assert loads(shuffled, CHECKPOINT) > 20
    assert [loads(ordered(shuffled), target) for target in (CHECKPOINT, LORA, TEXT)] == [2, 6, 12]


def test_two_workers_take_a_checkpoint_each(shuffled):
    queue, taken = JobQueue(shuffled, 2), {"a": [], "b": []}
    for worker in "ab" * 24:
        taken[worker].append(queue.take(worker))
    assert [loads(jobs, CHECKPOINT) for jobs in taken.values()] == [1, 1]
    assert [loads(jobs, LORA) for jobs in taken.values()] == [3, 3]


def test_the_last_jobs_are_not_queued_behind_others(shuffled):
    queue = JobQueue(shuffled[:2], 2)
    assert queue.take("a") and queue.take_ahead("a") is None and queue.take("b")


def test_all_wait_until_a_first_job_has_succeeded(shuffled):
    queue = JobQueue(shuffled, 2, share_code=True)
    queue.give_back(queue.take("a"))
    for succeeded in (False, True):
        pilot = queue.take("a")
        assert queue.take_ahead("a") is queue.take_ahead("b") is None
        queue.end(pilot, succeeded=succeeded)
    assert queue.take_ahead("a") and queue.take_ahead("b")


def test_only_jobs_of_a_pilots_kind_wait_for_it():
    queue = JobQueue(jobs_of([CFG], [[1], [4], [1.0], [7]]), 1, share_code=True)
    queue.end(queue.take("a"))
    guided, unguided = queue.take("a"), queue.take_ahead("a")
    assert (guided.values[CFG], unguided.values[CFG], queue.take_ahead("a")) == (4, 1, None)
    queue.end(guided)
    assert queue.take_ahead("a").values[CFG] == 7


@pytest.mark.parametrize("share_code", [False, True])
@pytest.mark.parametrize("seed", range(10))
def test_every_job_ends_once_whoever_is_slow_or_lost(shuffled, seed, share_code):
    chance, queue, ended = random.Random(seed), JobQueue(shuffled, 5, share_code=share_code), []
    while not queue.finished:
        worker = min(chance.randrange(5), chance.randrange(5))
        for job in filter(None, [queue.take(worker), queue.take_ahead(worker)]):
            if chance.random() < 0.2:
                queue.give_back(job)
            else:
                queue.end(job, succeeded=chance.random() < 0.8)
                ended.append(job)
    assert sorted(ended, key=lambda job: job.number) == shuffled
    assert queue.take(0) is None
