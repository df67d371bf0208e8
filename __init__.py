"""ComfyUI's entry to Warmstart."""

from pathlib import Path
from typing import Any

WEB_DIRECTORY = "web"


async def comfy_entrypoint() -> Any:
    # Imported late, because tools such as pytest import this file without ComfyUI.
    from .nodes.comfyui import static_files
    from .nodes.extension import WarmstartExtension

    static_files.register(Path(__file__).parent)
    return WarmstartExtension()
