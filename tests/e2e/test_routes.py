"""The panel's routes over HTTP, and what the status says of a run."""

import http.client
import io
import json
import urllib.error
import urllib.request
import zipfile
from collections import Counter

import pytest
import torch

from plugin.nodes.comfyui.prompts import upstream
from support import stores
from support.comfyui.workflows import COMPILE, Workflow, switch, text_to_image, with_controlnet
from warmstart.store.store import Store

CHANGING = (
    "watch",
    "cancel",
    "free",
    "measure",
    "resume",
    "compare",
    "store/delete",
    "store/clear",
)
JSON = {"Content-Type": "application/json"}
LAN = {"Host": "192.0.2.7:8188"}  # only the header; ComfyUI then checks no origin


def send(server, route, data=None, prefix="", **headers):
    """The status and the text of the answer."""
    address = f"http://127.0.0.1:{server.port}{prefix}/warmstart/{route}"
    opener = urllib.request.build_opener(urllib.request.ProxyHandler({}))
    try:
        with opener.open(urllib.request.Request(address, data, headers)) as response:
            return response.status, response.read().decode("latin-1")
    except urllib.error.HTTPError as error:
        return error.code, error.read().decode()


@pytest.mark.parametrize("route", CHANGING)
def test_changes_need_a_post_from_comfyuis_own_page(cpu_server, route):
    assert send(cpu_server, route)[0] in (404, 405)
    assert send(cpu_server, route, b"{}", Origin="http://127.0.0.1:1")[0] == 403
    assert send(cpu_server, route, b"{}", **{"Sec-Fetch-Site": "cross-site"})[0] == 403


@pytest.mark.parametrize(
    "headers",
    [
        {"Origin": "null"},
        {"Origin": "null", "Sec-Fetch-Site": "same-site"},
        {"Origin": "http://127.0.0.1"},
        LAN | {"Origin": "http://other.example"},
        LAN | {"Origin": "http://192.0.2.7:8000"} | JSON,
        LAN | {"Origin": "null"},
    ],
)
def test_other_origins_change_nothing(cpu_server, headers):
    for route in CHANGING:
        for prefix, body in (("", b""), ("/api", b"{}")):
            status, text = send(cpu_server, route, body, prefix, **headers)
            assert (status, "another origin" in json.loads(text)["error"]) == (403, True)


@pytest.mark.parametrize(
    "headers",
    [
        {},
        JSON,
        LAN | {"Origin": "http://192.0.2.7:8188"},
        LAN | {"Origin": "https://proxy.example", "Sec-Fetch-Site": "same-origin"},
        LAN | {"Origin": "http://proxy.example", "Warmstart-Panel": "1"},
    ],
)
def test_programs_and_the_own_page_are_served(cpu_server, headers):
    assert send(cpu_server, "cancel", b"{}", **headers) == (200, '{"cancelled": 0}')


def test_post_needs_no_body(cpu_server):
    connection = http.client.HTTPConnection("127.0.0.1", cpu_server.port)
    connection.request("POST", "/warmstart/cancel")
    assert json.load(connection.getresponse()) == {"cancelled": 0}
    connection.close()


def test_no_route_gives_out_the_values_of_an_old_entry_or_a_huge_name(cpu_server, store):
    fields = {"globals": {"pack:CONFIG": "hf_token"}, "arguments": "hf_token", "block": "B"}
    entry = stores.save(Store(store), 7002, family="x" * 3_000_000, **fields)
    try:
        cpu_server.wait_until(lambda: cpu_server.request("/warmstart/report")["store"], "checks")
        report = send(cpu_server, "report")[1]
        assert entry.path.stem in report and "hf_token" not in report and "x" * 200 not in report
        packed = send(cpu_server, f"store/export?id={entry.path.stem}")[1].encode("latin-1")
        with zipfile.ZipFile(io.BytesIO(packed)) as archive:
            texts = b"".join(map(archive.read, archive.namelist()))
        assert b"pack:CONFIG" in texts and b"hf_token" not in texts
    finally:
        entry.remove()


