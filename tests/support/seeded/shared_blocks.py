"""Writes a full-size model in seconds: all its blocks have the same bytes in the file.

Only ComfyUI's reader under dynamic VRAM accepts that. In pinned RAM and in VRAM each block has its
own copy as usual, so the time of a job that finds the model loaded is that of a real file.
"""

import json
import os
import re
import struct
from pathlib import Path

import torch

from . import models

_ALIGNMENT = 64


def write(path: Path, name: str, pack=lambda key, tensor: {key: tensor}) -> None:
    """One file of `models.FILES`, unless it is there. `pack` is as for `models.write`."""
    if path.exists():
        return
    (shapes, make), header, firsts, pieces, size = models.seeded(name), {}, {}, {}, 0
    for key, shape in shapes.items():
        layer = key.rpartition(".")[0]
        first, entries = firsts.setdefault(
            (re.sub(r"\.\d+\.", ".", key, count=1), shape), (layer, {})
        )
        for stored, values in () if entries else pack(key, make(key)).items():
            code, place = models._CODES[values.dtype], [size, size + values.nbytes]
            entries[stored] = dict(dtype=code, shape=values.shape, data_offsets=place)
            pieces[size] = values.flatten().view(torch.uint8).cpu().numpy()
            size += values.nbytes + -values.nbytes % _ALIGNMENT
        header |= {stored.replace(first, layer, 1): entry for stored, entry in entries.items()}
    text = json.dumps(header).encode()
    text += b" " * (-(8 + len(text)) % _ALIGNMENT)
    path.parent.mkdir(parents=True, exist_ok=True)
    with (draft := path.with_suffix(f".{os.getpid()}.part")).open("wb") as file:
        file.write(struct.pack("<Q", len(text)) + text)
        for start, piece in pieces.items():
            file.seek(8 + len(text) + start)
            file.write(piece.data)
    draft.replace(path)
