"""Runs one workflow plain and through Compile Model, in a real ComfyUI, and compares them."""

import argparse
import shutil
import sys
import tempfile
from pathlib import Path

import torch

from . import CHECKOUT
from .comfyui.server import JobFailed, Server
from .comfyui.workflows import COMPILE, error, text_to_image
from .seeded import models


def parse():
    parser = argparse.ArgumentParser(prog="python dev.py demo", description=__doc__)
    parser.add_argument("--checkpoint", type=Path, help="an SD1.5 or SDXL checkpoint file")
    parser.add_argument("--size", type=int, help="in pixels; 1024 suits SDXL")
    parser.add_argument("--steps", type=int)
    parser.add_argument("--prompt", default="a red fox in the snow, photograph")
    parser.add_argument("--out", type=Path, default=CHECKOUT / ".dev" / "demo")
    args = parser.parse_args()
    if args.checkpoint is not None and not args.checkpoint.is_file():
        parser.error(f"there is no file {args.checkpoint}")
    return args


def compare(server, args, in_earnest):
    settings = {
        "checkpoint": args.checkpoint and args.checkpoint.name,
        "width": args.size or (512 if in_earnest else 128),
        "height": args.size or (512 if in_earnest else 128),
        "steps": args.steps or (20 if in_earnest else 4),
        "prompt": args.prompt,
    }
    results = {}
    for name, nodes in (("plain", []), ("compiled", [COMPILE])):
        # The first run of each loads, or compiles. The last one makes the picture.
        for label in ("first run", "second run"):
            result = server.run(text_to_image(nodes=nodes, **settings))
            compiles = result.counted["compiles"]
            note = f"  ({compiles} compiled, once only)" if compiles else ""
            print(f"{name + ', ' + label:22}{result.seconds:8.2f} s{note}", flush=True)
        results[name] = server.run(text_to_image(nodes=nodes, decode=name, **settings))
    return results


def main():
    args = parse()
    folder, on_gpu = CHECKOUT / ".dev" / "models", torch.cuda.is_available()
    yours = {}
    if args.checkpoint is None:
        print("The built-in model has random weights, so its pictures are noise.")
        print("For real ones, pass --checkpoint FILE.")
        models.write(folder, "small_sd15")
    else:
        yours = {
            "yours": {"is_default": True, "checkpoints": str(args.checkpoint.absolute().parent)}
        }
    if not on_gpu:
        print("No NVIDIA GPU was found. On a CPU, expect the same picture and little gain.")

    flags, env = [] if on_gpu else ["--cpu"], {"WARMSTART_CACHE_DIR": args.out.absolute() / "store"}
    with (
        tempfile.TemporaryDirectory() as base,
        Server(base, folder, *flags, env=env, extra_paths=yours) as server,
    ):
        print(f"ComfyUI is running at http://127.0.0.1:{server.port}\n", flush=True)
        try:
            results = compare(server, args, in_earnest=on_gpu or args.checkpoint is not None)
        except JobFailed as failure:
            sys.exit(f"ComfyUI could not run the workflow: {str(failure).split('  File ')[0]}")
        difference = error(results["compiled"].latent, results["plain"].latent)
        print(f"\nRelative difference between the latents: {difference:.1e}")
        status = server.status()
        for report in status["models"]:
            print(f"{report['compiled_blocks']} of {report['blocks']} blocks ran compiled.")
        print(*status["messages"], sep="\n")
        args.out.mkdir(parents=True, exist_ok=True)
        for name, result in results.items():
            image = next(file for file in result.files if file.suffix == ".png")
            print(f"{name} image: {shutil.copy(image, args.out / f'{name}.png')}")


if __name__ == "__main__":
    main()
