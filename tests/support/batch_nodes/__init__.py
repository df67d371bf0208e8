"""A node pack for the tests of batches. It holds jobs up, and makes them go wrong."""

import itertools
import os
import time
from pathlib import Path


class Hold:
    """Leaves `<step>-<process id>` in a folder, and then does what the step says.

    With `wait`, a process's first two jobs are `wait1` and `wait2`, and each waits for a file.
    """

    INPUT_TYPES = classmethod(
        lambda _: {
            "required": {"latent": ("LATENT",), "folder": ("STRING", {}), "step": ("STRING", {})}
        }
    )
    RETURN_TYPES, FUNCTION = ("LATENT",), "run"
    IS_CHANGED = classmethod(lambda _, step, **__: time.time() if step == "wait" else step)
    _jobs = itertools.count(1)

    def run(self, latent, folder, step):
        step += str(next(self._jobs)) if step == "wait" else ""
        again = any(Path(folder).glob(f"{step}-*"))
        Path(folder, f"{step}-{os.getpid()}").touch()
        if step == "crash":
            if again:
                raise RuntimeError("CUDA error: an illegal memory access was encountered")
            os._exit(3)
        while step in ("wait1", "wait2") and not Path(folder, f"{step}.go").exists():
            time.sleep(0.02)
        return (latent,)


class Sleep:
    INPUT_TYPES = classmethod(
        lambda _: {"required": {"image": ("IMAGE",), "seconds": ("FLOAT", {"min": 0})}}
    )
    RETURN_TYPES, FUNCTION = ("IMAGE",), "run"

    def run(self, image, seconds):
        time.sleep(seconds)
        return (image,)


NODE_CLASS_MAPPINGS = {"Hold": Hold, "Sleep": Sleep}
