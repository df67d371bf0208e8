"""Queues prompts on one ComfyUI over HTTP, and fetches what they make."""

import http.client
import json
import time
import urllib.error
import urllib.parse
import urllib.request
import uuid
from collections.abc import Iterator
from dataclasses import dataclass, field
from typing import Any, NamedTuple

from .workflow import Prompt

_TIMEOUT = 300.0  # seconds; a busy node can keep the server from answering
_POLLS_A_JOB = 5  # each poll takes Python's lock from the sampler
_SHORTEST_PAUSE, _LONGEST_PAUSE = 0.002, 0.2
_PAUSE_IF_LAST = 0.02  # with a job queued behind this one, a late poll leaves no GPU idle
_CHECK_QUEUE_EVERY = 2.0


class Lost(Exception):
    """The worker is gone, or has forgotten its jobs. Another try may well succeed."""


class Rejected(Exception):
    """ComfyUI will not run this job."""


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
        local = urllib.parse.urlsplit(url).hostname in ("127.0.0.1", "localhost", "::1")
        self._opener = urllib.request.build_opener(
            urllib.request.ProxyHandler({} if local else None)
        )
        self._queued: list[str] = []
        self._pause = 0.02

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

    def submit(self, prompt: Prompt) -> str:
        """Returns the id to ask for its result by. Raises `Rejected`."""
        prompt_id = str(uuid.uuid4())
        self._queued.append(prompt_id)  # first, so that it is cancelled even if no answer comes
        body = {"prompt": prompt, "prompt_id": prompt_id, "client_id": self._id}
        try:
            answer = self._json("/prompt", body)
        except Rejected:
            self._queued.remove(prompt_id)
            raise
        if answer.get("node_errors"):  # it would run the other outputs, and call that a success
            self.cancel([prompt_id])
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
            place = {key: item[key] for key in ("filename", "subfolder", "type") if item.get(key)}
            data = self._send(f"/view?{urllib.parse.urlencode(place)}")
            yield File(node, item["filename"], item.get("subfolder") or "", data)

    def _json(self, path: str, body: Any = None, timeout: float = _TIMEOUT) -> dict[str, Any]:
        try:
            answer = json.loads(self._send(path, body, timeout))
        except Rejected as error:
            if path == "/prompt":
                raise
            raise Lost(f"{self.url} is not a ComfyUI that works: {error}") from None
        except ValueError:
            answer = None
        if not isinstance(answer, dict):
            raise Lost(f"{self.url} is not a ComfyUI")
        return answer

    def _send(self, path: str, body: Any = None, timeout: float = _TIMEOUT) -> bytes:
        data = None if body is None else json.dumps(body).encode()
        request = urllib.request.Request(
            self.url + path, data, {"Content-Type": "application/json"}
        )
        try:
            try:
                with self._opener.open(request, timeout=timeout) as response:
                    return bytes(response.read())
            except urllib.error.HTTPError as error:
                if error.code > 500:  # a proxy, for a server that is away
                    raise
                raise Rejected(_http_refusal(error)) from None
        except (OSError, http.client.HTTPException) as error:
            cause = getattr(error, "reason", error)
            raise Lost(f"{self.url} does not answer ({cause})") from None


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
