"""Queues prompts on one ComfyUI over HTTP, and fetches what they make."""

import functools
import http.client
import itertools
import json
import os
import time
import urllib.error
import urllib.parse
import urllib.request
import uuid
from collections.abc import Callable, Iterator
from contextlib import suppress
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, NamedTuple, TypeVar

from .graph.workflow import Request
from .used_files import sampled_stamp, stamp

#: In ComfyUI's input and output folders, all that a batch puts there is below this one.
SUBFOLDER = "warmstart"
_TIMEOUT = 300.0  # seconds; a busy node can keep the server from answering
_POLLS_A_JOB = 5  # each poll takes Python's lock from the sampler
_SHORTEST_PAUSE, _LONGEST_PAUSE = 0.002, 0.2
_PAUSE_IF_LAST = 0.02  # with a job queued behind this one, a late poll leaves no GPU idle
_CHECK_QUEUE_EVERY = 2.0
#: How often a request is made that gets one of these answers.
_TRIES = {408: 8, 425: 8, 429: 8, 500: 3}
_FIRST_WAIT, _LONGEST_WAIT = 0.5, 60.0  # seconds
_Answer = TypeVar("_Answer")


class Lost(Exception):
    """The worker is gone, or has forgotten its jobs. Another try may well succeed."""


class Rejected(Exception):
    """ComfyUI will not run this job."""


class _NotNow(Rejected):
    """It is busy, or has stumbled."""

    def __init__(self, error: urllib.error.HTTPError) -> None:
        self.tries, asked = _TRIES[error.code], error.headers.get("Retry-After", "")
        self.wait = float(asked) if asked.isdecimal() else None
        super().__init__(_http_refusal(error))

    def __reduce__(self) -> tuple[Any, ...]:  # for Ray
        return Rejected, self.args


class File(NamedTuple):
    node: str
    name: str
    subfolder: str
    data: bytes


@dataclass
class Result:
    error: str | None = None
    seconds: float | None = None  # in ComfyUI, without the wait in its queue
    files: list[File] = field(default_factory=list)
    outputs: dict[str, Any] = field(default_factory=dict)  # what nodes show besides files


