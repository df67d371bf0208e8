"""A real ComfyUI behind a proxy that has its moods."""

import threading
import urllib.error
import urllib.request
from collections import defaultdict
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

import pytest

from support.comfyui.batches import colors, copies, files, paint, squares
from warmstart.batch import client


@pytest.fixture
def proxy(url, monkeypatch):
    """A path first gets each status in `faults`. With a 500, ComfyUI has got the request."""
    faults, direct = defaultdict(list), urllib.request.build_opener(urllib.request.ProxyHandler({}))

    class Handler(BaseHTTPRequestHandler):
        def do_GET(self):
            body = self.rfile.read(int(self.headers.get("Content-Length", 0))) or None
            waiting, answer = faults[self.path.split("?")[0].split("/")[1]], b""
            if (status := waiting.pop(0) if waiting else None) in (None, 500):
                headers = {"Content-Type": self.headers["Content-Type"]}
                try:
                    response = direct.open(urllib.request.Request(url + self.path, body, headers))
                except urllib.error.HTTPError as refusal:
                    response = refusal
                with response:
                    answer = response.read() if status is None else b""
                status = status or response.status
            self.send_response(status)
            self.end_headers()
            self.wfile.write(answer)

        do_POST, log_message = do_GET, lambda *_: None

    monkeypatch.setattr(client, "_FIRST_WAIT", 0.001)
    with ThreadingHTTPServer(("127.0.0.1", 0), Handler) as server:
        threading.Thread(target=server.serve_forever, args=(0.01,), daemon=True).start()
        server.faults, server.url = faults, f"http://127.0.0.1:{server.server_port}"
        yield server
        server.shutdown()


@pytest.mark.parametrize("status", [408, 429, 500])
def test_an_answer_that_may_pass_is_not_final(run, proxy, tmp_path, status):
    paths = "prompt", "history", "view", "upload", "object_info"
    proxy.faults.update({path: [status] * 2 for path in paths})
    paint(tmp_path / "a.png", status), paint(tmp_path / "b.png", 2)
    jobs = [{"image": "a.png"}, {"image": "b.png"}]
    run(*files(tmp_path, copies(), jobs), "--server", proxy.url)
    assert colors(tmp_path / "out") == [status, 2] and not any(proxy.faults.values())


def test_an_answer_that_stays_fails_only_its_job(run, proxy, tmp_path):
    proxy.faults["prompt"] = [429] * 8 + [403]
    jobs = [{"color": color} for color in range(3)]
    done = run(*files(tmp_path, squares(), jobs), "--server", proxy.url, status=1)
    assert [it["error"][:15] for it in done["failures"]] == ["it answered 429", "it answered 403"]
    assert colors(tmp_path / "out") == [2]


def test_a_model_on_another_machine_is_known_by_its_size_and_date(url, model_folder):
    remote = client.Client(url)
    remote._is_local = False
    facts = (model_folder / "loras" / "small_lora.safetensors").stat()
    assert remote.model_stamp("small_lora.safetensors") == f"{facts.st_size}@{facts.st_mtime}"
    assert remote.model_stamp("absent.safetensors") is None