@pytest.mark.parametrize(
    ("route", "body", "status", "cause"),
    [
        ("store/delete", b"{", 400, "must be a JSON object"),
        ("store/delete", b"[]", 400, "must be a JSON object"),
        ("store/delete", b"\xff", 400, "must be a JSON object"),
        ("store/clear", b"", 400, "must be a JSON object"),  # urllib calls it a form
        pytest.param("cancel", b" " * 2**16 + b"{}", 413, "limit of 65,536", id="too large"),
        ("store/delete", b"{}", 400, "id must be a string"),
        ("store/delete", b'{"id": null}', 400, "id must be a string"),
        ("store/delete", b'{"id": "*"}', 404, "no such entry"),
        ("store/export?id=nothing", None, 404, "no such whole entry"),
        ("measure", b'{"id": true}', 400, "id must be a whole number"),
        ("measure", b'{"id": 0}', 409, "no longer loaded"),
        ("resume", b"{}", 409, "no compile was stopped"),
        ("compare", b"{}", 400, "prompt must be an object"),
        ("compare", b'{"prompt": {}, "workflow": 1}', 400, "workflow must be a string"),
        ("compare", b'{"prompt": {"1": []}}', 400, "node 1 needs a class_type"),
        ("compare", b'{"prompt": {"1": {"class_type": "X", "inputs": {}}}}', 400, "X is not inst"),
        ("compare", b'{"prompt": {}}', 409, "has no sampler"),
        pytest.param("compare", b" " * 2**22 + b"{}", 413, "limit of 4,194,304", id="huge prompt"),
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
    models = server.status()["models"]
    return {m["title"]: row for m in models for row in m["times"] if "64\u00d7104" in row["what"]}


def test_measuring_times_every_model_both_ways_and_leaves_no_result_for_a_real_job(cpu_server):
    workflow = text_to_image(nodes=[COMPILE], edit=with_controlnet, height=104, steps=7)
    first = cpu_server.run(workflow)
    assert first.counted["compiled_calls"] > 0
    before = rows(cpu_server)
    assert before.keys() == {"SD15", "ControlNet"}
    assert all(r["milliseconds"] > 0 and r["eager_milliseconds"] is None for r in before.values())
    files = {(model["title"], model["file"]) for model in cpu_server.status()["models"]}
    assert ("ControlNet", "small_controlnet.safetensors") in files

    calls = cpu_server.status()["counters"]["compiled_calls"]
    job = cpu_server.request("/warmstart/measure", {"id": before["SD15"]["id"]})
    assert cpu_server.finished(cpu_server.request("/prompt", job)["prompt_id"])[0] == {}
    assert all(row["eager_milliseconds"] > 0 for row in rows(cpu_server).values())
    # Of its two runs only one is compiled, and that one is cut short.
    calls = cpu_server.status()["counters"]["compiled_calls"] - calls
    assert 0 < calls < first.counted["compiled_calls"]

    workflow[workflow.find("SaveLatent")]["inputs"]["filename_prefix"] = "again"
    again = cpu_server.run(workflow)
    assert (torch.equal(again.latent, first.latent), again.counted["compiled_calls"]) == (True, 0)


def test_vae_that_decodes_and_encodes_is_measured_for_both(cpu_server):
    def times():
        rows = (row for model in cpu_server.status()["models"] for row in model["times"])
        return {row["what"]: row for row in rows if "40\u00d716" in row["what"]}

    for number in range(3):  # the first ones check its kernels
        workflow = Workflow()
        vae = workflow.add("VAELoader", vae_name="small_flux_vae.safetensors")
        vae = workflow.add("WarmstartVaeSpeedup", vae=vae, measure=False)
        image = workflow.add("EmptyImage", width=40, height=16, batch_size=1, color=number)
        latent = workflow.add("VAEEncode", pixels=image, vae=vae)
        workflow.add("Nothing", image=workflow.add("VAEDecode", samples=latent, vae=vae))
        cpu_server.run(workflow)
    job = cpu_server.request("/warmstart/measure", {"id": times()["Decoding 40\u00d716"]["id"]})
    cpu_server.finished(cpu_server.request("/prompt", job)["prompt_id"])
    assert [what.split()[0] for what in times()] == ["Encoding", "Decoding"]
    assert all(row["milliseconds"] > 0 < row["eager_milliseconds"] for row in times().values())


def approximated():
    return text_to_image(nodes=[("WarmstartApproximateModel", {"level": "light"})], decode="out")


def test_compare_goes_around_a_node_that_saves_and_passes_its_input_on(cpu_server):
    workflow = approximated()
    decode, save = (workflow[workflow.find(it)]["inputs"] for it in ("VAEDecode", "SaveLatent"))
    decode["samples"] = workflow.add("SaveLatent", **save)
    job = cpu_server.request("/warmstart/compare", {"prompt": workflow})
    needed = upstream(job["prompt"], job["partial_execution_targets"])
    classes = Counter(job["prompt"][node]["class_type"] for node in needed)
    assert (classes["SaveLatent"], classes["SaveImage"]) == (0, 0)
    assert (classes["KSampler"], classes["CheckpointLoaderSimple"]) == (5, 1)
    assert job["prompt"].items() >= workflow.items()


@pytest.mark.parametrize(
    ("source", "cause"), [("VAEDecode", "go in a circle"), (None, "not in the workflow")]
)
def test_compare_refuses_broken_links(cpu_server, source, cause):
    workflow = approximated()
    workflow[workflow.find("KSampler")]["inputs"]["seed"] = [
        workflow.find(source) if source else "x",
        0,
    ]
    status, text = send(cpu_server, "compare", json.dumps({"prompt": workflow}).encode())
    assert (status, cause in text) == (409, True)