class Client:
    def __init__(self, url: str) -> None:
        self.url, self._id = url, uuid.uuid4().hex
        self._is_local = urllib.parse.urlsplit(url).hostname in ("127.0.0.1", "localhost", "::1")
        self._opener = urllib.request.build_opener(
            urllib.request.ProxyHandler({} if self._is_local else None)
        )
        self._queued: list[str] = []
        self._pause = 0.02
        self._listing = functools.cache(self._read_listing)

    def stats(self, timeout: float = _TIMEOUT) -> dict[str, Any]:
        found = self._json("/system_stats", timeout=timeout)
        if not isinstance(found.get("system"), dict):
            raise Lost(f"{self.url} is not a ComfyUI")
        return dict(found["system"])

    def node_types(self) -> dict[str, Any]:
        return self._json("/object_info")

    def counters(self) -> dict[str, int]:
        """Empty without the plugin."""
        try:
            return dict(self._json("/warmstart/status", timeout=10)["counters"])
        except Lost:
            return {}

    def uncompiled(self) -> list[str]:
        """A sentence for each model that did not run fully compiled in its last job."""
        return [
            f"{model.get('title') or model['name']} ran {model['state']}: {reason}"
            for model in self._json("/warmstart/status", timeout=10)["models"]
            for reason in model["uncompiled"]
        ]

    def model_stamp(self, name: str) -> str | None:
        """From the file, if it is on this machine, or else from the size and date in its list."""
        found = []
        for kind in self._listing("/experiment/models"):
            paths = (Path(folder, name) for folder in kind["folders"] if self._is_local)
            if path := next(filter(os.path.isfile, paths), None):
                with suppress(OSError):
                    found.append(sampled_stamp(path))
        for kind in () if found else self._listing("/experiment/models"):
            listed = self._listing(f"/experiment/models/{urllib.parse.quote(kind['name'])}")
            found += [f"{it['size']}@{it['modified']}" for it in listed if it["name"] == name][:1]
        return "+".join(dict.fromkeys(found)) or None

    def input_stamp(self, name: str) -> str | None:
        subfolder, _, name = name.replace("\\", "/").rpartition("/")
        place = {"filename": name, "subfolder": subfolder, "type": "input"}
        try:
            return stamp(self._fetch(place))
        except _NotNow as error:
            raise Lost(str(error)) from None
        except Rejected:
            return None

    def forget_models(self) -> None:
        """Its loaders keep what they have read under a name, whatever becomes of the file."""
        _patiently(self._send, "/free", {"free_memory": True})
        # It acts on that at the latest after the next job.
        nothing = {"class_type": "PreviewAny", "inputs": {"source": "Warmstart"}}
        self.result(self.submit({"prompt": {"1": nothing}}))

    def upload(self, name: str, data: bytes) -> str:
        """Returns what ComfyUI calls that input file. Raises `Rejected`."""
        if len(data) > (limit := self._json("/features").get("max_upload_size", len(data))):
            advice = "Start it with a higher --max-upload-size"
            raise Rejected(f"{name} is over ComfyUI's limit of {limit / 2**20:g} MiB. {advice}")
        start = f"--{self._id}\r\nContent-Disposition: form-data; name="
        head = f'{start}"subfolder"\r\n\r\n{SUBFOLDER}\r\n{start}"image"; filename="{name}"\r\n\r\n'
        form = b"".join([head.encode(), data, f"\r\n--{self._id}--\r\n".encode()])
        answer = self._object(_patiently(self._send, "/upload/image", form))
        return f"{SUBFOLDER}/{answer['name']}"

    def submit(self, request: Request) -> str:
        """Returns the id to ask for its result by. Raises `Rejected`."""
        return _patiently(self._submit, request)

    def _submit(self, request: Request) -> str:
        prompt_id = str(uuid.uuid4())
        self._queued.append(prompt_id)  # first, so that it is cancelled even if no answer comes
        body = request | {"prompt_id": prompt_id, "client_id": self._id}
        try:
            answer = self._object(self._send("/prompt", body))
        except Rejected as error:
            if isinstance(error, _NotNow):  # it may have got into the queue all the same
                with suppress(Rejected):
                    self.cancel([prompt_id])
            self._queued = [other for other in self._queued if other != prompt_id]
            raise
        if answer.get("node_errors"):  # it would run the other outputs, and call that a success
            _patiently(self.cancel, [prompt_id])
            raise Rejected(_refusal(answer))
        return prompt_id

    def result(self, prompt_id: str) -> Result:
        record = self._wait(prompt_id)
        events = dict(record["status"]["messages"])
        stamps = [event["timestamp"] for event in events.values()]
        result = Result(_failure(events), seconds := (max(stamps) - min(stamps)) / 1000)
        self._pause = min(max(seconds / _POLLS_A_JOB, _SHORTEST_PAUSE), _LONGEST_PAUSE)
        if result.error is None:
            try:
                result.files = list(self._files(record["outputs"]))
                result.outputs = _shown(record["outputs"])
            except Rejected as error:
                result.error = f"its file cannot be fetched: {error}"
        self._queued = [other for other in self._queued if other != prompt_id]
        return result

    def discard(self, files: list[File]) -> None:
        """These are safe with us now."""

    def cancel(self, prompt_ids: list[str] | None = None) -> None:
        """By default all of this client's. Other people's jobs are left alone."""
        prompt_ids = list(self._queued) if prompt_ids is None else prompt_ids
        if prompt_ids:
            self._send("/queue", {"delete": prompt_ids}, timeout=10)
        for prompt_id in prompt_ids:
            self._send("/interrupt", {"prompt_id": prompt_id}, timeout=10)
        self._queued = [prompt_id for prompt_id in self._queued if prompt_id not in prompt_ids]

    def _wait(self, prompt_id: str) -> dict[str, Any]:
        checked, pause, queued = time.monotonic(), self._pause, True
        while (record := self._json(f"/history/{prompt_id}").get(prompt_id)) is None:
            if not queued:
                raise Lost("the job vanished from ComfyUI's queue")
            time.sleep(pause if len(self._queued) > 1 else min(pause, _PAUSE_IF_LAST))
            pause = min(pause * 1.2, _LONGEST_PAUSE)
            if time.monotonic() - checked > _CHECK_QUEUE_EVERY:
                lists = self._json("/queue").values()
                checked, queued = time.monotonic(), any(j[1] == prompt_id for q in lists for j in q)
        return dict(record)

    def _files(self, outputs: dict[str, Any]) -> Iterator[File]:
        """What was saved, or else the previews."""
        listed = [
            (node, item)
            for node in sorted(outputs, key=lambda node: (len(node), node))
            for items in outputs[node].values()
            if isinstance(items, list)
            for item in filter(_is_file, items)
        ]
        saved = [(node, item) for node, item in listed if item.get("type", "output") == "output"]
        for node, item in saved or [pair for pair in listed if pair[1]["type"] == "temp"]:
            data = self._fetch({key: item.get(key) for key in ("filename", "subfolder", "type")})
            yield File(node, item["filename"], item.get("subfolder") or "", data)

    def _fetch(self, place: dict[str, Any]) -> bytes:
        query = urllib.parse.urlencode({k: v for k, v in place.items() if v}, errors="replace")
        return _patiently(self._send, f"/view?{query}")

    def _read_listing(self, path: str) -> list[dict[str, Any]]:
        """Empty if it has no such list."""
        try:
            return list(json.loads(_patiently(self._send, path)))
        except _NotNow as error:
            raise Lost(str(error)) from None
        except (Rejected, ValueError):
            return []

    def _json(self, path: str, timeout: float = _TIMEOUT) -> dict[str, Any]:
        try:
            return self._object(_patiently(self._send, path, None, timeout))
        except Rejected as error:
            raise Lost(f"{self.url} is not a ComfyUI that works: {error}") from None

    def _object(self, answer: bytes) -> dict[str, Any]:
        with suppress(ValueError):
            if isinstance(found := json.loads(answer), dict):
                return found
        raise Lost(f"{self.url} is not a ComfyUI")

    def _send(self, path: str, body: Any = None, timeout: float = _TIMEOUT) -> bytes:
        """`body` is a form if it is bytes."""
        kind = f"multipart/form-data; boundary={self._id}"
        if not isinstance(body, bytes):
            kind, body = "application/json", None if body is None else json.dumps(body).encode()
        request = urllib.request.Request(self.url + path, body, {"Content-Type": kind})
        try:
            try:
                with self._opener.open(request, timeout=timeout) as response:
                    return bytes(response.read())
            except urllib.error.HTTPError as error:
                if error.code > 500:  # a proxy, for a server that is away
                    raise
                if error.code in _TRIES:
                    raise _NotNow(error) from None
                raise Rejected(_http_refusal(error)) from None
        except (OSError, http.client.HTTPException) as error:
            cause = getattr(error, "reason", error)
            raise Lost(f"{self.url} does not answer ({cause})") from None


