"""The `warmstart` command from a plain checkout: `python custom_nodes/warmstart doctor`."""

import os
import sys
from pathlib import Path

if __name__ == "__main__":
    import nodes  # noqa: F401  (it loads backend/ as `warmstart`, and nothing of ComfyUI)
    from warmstart.cli import main

    # Not resolved: a checkout that is linked into custom_nodes/ belongs to that ComfyUI.
    sys.exit(main(checkout=Path(os.path.abspath(__file__)).parent))
