"""The `warmstart` command from a plain checkout: `python custom_nodes/warmstart doctor`."""

import os
import sys
from pathlib import Path

if __name__ == "__main__":
    # Not resolved: a checkout that is linked into custom_nodes/ belongs to that ComfyUI.
    checkout = Path(os.path.abspath(__file__)).parent
    if __package__:  # `python -m warmstart` in custom_nodes/ has given the checkout that name
        del sys.modules[__package__]
        sys.path.insert(0, str(checkout))
    import nodes  # noqa: F401  (it loads backend/ as `warmstart`, and nothing of ComfyUI)
    from warmstart.cli import main

    sys.exit(main(checkout=checkout))
