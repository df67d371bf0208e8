"""Workflows that decode or encode seeded noise, with VAE Speedup or without."""

import itertools

from .workflows import Workflow, error

_fresh = itertools.count()
TILES = {"tile_size": 64, "overlap": 0, "temporal_size": 64, "temporal_overlap": 8}


def job(
    name, node, shape, *, fast=True, measure=False, save=True, padding=None, flat=False, **inputs
):
    """`shape` is that of the node's latent or image. The result is saved as a latent."""
    graph = Workflow()
    if name.endswith("_vae"):
        vae = graph.add("VAELoader", vae_name=f"{name}.safetensors")
    else:
        vae = [graph.add("CheckpointLoaderSimple", ckpt_name=f"{name}.safetensors")[0], 2]
    if padding:
        vae = graph.add("PadVae", vae=vae, mode=padding)
    if fast:
        vae = graph.add("WarmstartVaeSpeedup", vae=vae, measure=measure)
    noise = {"shape": " ".join(map(str, shape)), "seed": 1}
    if "Decode" in node:
        latent = graph.add(
            "Uncached", latent=graph.add("SeededLatent", **noise), number=next(_fresh)
        )
        image = graph.add(node, vae=vae, samples=latent, **inputs)
        result = graph.add("ImageAsLatent", image=image)
    else:
        image = graph.add("SeededImage", flat=flat, **noise)
        image = graph.add("UncachedImage", image=image, number=next(_fresh))
        if "Inpaint" in node:
            mask = graph.add("ImageToMask", image=image, channel="red")
            inputs = {"mask": mask, "grow_mask_by": 1}
        result = graph.add(node, vae=vae, pixels=image, **inputs)
    if save:
        graph.add("SaveLatent", samples=result, filename_prefix="vae")
    else:
        graph.add("Nothing", image=result)
    return graph


def compare(server, tolerance, *args, **settings):
    """Ours goes first, so that it is the one to load the weights."""
    ours, plain = (server.run(job(*args, fast=fast, **settings)) for fast in (True, False))
    assert ours.latent.shape == plain.latent.shape
    assert error(ours.latent, plain.latent) < tolerance
    assert ours.counted["eager_calls"] == 0 < ours.counted["vae_calls"], server.status()["messages"]
    assert ours.counted["compiles"] == plain.counted["vae_calls"] == 0
    return ours
