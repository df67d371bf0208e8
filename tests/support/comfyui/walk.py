"""A seeded random walk over what people change from job to job, held to eager's pictures."""

import itertools
import random
from collections import Counter
from dataclasses import dataclass, replace
from enum import Enum

from .scenarios import PATCHES, patch
from .workflows import COMPILE, error, lora, switch, text_to_image

_LINEAR = "small_lora_linear"  # it leaves the small weights alone, so its loads can be skipped
#: Each of these, and each patch, changes the picture by far more than fp16 rounds it.
LORAS = (
    (),
    ((_LINEAR, 1.0),),
    ((_LINEAR, -1.0),),
    ((_LINEAR, 0.5),),
    (("small_lora", 1.0),),
    (("small_lora_other", 1.0),),
    (("small_lora", -0.6), (_LINEAR, 1.0)),
)
#: Settings for `text_to_image`. With `nodes`, they come before Compile Model or after it.
PATCH_SETTINGS = {
    None: {},
    "controlnet": PATCHES["controlnet"].settings(1.0, "nodes"),
    "hook_lora": PATCHES["hook_lora"].settings(-1.0, "nodes"),
    "block_hook": PATCHES["block_hook"].settings(-2.0, "nodes"),
    "skip": {"nodes": [patch("skip")(0.5)]},
    "image_prompt": PATCHES["image_prompt"].settings(1.0, "nodes"),
    "override": PATCHES["override"].settings(2.0, "nodes"),
}
#: Each of these needs code of its own. With a batch of one, each would need a second compile.
_WITH_OWN_CODE = ("controlnet", "image_prompt", "override")
_FULL_LOAD = "Model BaseModel prepared for dynamic VRAM"  # in ComfyUI's log


class Event(Enum):
    """What else happens to one job."""

    NOTHING = "nothing"
    FREE = "free"  # all models are unloaded before it
    CANCEL = "cancel"
    EVICT = "evict"  # its weights leave VRAM between two steps, and may come back
    STREAM = "stream"  # most of them stay away
    STOCK = "stock"  # it goes without our nodes


@dataclass(frozen=True)
class Picture:
    """All that decides a job's result."""

    size: tuple[int, int]
    steps: int
    tokens: int  # of the negative prompt
    model: str = "small_sd15"
    batch: int = 1
    cfg: float = 5.0
    #: A word, and how many times as long as the negative one. At 5 they cannot share a batch.
    prompt: tuple[str, int] = ("fox", 1)
    loras: tuple[tuple[str, float], ...] = ()
    patch: str | None = None


@dataclass(frozen=True)
class Job:
    picture: Picture
    switch: bool = True  # Switch LoRA, not Load LoRA
    compile_first: bool = False  # Compile Model comes before the LoRAs and patches
    event: Event = Event.NOTHING
    event_step: int = 0


@dataclass(frozen=True)
class Scale:
    """What a device can afford, and how far its rounding may take a latent from eager's."""

    sizes: tuple[tuple[int, int], ...]
    steps: tuple[int, ...]
    tokens: int
    tolerance: float
    patches: tuple[str | None, ...] = tuple(PATCH_SETTINGS)

    @property
    def first_picture(self):
        return Picture(self.sizes[0], self.steps[0], self.tokens)


ON_CPU = Scale(((32, 32), (48, 32), (24, 56)), steps=(2, 3), tokens=7, tolerance=1e-4)
# For a hook LoRA, dynamic VRAM loads a second model that stays in its file's fp16. A CPU's is fp32.
ON_SIMULATED_GPU = replace(ON_CPU, patches=tuple(it for it in ON_CPU.patches if it != "hook_lora"))
# A run of up to four steps gets a graph only when its shape comes back.
ON_GPU = Scale(((256, 256), (128, 200), (320, 192)), steps=(4, 5), tokens=77, tolerance=2e-2)


def _deck(dice, cards):
    """Deals each card once before any comes again, so that a short walk meets them all."""
    while True:
        yield from dice.sample(cards, len(cards))