def _patiently(ask: Callable[..., _Answer], *arguments: Any) -> _Answer:
    tries = itertools.count(1)
    while True:
        try:
            return ask(*arguments)
        except _NotNow as error:
            if (tried := next(tries)) >= error.tries:
                raise
            usual = _FIRST_WAIT * 2 ** (tried - 1)
            time.sleep(min(usual if error.wait is None else error.wait, _LONGEST_WAIT))


def _is_file(item: Any) -> bool:
    return isinstance(item, dict) and isinstance(item.get("filename"), str)


def _shown(outputs: dict[str, Any]) -> dict[str, Any]:
    def has_files(value: Any) -> bool:
        return isinstance(value, list) and any(map(_is_file, value))

    return {
        node: shown
        for node, shown in outputs.items()
        if shown and not any(map(has_files, shown.values()))
    }


def _http_refusal(error: urllib.error.HTTPError) -> str:
    with error:
        try:
            return _refusal(json.load(error))
        except (ValueError, LookupError, TypeError, AttributeError):
            return f"it answered {error.code} {error.reason}"


def _refusal(answer: dict[str, Any]) -> str:
    causes = [
        f"node {node} ({found['class_type']}): {error['message']}: {error['details']:.300}"
        for node, found in answer["node_errors"].items()
        for error in found["errors"]
    ]
    return "; ".join(dict.fromkeys(causes)) or str(answer["error"]["message"])


def _failure(events: dict[str, Any]) -> str | None:
    if error := events.get("execution_error"):
        cause = " ".join(error["exception_message"].split()) or error["exception_type"]
        return f"node {error['node_id']} ({error['node_type']}): {cause:.600}"
    return None if "execution_success" in events else "it was cancelled in ComfyUI"
