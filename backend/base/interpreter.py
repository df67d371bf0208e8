"""How to start another process of this Python that sees the same packages."""

import sys


def this_python() -> list[str]:
    """ComfyUI's portable build runs with -s, which hides what the user has installed elsewhere."""
    return [sys.executable, *["-s"] * bool(sys.flags.no_user_site or sys.flags.isolated)]
