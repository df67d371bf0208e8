"""The error of sparse attention and of 8-bit layers in a trained transformer. A CPU will do.

facebook/dinov2-small looks at a photograph. A layer's error is on the exact run's input to it, and
that of the features is at the model's end, with all its layers changed. Both are relative norms.
"""

# ruff: noqa: E402
import argparse
import json
from collections import defaultdict
from contextlib import ExitStack
from functools import partial
from pathlib import Path
from statistics import mean

import numpy as np
import torch
from PIL import Image, ImageOps
from transformers import AutoModel

import support

support.load_plugin()

from support.comfyui.workflows import error
from warmstart import kernels
from warmstart.approximate.attention import run
from warmstart.approximate.attention.sparse import SparseAttention
from warmstart.kernels.quantised import rounding
from warmstart.ops.attention import redirected
from warmstart.torchutil.attention_kernels import by_default
from warmstart.weights import narrowing
from warmstart.weights.formats import Int8

MODEL, PATCH = "facebook/dinov2-small", 14
PICTURE = Path("/usr/share/backgrounds/mate/nature/Garden.jpg")  # of Debian's mate-backgrounds


class Unsorted(SparseAttention):
    def _order(self, k):
        return torch.arange(k.shape[1]).expand(len(k), -1)


def sparse(kind, level, call):
    """The class token comes first, and stays dense as a prompt would."""
    return kind(kernels.references(), run.LEVELS[level].share, range(1, call.q.shape[2])).run(call)


def narrowed(precision, layer, x):
    return narrowing.narrowed([layer.weight], [0], precision)[0].linear(x, layer.bias)


def unrotated(layer, x):
    rows = rounding.int8_rows(rounding.Rows(layer.weight), 0)
    return Int8(layer.weight.shape, x.dtype, *rows, 0, True).linear(x, layer.bias)


ATTENTION = {f"sparse, {level}": partial(sparse, SparseAttention, level) for level in run.LEVELS}
ATTENTION["sparse, strong, tokens not sorted"] = partial(sparse, Unsorted, "strong")
LINEAR = {name: partial(narrowed, name) for name in ("int8", "fp8")}
LINEAR["int8, rows not rotated"] = unrotated


def features(model, pixels, attend=lambda call: None, linear=lambda layer, x, exact: None):
    with ExitStack() as stack, redirected(attend):
        for layer in model.encoder.modules():
            if isinstance(layer, torch.nn.Linear):
                hook = layer.register_forward_hook(lambda it, x, y: linear(it, x[0], y))
                stack.callback(hook.remove)
        return model(pixels).last_hidden_state


def errors(model, pixels, names):
    layers = defaultdict(list)

    def attend(call):
        exact = by_default(*call)
        for name in ATTENTION.keys() & names:
            layers[name].append(error(ATTENTION[name](call), exact))
        return exact

    def linear(layer, x, exact):
        for name in LINEAR.keys() & names:
            layers[name].append(error(LINEAR[name](layer, x), exact))

    exact = features(model, pixels, attend, linear)
    for name in names:
        if name in ATTENTION:
            changed = features(model, pixels, attend=ATTENTION[name])
        else:
            changed = features(model, pixels, linear=lambda it, x, _, n=name: LINEAR[n](it, x))
        each = {"mean_layer": mean(layers[name]), "worst_layer": max(layers[name])}
        yield {"way": name, **each, "features": error(changed, exact)}


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--picture", type=Path, default=PICTURE)
    parser.add_argument("--patches", type=int, nargs=2, default=[112, 74], help="across and down")
    parser.add_argument("--only", default="", help="the ways whose names contain this")
    parser.add_argument("--out", type=Path)
    args = parser.parse_args()
    if not args.picture.is_file():
        parser.error(f"{args.picture} is missing. Install mate-backgrounds, or give --picture.")
    size = [count * PATCH for count in args.patches]
    values = np.array(ImageOps.fit(Image.open(args.picture).convert("RGB"), size)) / 255
    values = (values - [0.485, 0.456, 0.406]) / [0.229, 0.224, 0.225]  # as in its training
    pixels = torch.tensor(values, dtype=torch.float32).permute(2, 0, 1)[None]
    model = AutoModel.from_pretrained(MODEL, attn_implementation="sdpa").eval()
    machine = {"gpu": "CPU", "torch": torch.__version__}
    result = {
        "machine": machine,
        "model": MODEL,
        "picture": args.picture.name,
        "size": size,
        "rows": [],
    }
    with torch.no_grad():
        for row in errors(model, pixels, [it for it in ATTENTION | LINEAR if args.only in it]):
            print(
                "{way}: {mean_layer:.2%}, at worst {worst_layer:.2%}; {features:.2%}".format(**row)
            )
            result["rows"].append(row)
            if args.out:
                args.out.write_text(json.dumps(result, indent=1))


if __name__ == "__main__":
    main()
