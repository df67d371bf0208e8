import itertools
import random

import pytest

from support.workflows import lora, text_to_image
from warmstart.batch import jobs
from warmstart.batch.schedule import Schedule, ordered
from warmstart.batch.tables import Row
from warmstart.batch.workflow import Workflow


@pytest.fixture
def shuffled(node_types):
    """Two checkpoints, three LoRAs, two prompts and four seeds."""
    grid = list(itertools.product(range(4), "pq", "xyz", "AB"))
    random.Random(0).shuffle(grid)
    rows = [
        Row(1, dict(zip(("seed", "prompt", "lora", "checkpoint"), c, strict=True))) for c in grid
    ]
    return jobs.make(Workflow(text_to_image(nodes=[lora()]), node_types), rows, [])


def loads(made, *names):
    values = ([v for target, v in job.values.items() if target.name in names] for job in made)
    return len(list(itertools.groupby(values)))


def test_each_checkpoint_lora_and_prompt_is_loaded_as_seldom_as_can_be(shuffled):
    made = ordered(shuffled)
    assert loads(shuffled, "ckpt_name") > 20
    assert [loads(made, name) for name in ("ckpt_name", "lora_name", "text")] == [2, 6, 12]


def test_two_workers_take_a_checkpoint_each(shuffled):
    schedule, taken = Schedule(shuffled, 2), {"a": [], "b": []}
    for worker in "ab" * 24:
        taken[worker].append(schedule.take(worker))
    assert [loads(made, "ckpt_name") for made in taken.values()] == [1, 1]
    assert [loads(made, "lora_name") for made in taken.values()] == [3, 3]


def test_the_last_jobs_are_not_queued_behind_others(shuffled):
    schedule = Schedule(shuffled[:2], 2)
    assert schedule.take("a") and schedule.take_ahead("a") is None and schedule.take("b")


@pytest.mark.parametrize("seed", range(10))
def test_every_job_is_settled_once_whoever_is_slow_or_lost(shuffled, seed):
    chance, schedule, settled = random.Random(seed), Schedule(shuffled, 5), []
    while not schedule.finished:
        worker = min(chance.randrange(5), chance.randrange(5))
        for job in filter(None, [schedule.take(worker), schedule.take_ahead(worker)]):
            if chance.random() < 0.2:
                schedule.give_back(job)
            else:
                schedule.settle()
                settled.append(job)
    assert sorted(settled, key=lambda job: job.number) == shuffled
    assert schedule.take(0) is None
