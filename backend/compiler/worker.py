"""The compile process. It is given graphs, never weights, and ends when its input closes.

Run as a script, so that it finds `warmstart` beside itself whatever the checkout is called.
Its argument is a folder. For each `task.json` there, `region.bin` and then `result.json` appear.
"""

import importlib.util
import json
import os
import signal
import sys
import threading
import time
from contextlib import suppress
from pathlib import Path
from typing import Any


def main() -> None:
    folder = Path(sys.argv[1])
    _end_with_parent()
    _import_engine()
    from warmstart.base.errors import is_out_of_memory, summary
    from warmstart.compiler import inductor

    winners = inductor.record_tuning()
    while True:
        while not (folder / "task.json").exists():
            time.sleep(0.02)
        task = json.loads((folder / "task.json").read_bytes())
        (folder / "task.json").unlink()
        result: dict[str, object]
        try:
            result = {"guards": _do(task, folder / "region.bin", winners)}
        except Exception as error:
            cause = getattr(error, "inner_exception", error)
            result = {"error": summary(cause), "out_of_memory": is_out_of_memory(cause)}
        (folder / "result.tmp").write_text(json.dumps(result), encoding="utf-8")
        (folder / "result.tmp").replace(folder / "result.json")


def _do(task: dict[str, Any], target: Path, winners: dict[str, str]) -> str:
    import torch

    from warmstart.compiler import inductor, kernel_builds
    from warmstart.torchutil import devices

    device, kernel_folder = torch.device(task["device"]), Path(task["kernel_folder"])
    devices.select(device)
    kernel_builds.start_triton(device, kernel_folder)
    if "norms" in task:
        kernel_builds.build(device, kernel_folder, getattr(torch, task["dtype"]), task["norms"])
        return ""
    return str(inductor.build(task, target, winners))


def _end_with_parent() -> None:
    """Nothing is ever written to standard input. It closes however the parent ends."""
    # A private descriptor: on Windows a pending read of standard input stalls imports of DLLs.
    lifeline = os.dup(0)
    os.dup2(os.open(os.devnull, os.O_RDONLY), 0)
    if sys.platform != "win32":
        os.setpgid(0, 0)  # the compilers that it starts join its group
    if sys.platform == "linux":
        import fcntl

        with suppress(OSError):  # the kernel then ends the group, even if Python is stuck
            fcntl.fcntl(lifeline, fcntl.F_SETOWN, -os.getpid())
            fcntl.fcntl(lifeline, fcntl.F_SETSIG, signal.SIGKILL)
            fcntl.fcntl(lifeline, fcntl.F_SETFL, os.O_ASYNC)

    def wait() -> None:
        os.read(lifeline, 1)
        if sys.platform != "win32":
            os.killpg(0, signal.SIGKILL)
        os._exit(0)

    threading.Thread(target=wait, daemon=True).start()


def _import_engine() -> None:
    sys.path[:] = json.loads(os.environ.pop("WARMSTART_WORKER_PATH"))
    entry = Path(__file__).parents[1] / "__init__.py"
    spec = importlib.util.spec_from_file_location("warmstart", entry)
    if spec is None or spec.loader is None:
        raise ImportError(f"{entry} cannot be imported")
    sys.modules["warmstart"] = importlib.util.module_from_spec(spec)
    spec.loader.exec_module(sys.modules["warmstart"])


if __name__ == "__main__":
    main()
