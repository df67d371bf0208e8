"""From an empty store to a bundle on a fresh machine, with ComfyUI's default flags."""

import os
import time
from pathlib import Path

import psutil
import pytest
import torch

from support import card, stores
from support.comfyui.server import Server
from support.comfyui.workflows import COMPILE, error, text_to_image
from warmstart.store import bundle, prune
from warmstart.store.store import Store

pytestmark = pytest.mark.gpu


def job(*nodes):
    return text_to_image(nodes=nodes, width=256, height=256, steps=5)


def sample(server, *nodes):
    return server.run(job(*nodes))


def start(base, models, **env):
    caches = {"TRITON_CACHE_DIR": base / "triton", "TORCHINDUCTOR_CACHE_DIR": base / "inductor"}
    env |= {"WARMSTART_WHEN": "", "WARMSTART_CACHE_DIR": base / "store", **caches}
    return Server(base, models, env=env)


def test_full_card_that_is_never_idle_gets_compiled_and_its_bundle_needs_no_build(
    model_folder, tmp_path
):
    with start(tmp_path / "a", model_folder) as server:
        plain = sample(server).latent
        with card.all_held_but(768 * card.MIB):
            first = sample(server, COMPILE)
            assert error(first.latent, plain) < 1e-2
            assert first.counted["compiled_calls"] == first.counted["kernel_calls"] == 0
            jobs, deadline = [server.queue(job(COMPILE)) for _ in range(2)], time.monotonic() + 180
            while server.status()["compiling"]:
                assert time.monotonic() < deadline, server.status()
                jobs.append(server.queue(job(COMPILE)))
                assert error(server.latent_of(jobs.pop(0)), plain) < 1e-2
                assert card.used_by(server) == card.used_by(server, children=False)
            compiled = sample(server, COMPILE)
            assert error(compiled.latent, plain) < 1e-2
            assert compiled.counted["compiled_calls"] > 0 == compiled.counted["eager_calls"]
            assert "no other process" not in server.log()
        kernel_calls = compiled.counted["kernel_calls"]  # a replayed step counts none
        for _ in range(2):  # the first orders the timings
            kernel_calls += sample(server, COMPILE).counted["kernel_calls"]
            server.wait_until(lambda: not server.status()["compiling"], "the timings", 180)
        server.wait_until(lambda: not psutil.Process(server.process.pid).children(), "exits", 30)
        source = Store(tmp_path / "a" / "store")
        built = sorted(source.kernel_folder.iterdir())
        second = sample(server, COMPILE)
        assert error(second.latent, plain) < 1e-2
        assert second.counted["replays"] > 0 == second.counted["eager_calls"], server.status()
        assert kernel_calls > 0 and sorted(source.kernel_folder.iterdir()) == built

    target = Store(tmp_path / "b" / "store")
    bundle.export(source, tmp_path / "b.zip", [item.id for item in prune.listing(source)])
    bundle.import_trusted(target, tmp_path / "b.zip", 2**30)
    for place in map(os.fsencode, (tmp_path / "a", Path(torch.__file__).parents[1])):
        assert not [name for name, data in stores.files(target.root).items() if place in data]
    with start(tmp_path / "b", model_folder, CC="false") as server:  # any build would fail
        result = sample(
            server, ("WarmstartLoadCompiledCache", {"cache": "auto", "on_miss": "stop"})
        )
        assert result.counted["kernel_calls"] > 0 == result.counted["eager_calls"], server.status()
        assert len(list(target.kernel_folder.iterdir())) == len(built)
        assert error(result.latent, plain) < 1e-2
