"""VAE Speedup in the tests' own process. Import ComfyUI first."""

from plugin.nodes.attach import vae as adapter
from warmstart.base.options import Options


def fast(vae, measure=False):
    return adapter.attach(vae, Options(), None, measure=measure)


def counters(engine):
    return engine.status.snapshot()["counters"]
