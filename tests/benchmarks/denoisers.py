"""Which of diffusers' transformers and UNets compile. Each is built tiny, and compared with eager.

    python dev.py benchmark denoisers [--inductor all] [--out results.json] [CLASS ...]

It runs on the CPU. Tracing, guards and the first call's check are always the real ones, but only
the classes after `--inductor` go through Inductor, which takes half a minute for each.
"""

import argparse
import json
import logging
import tempfile
from pathlib import Path

import diffusers
import pytest
import torch

import support


def _outcome(name, folder, queue, *, with_inductor):
    from support.denoiser_sweep import outcome
    from support.simulated import interpreted
    from warmstart.diffusers import process
    from warmstart.runtime.engine import Engine

    with pytest.MonkeyPatch.context() as patch:
        engine = Engine(folder, queue) if with_inductor else interpreted.engine(folder, patch)
        patch.setattr(process, "_make_engine", lambda: engine)
        return outcome(name) | {"inductor": with_inductor}


def main():
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("classes", nargs="*", help="only these; other rows of --out stay")
    parser.add_argument("--inductor", nargs="*", default=[], metavar="CLASS", help="or all")
    parser.add_argument("--out", type=Path, default=Path(".dev/denoisers.json"))
    args = parser.parse_args()
    support.load_plugin()
    from support.seeded.denoisers import classes
    from warmstart.compiler.queue import CompileQueue

    logging.getLogger("warmstart").setLevel(logging.ERROR)
    results = json.loads(args.out.read_bytes()) if args.classes and args.out.exists() else {}
    results["machine"] = {"gpu": "CPU", "torch": torch.__version__}
    results["machine"]["diffusers"] = diffusers.__version__
    args.out.parent.mkdir(parents=True, exist_ok=True)
    queue = CompileQueue(linger=20)
    for name in args.classes or classes():
        with tempfile.TemporaryDirectory() as folder:
            real = not {name, "all"}.isdisjoint(args.inductor)
            results[name] = _outcome(name, Path(folder), queue, with_inductor=real)
        print(name, results[name], flush=True)
        args.out.write_text(json.dumps(results, indent=1) + "\n")


if __name__ == "__main__":
    main()
