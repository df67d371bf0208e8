"""Which Triton goes with which torch. Nothing here imports either."""

import re
import sys

PACKAGE = "triton-windows" if sys.platform == "win32" else "triton"
# For torch's Windows builds, which do not name one.
_FOR_TORCH = {
    "2.11": "3.6", "2.12": "3.7", "2.13": "3.7", "2.14": "3.8", "2.15": "3.9", "2.16": "3.9",
}  # fmt: skip


def wanted(torch_version: str, torch_requires: list[str]) -> str | None:
    """The minor release that this torch is built for, if that is known."""
    for requirement in torch_requires:
        if named := re.match(r"triton\s*[=~]=\s*(\d+\.\d+)", requirement):
            return named[1]
    return _FOR_TORCH.get(".".join(torch_version.split(".")[:2]))
