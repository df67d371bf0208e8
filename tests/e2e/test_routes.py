"""The panel's routes over HTTP, and what the status says of a run."""

import json
import urllib.error
import urllib.request

import pytest
import torch

from support import stores
from support.workflows import COMPILE, switch, text_to_image, with_controlnet
from warmstart.store import Store
from warmstart.timing import size_text

CHANGING = ("watch", "cancel", "free", "measure", "store/delete", "store/clear")


def send(server, route, data=None, **headers):
    """The status and the text of the answer."""
    address = f"http://127.0.0.1:{server.port}/warmstart/{route}"
    opener = urllib.request.build_opener(urllib.request.ProxyHandler({}))
    try:
        with opener.open(urllib.request.Request(address, data, headers)) as response:
            return response.status, response.read().decode(errors="replace")
    except urllib.error.HTTPError as error:
        return error.code, error.read().decode()


@pytest.mark.parametrize("route", CHANGING)
def test_changes_need_a_post_from_comfyuis_own_page(cpu_server, route):
    assert send(cpu_server, route)[0] in (404, 405)
    assert send(cpu_server, route, b"{}", Origin="http://127.0.0.1:1")[0] == 403
    assert send(cpu_server, route, b"{}", **{"Sec-Fetch-Site": "cross-site"})[0] == 403


@pytest.mark.parametrize(
    ("route", "body", "status", "cause"),
    [
        ("store/delete", b"{", 400, "must be a JSON object"),
        ("store/delete", b"[]", 400, "must be a JSON object"),
        ("store/delete", b"\xff", 400, "must be a JSON object"),
        ("store/delete", b"{}", 400, "id must be a string"),
        ("store/delete", b'{"id": null}', 400, "id must be a string"),
        ("store/delete", b'{"id": "*"}', 404, "no such entry"),
        ("store/export?id=nothing", None, 404, "no such whole entry"),
        ("measure", b'{"id": true}', 400, "id must be a whole number"),
        ("measure", b'{"id": 0}', 409, "no longer loaded"),
        ("watch", b'{"client_id": "nobody"}', 400, "panel must be true or false"),
        ("watch", b'{"client_id": "nobody", "panel": true}', 404, "no websocket"),
    ],
)
def test_bad_request_is_refused_with_its_cause(cpu_server, route, body, status, cause):
    answer = send(cpu_server, route, body)
    assert (answer[0], cause in json.loads(answer[1])["error"]) == (status, True)


def test_delete_takes_an_id_and_never_a_path(cpu_server, store):
    entry, other = stores.add(Store(store), 7001), store / "v1" / "mine.json"
    other.write_text("{}")
    for name in ("../mine", str(other.with_suffix("")), f"../regions/{entry}"):
        assert send(cpu_server, "store/delete", json.dumps({"id": name}).encode())[0] == 404
    assert cpu_server.request("/warmstart/store/delete", {"id": entry}) == {"removed": [entry]}
    assert other.exists()
    assert not list(store.rglob(f"{entry}*"))


def test_free_drops_what_is_kept_and_the_next_run_is_the_same(cpu_server, compare):
    before = compare(before=[switch()]).latent
    kept = cpu_server.status()["loras"]["bytes"]
    cpu_server.wait_until(lambda: not cpu_server.request("/queue")["queue_running"], "the job")
    assert cpu_server.request("/warmstart/free", {}) == {"bytes": kept, "done": True}
    assert cpu_server.status()["loras"]["bytes"] == 0 < kept
    assert torch.equal(compare(before=[switch()]).latent, before)


def rows(server):
    """The times of a size that no other test samples at."""
    models, step = server.status()["models"], f"step {size_text(torch.empty(2, 4, 13, 8))}"
    return {m["title"]: row for m in models for row in m["times"] if step in row["what"]}


def test_measuring_times_eager_and_leaves_no_result_for_a_real_job(cpu_server):
    workflow = text_to_image(nodes=[COMPILE], edit=with_controlnet, height=104, steps=8)
    first = cpu_server.run(workflow)
    assert first.counted["compiled_calls"] > 0
    before = rows(cpu_server)
    assert before.keys() == {"SD15", "ControlNet"}
    assert all(r["milliseconds"] > 0 and r["eager_milliseconds"] is None for r in before.values())

    counters = cpu_server.status()["counters"]
    job = cpu_server.request("/warmstart/measure", {"id": before["SD15"]["id"]})
    outputs, events = cpu_server.history(cpu_server.request("/prompt", job)["prompt_id"])
    assert ("execution_success" in events, list(outputs)) == (True, ["warmstart_measure"])
    assert cpu_server.status()["counters"] == counters
    for title, row in rows(cpu_server).items():
        assert row["eager_milliseconds"] > 0
        assert row["milliseconds"] == before[title]["milliseconds"]

    workflow[workflow.find("SaveLatent")]["inputs"]["filename_prefix"] = "again"
    assert torch.equal(cpu_server.run(workflow).latent, first.latent)
