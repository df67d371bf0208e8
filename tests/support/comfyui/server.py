"""Starts a real ComfyUI server on loopback, with this checkout installed, and talks HTTP to it."""

import importlib.util
import json
import os
import shutil
import socket
import subprocess
import sys
import time
import urllib.error
import urllib.request
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from pathlib import Path

from safetensors.torch import load_file

from .. import CHECKOUT, comfyui_path
from ..seeded.models import FOLDERS

_DIRECT = urllib.request.build_opener(urllib.request.ProxyHandler({}))


class JobFailed(Exception):
    pass


@dataclass
class Result:
    seconds: float  # from queueing to the end
    running: float  # from the start of its execution
    files: list[Path]
    counted: dict[str, int]  # by how much each of the status counters rose

    @property
    def latent(self):
        return _latent(self.files)


def _latent(files):
    return load_file(next(file for file in files if file.suffix == ".latent"))["latent_tensor"]


def risen(before, after):
    """By how much each counter rose."""
    return {name: count - before.get(name, 0) for name, count in after.items()}


class Server:
    def __init__(
        self,
        base,
        models,
        *flags,
        env=None,
        folder_name="warmstart",
        extra_paths=None,
        packs=(),
        comfyui=None,
        port=None,
        api_nodes=False,
        patience=900,  # seconds, for the start and for each job
    ):
        self.base, self._patience = Path(base), patience
        furnished = furnish(self.base, models, folder_name, extra_paths, packs)
        if api_nodes:
            furnished.remove("--disable-api-nodes")
        with socket.socket() as probe:
            probe.bind(("127.0.0.1", 0))
            self.port = port or probe.getsockname()[1]
        command = [
            sys.executable, str((comfyui or comfyui_path()) / "main.py"), "--listen", "127.0.0.1",
            "--port", str(self.port), "--database-url", "sqlite:///:memory:", *furnished, *flags,
        ]  # fmt: skip
        inherited = {k: v for k, v in os.environ.items() if not k.startswith("WARMSTART_")}
        self._log = self.base / f"server-{self.port}.log"
        with self._log.open("wb") as log:
            self.process = subprocess.Popen(
                command,
                cwd=self.base,
                env={
                    **inherited,
                    "PYTHONUNBUFFERED": "1",
                    "PYTHONIOENCODING": "utf-8",
                    "WARMSTART_WHEN": "before_sampling",  # so that a first run is a compiled one
                    **{k: str(v) for k, v in (env or {}).items()},
                },
                stdin=subprocess.DEVNULL,
                stdout=log,
                stderr=subprocess.STDOUT,
            )

    def __enter__(self):
        try:
            self.wait_until(self._answers, "the server to start")
        except BaseException:
            self.stop()
            raise
        return self

    def __exit__(self, *_):
        self.stop()

    def stop(self):
        self.process.kill()
        self.process.wait()

    def _answers(self):
        try:
            return self.request("/system_stats")
        except OSError:
            return None

    def wait_until(self, condition, what, timeout=None):
        deadline = time.monotonic() + (timeout or self._patience)
        while not (found := condition()):
            if self.process.poll() is not None or time.monotonic() > deadline:
                raise RuntimeError(
                    f"Gave up waiting for {what}. The log ends:\n{self.log()[-4000:]}"
                )
            time.sleep(0.1)
        return found

    def log(self):
        return self._log.read_text(encoding="utf-8", errors="replace")

    def request(self, path, body=None, parse=True):
        data = None if body is None else json.dumps(body).encode()
        request = urllib.request.Request(f"http://127.0.0.1:{self.port}{path}", data)
        request.add_header("Content-Type", "application/json")
        with _DIRECT.open(request, timeout=120) as response:
            return json.loads(response.read() or "null") if parse else response.read()

    def status(self):
        return self.request("/warmstart/status")

    def free(self):
        """Unloads all models, and waits until that is done."""
        self.request("/free", {"unload_models": True})
        # The flag is acted on after any job that has started, and before the one after it.
        for _ in range(2):
            self.history(self.queue({"1": {"class_type": "Nothing", "inputs": {}}}))

    def queue(self, workflow, client_id="tests"):
        try:
            return self.request("/prompt", {"prompt": workflow, "client_id": client_id})[
                "prompt_id"
            ]
        except urllib.error.HTTPError as error:
            raise JobFailed(error.read().decode()) from None

    def history(self, job):
        """Waits for the job. Returns its outputs, and its events by name."""
        record = self.wait_until(lambda: self.request(f"/helpers/history/{job}").get(job), "a job")
        return record["outputs"], dict(record["status"]["messages"])

    def run(self, workflow):
        before = self.status()["counters"]
        queued = time.time()
        outputs, start, end = self.finished(self.queue(workflow))
        counted = risen(before, self.status()["counters"])
        return Result(end - queued, end - start, self.files(outputs), counted)

    def latent_of(self, job):
        return _latent(self.files(self.finished(job)[0]))

    def finished(self, job):
        """Waits for the job to succeed. Returns its outputs, and the times of its start and end."""
        outputs, events = self.history(job)
        if "execution_success" not in events:
            error = events.get("execution_error", {})
            raise JobFailed(
                f"{error.get('exception_message')}\n{''.join(error.get('traceback', []))}"
            )
        start, end = (events[f"execution_{it}"]["timestamp"] / 1000 for it in ("start", "success"))
        return outputs, start, end

    def files(self, outputs):
        return [
            self.base / item["type"] / item["subfolder"] / item["filename"]
            for output in outputs.values()
            for item in (*output.get("latents", ()), *output.get("images", ()))
        ]

    def run_node(self, class_type, **inputs):
        """One of the helper nodes, for its effect on the server."""
        node = {"class_type": class_type, "inputs": inputs}
        self.run({"1": node, "2": {"class_type": "Nothing", "inputs": {"image": ["1", 0]}}})

    def keep_compiler(self):
        """For a server on which several tests compile, and none looks at the compile process."""
        self.run_node("KeepCompiler")
        self.run_node("FreezeHeap")