def random_jobs(seed, length, scale):
    """`length` jobs that finish, and some that are cancelled. Each changes up to two things."""
    dice = random.Random(seed)
    choices = {
        "size": scale.sizes,
        "steps": scale.steps,
        "model": ("small_sd15", "small_sd15_other"),
        "batch": (1, 2, 3),
        "cfg": (1.0, 2.5, 5.0),
        "prompt": (("fox", 1), ("hen", 1), ("fox", 2), ("owl", 5)),
        "loras": LORAS,
    }
    decks = {name: _deck(dice, values) for name, values in choices.items()}
    # Most jobs keep their shape and have no patch, since only then is a step replayed.
    anything, only_loras = _deck(dice, [*choices]), itertools.repeat("loras")
    moves = _deck(dice, [*[(anything, anything)] * 3, *[(only_loras,)] * 3, ()])
    patches = _deck(dice, [*scale.patches, *[None] * 11])
    events = _deck(dice, [*Event, *[Event.NOTHING] * 12])
    picture, jobs = scale.first_picture, []
    while sum(job.event is not Event.CANCEL for job in jobs) < length:
        changed = [next(names) for names in next(moves)]
        picture = replace(picture, **{name: next(decks[name]) for name in changed})
        wiring = dice.random() < 0.8, dice.random() < 0.3
        event = next(events), dice.randrange(picture.steps)
        jobs.append(Job(patched(picture, next(patches)), *wiring, *event))
    return jobs


def patched(picture, name):
    return replace(picture, patch=name, batch=max(picture.batch, 1 + (name in _WITH_OWN_CODE)))


def jobs_that_compile(scale):
    """One for each compile that a walk needs."""
    picture = replace(scale.first_picture, steps=1)
    others = (patched(picture, name) for name in (None, *_WITH_OWN_CODE))
    return [Job(it) for it in (replace(picture, cfg=1.0), *others)]


def workflow(job):
    picture, ours = job.picture, job.event is not Event.STOCK
    settings = PATCH_SETTINGS[picture.patch]
    nodes = [(switch if ours and job.switch else lora)(*entry) for entry in picture.loras]
    nodes += settings.get("nodes", ())
    if ours:
        nodes.insert(0 if job.compile_first else len(nodes), COMPILE)
    if job.event in (Event.CANCEL, Event.EVICT, Event.STREAM):
        nodes.append(("Disturb", {"kind": job.event.value, "step": job.event_step}))

    def edit(graph, inputs):
        for side, (word, length) in (("positive", picture.prompt), ("negative", ("blur", 1))):
            text = f"{word} " * (length * picture.tokens - 2)
            inputs[side] = graph.add("SeededConditioning", text=text, width=768, pooled=768)
        if "edit" in settings:
            settings["edit"](graph, inputs)

    width, height = picture.size
    return text_to_image(
        picture.model, nodes, width=width, height=height, batch=picture.batch, cfg=picture.cfg,
        steps=picture.steps, edit=edit,
    )  # fmt: skip


def eager_latents(server, pictures):
    """They are made in one go. Between our jobs they would force a full load upon each."""
    stock = {picture: Job(picture, event=Event.STOCK) for picture in pictures}
    queued = {picture: server.queue(workflow(job)) for picture, job in stock.items()}
    return {picture: server.latent_of(job) for picture, job in queued.items()}


def walk(server, seed, length, scale):
    """Returns the sums of the finished jobs' counters, and dynamic VRAM's `full_loads`."""
    jobs, counted = random_jobs(seed, length, scale), Counter()
    expected = eager_latents(server, (job.picture for job in jobs if job.event is not Event.CANCEL))
    loads_before = server.log().count(_FULL_LOAD)
    for number, job in enumerate(jobs):
        try:
            counted.update(_run(server, job, expected.get(job.picture), scale.tolerance))
        except Exception as failure:
            way = "\n".join(f"{n}: {it}" for n, it in enumerate(jobs[: number + 1]))
            raise AssertionError(
                f"The walk with seed {seed} failed at its job {number}: {failure}\n"
                f"Messages: {server.status()['messages']}\n{way}"
            ) from failure
    counted["full_loads"] = server.log().count(_FULL_LOAD) - loads_before
    return counted


def _run(server, job, expected, tolerance):
    if job.event is Event.FREE:
        server.free()
    if job.event is Event.CANCEL:
        _, events = server.history(server.queue(workflow(job)))
        assert "execution_interrupted" in events, f"it was not cancelled: {events}"
        return {}
    result = server.run(workflow(job))
    distance, counted = error(result.latent, expected), result.counted
    assert distance < tolerance, f"its latent is {distance:.2g} from eager's"
    assert counted["eager_calls"] == 0, f"blocks ran uncompiled: {counted}"
    assert (counted["compiled_calls"] == 0) == (job.event is Event.STOCK), f"counters: {counted}"
    return counted