@contextmanager
def on_simulated_gpu(base, models, store, packs=()):
    """A CPU server with dynamic VRAM, and with CUDA graphs."""
    path = [str(CHECKOUT / "tests"), *filter(None, [os.environ.get("PYTHONPATH")])]
    env = {"WARMSTART_CACHE_DIR": store, "PYTHONPATH": os.pathsep.join(path)}
    with Server(base, models, "--cpu", env=env, packs=packs) as server:
        server.run_node("SimulateGpu")
        server.keep_compiler()
        yield server


def furnish(base, models, folder_name="warmstart", extra_paths=None, packs=()):
    """Installs this checkout and the packs in a base folder. Returns ComfyUI's flags for it."""
    (base / "custom_nodes").mkdir(parents=True, exist_ok=True)
    _install(CHECKOUT, base / "custom_nodes" / folder_name)
    _install(Path(__file__).parents[1] / "helper_nodes", base / "custom_nodes" / "helpers")
    for pack in packs:
        _install(pack, base / "custom_nodes" / pack.name)
    paths = {"seeded": {"base_path": str(models), **{name: name for name in FOLDERS}}}
    text = json.dumps(paths | (extra_paths or {}), ensure_ascii=False)
    (base / "paths.yaml").write_text(text, encoding="utf-8")
    flags = ["--disable-api-nodes", "--base-directory", str(base)]
    flags += ["--extra-model-paths-config", str(base / "paths.yaml")]
    if importlib.util.find_spec("comfyui_frontend_package") is None:
        flags += ["--front-end-root", str(base)]
    return flags


def _install(source, target):
    if not target.exists():
        with suppress(OSError):
            target.symlink_to(source, target_is_directory=True)
        if not target.exists():  # Windows, without the right to make links
            shutil.copytree(source, target, ignore=shutil.ignore_patterns(".*", "__pycache__"))
