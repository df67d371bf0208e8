"""`warmstart run` with one ComfyUI."""

import json
import os
import shutil
import signal
import socket
import subprocess
import sys
from contextlib import closing
from pathlib import Path

import filelock
import pytest
import torch
from safetensors.torch import load_file

from support import CHECKOUT, processes
from support.comfyui import batches
from support.comfyui.batches import colors, files, results, squares
from support.comfyui.workflows import COMPILE, Workflow, error, lora, switch, text_to_image
from warmstart import cli
from warmstart.batch import command, scheduler
from warmstart.batch.output.results import Results


def queue_is_empty(server):
    return not any(server.request("/queue").values())


def test_each_job_gives_the_picture_of_its_own_row(run, url, cpu_server, tmp_path, capsys):
    """Prompts, sizes and LoRAs all change, and the last row is the first again."""
    rows = [("a fox", 1, 64, "small_flux_lora"), ("hen " * 300, 2, 96, "None")]
    rows += [("a cat", 3, 80, "small_flux_lora"), rows[0]]
    columns = "prompt", "seed", "EmptySD3LatentImage.width", "lora"
    jobs = [dict(zip(columns, row, strict=True)) for row in rows]
    graph = text_to_image("small_flux", [switch("small_flux_lora"), COMPILE], steps=5)
    done = run(*files(tmp_path, graph, jobs), "--set", "KSampler.steps=2", "--server", url)
    counted = done["workers"][0]["counters"]
    assert counted["eager_calls"] == 0 < counted["compiled_calls"] and counted["compiles"] <= 2
    names = [record["files"][0]["name"] for record in results(tmp_path / "out")]
    latents = [load_file(tmp_path / "out" / name)["latent_tensor"] for name in names]
    for ours, (prompt, seed, width, name) in zip(latents, rows, strict=True):
        nodes = [] if name == "None" else [lora(name)]
        plain = text_to_image("small_flux", nodes, prompt=prompt, seed=seed, width=width)
        assert error(ours, cpu_server.run(plain).latent) < 1e-4
    assert torch.equal(latents[0], latents[-1])

    again = [*files(tmp_path, graph, [jobs[0] | {"seed": 9}]), "--set", "KSampler.steps=2"]
    assert cli.main(["run", *map(str, again), "--server", url]) == 0
    assert capsys.readouterr().out.splitlines()[0] == f"{url}: 1 job, with code compiled earlier"


def test_bad_jobs_are_reported_and_the_rest_finish(run, url, tmp_path):
    graph = squares()
    graph.add(
        "SaveLatent", samples=graph.add("SeededLatent", shape="1", seed=1), filename_prefix=""
    )
    jobs = [{"color": 1}, {"color": "red"}, {"width": -1}, {"shape": "round"}, {"color": 5}]
    arguments = [*files(tmp_path, graph, jobs), "--server", url]
    done = run(*arguments, status=1)
    assert (done["done"], done["failed"], done["not_run"]) == (2, 3, 0)
    records = results(tmp_path / "out")
    causes = [
        None,
        "not a plain number",
        "smaller than min",
        "(SeededLatent): invalid literal",
        None,
    ]
    for record, cause in zip(records, causes, strict=True):
        assert cause in record["error"] if cause else len(record["files"]) == 2

    files(tmp_path, graph, [{"color": color} for color in range(1, 6)])
    assert run(*arguments)["done_earlier"] == 2
    assert colors(tmp_path / "out") == [1, 2, 3, 4, 5]
    assert len(results(tmp_path / "out")) == 5


def test_text_stays_text(run, url, cpu_server, tmp_path):
    texts = ["../../up", "/etc/x", "C:\\a:b*?", "%year%{0}$(id)", "=1+1\n\u2028\x1b[2J", "NUL"]
    texts += ["狐" * 300, "\ud83d", "लोमड़ी"]
    jobs = [{"filename_prefix": text, "color": n} for n, text in enumerate(texts)]
    run(*files(tmp_path, squares(), jobs), "--server", url)
    records = results(tmp_path / "out")
    assert [record["name"] for record in records] == texts
    assert len((tmp_path / "out" / "results.jsonl").read_text("utf-8").splitlines()) == len(texts)
    assert [record["files"][0]["name"][6:-13] for record in records] == [
        "up", "etc_x", "C_a_b", "year_0_id", "1_1_2J", "NUL", "狐" * 48, "", "लोमड़ी",
    ]  # fmt: skip
    assert colors(tmp_path / "out") == list(range(len(texts)))
    assert len(list(tmp_path.rglob("*.png"))) == len(texts)


def test_a_locale_without_unicode_runs_and_resumes(url, tmp_path):
    arguments = [*files(tmp_path, squares(), [{"name": "red 狐"}]), "--server", url]
    ascii_only = {"LC_ALL": "C", "PYTHONUTF8": "0", "PYTHONCOERCECLOCALE": "0"}
    for field in ("done", "done_earlier"):
        assert batches.summary(batches.command(*arguments, env=ascii_only))[field] == 1
    assert results(tmp_path / "out")[0]["name"] == "red 狐"


def test_previews_and_shown_text_count_where_nothing_is_saved(run, url, tmp_path):
    graph = Workflow()
    graph.add(
        "PreviewImage", images=graph.add("EmptyImage", width=8, height=8, batch_size=2, color=9)
    )
    graph.add("PreviewAny", source=graph.add("PrimitiveString", value="hello"))
    run(*files(tmp_path, graph, [{}]), "--server", url)
    (record,) = results(tmp_path / "out")
    assert [file["name"][-6:] for file in record["files"]] == ["_1.png", "_2.png"]
    assert record["outputs"] == {"4": {"text": ["hello"]}}


def test_a_changed_list_runs_only_what_is_missing(run, url, tmp_path):
    out, arguments = tmp_path / "out", [*files(tmp_path, squares(), []), "--server", url]
    files(tmp_path, squares(), [{"color": color} for color in (1, 2, 2, 3)])
    assert run(*arguments)["done"] == 4
    (out / results(out)[0]["files"][0]["name"]).unlink()
    with (out / "results.jsonl").open("ab") as file:
        file.write(b'{"job": 5, "na')  # as a killed run leaves it
    files(tmp_path, squares(), [{"color": color} for color in (7, 1, 2, 2, 3)])
    done = run(*arguments)
    assert (done["done"], done["done_earlier"], colors(out)) == (2, 3, [7, 1, 2, 2, 3])

    files(tmp_path, squares(size=16), [{"color": 7}])  # another workflow overwrites nothing
    assert run(*arguments)["done"] == 1
    assert len(list(out.glob("*.png"))) == len(results(out)) == 6


@pytest.mark.skipif(os.name == "nt", reason="needs signals")
@pytest.mark.parametrize("ending", [signal.SIGINT, signal.SIGTERM])
def test_an_interrupted_run_leaves_the_server_free_and_resumes(
    ending, run, url, cpu_server, tmp_path
):
    graph, jobs = text_to_image("small_flux", seed=ending), [{}, {"steps": 10_000}, {"steps": 3}]
    arguments = [*files(tmp_path, graph, jobs), "--server", url]
    process = batches.command(*arguments, preexec_fn=lambda: signal.signal(2, signal.SIG_DFL))
    processes.wait_until(lambda: results(tmp_path / "out"))
    process.send_signal(ending)
    done = batches.summary(process, status=130)
    assert (done["done"], done["not_run"]) == (1, 2)
    processes.wait_until(lambda: queue_is_empty(cpu_server), seconds=30)

    files(tmp_path, graph, [{}, {"steps": 1}, {"steps": 3}])
    done = run(*arguments)
    assert (done["done_earlier"], done["done"]) == (1, 2)


def test_a_job_that_somebody_removes_from_the_queue_runs_again(url, cpu_server, tmp_path):
    other = cpu_server.queue(text_to_image("small_flux", steps=10_000))
    process = batches.command(*files(tmp_path, squares(), [{"color": 4}]), "--server", url)
    cpu_server.wait_until(lambda: cpu_server.request("/queue")["queue_pending"], "its job")
    cpu_server.request("/queue", {"clear": True})
    cpu_server.wait_until(lambda: cpu_server.request("/queue")["queue_pending"], "the next try")
    assert cpu_server.request("/queue")["queue_running"][0][1] == other
    cpu_server.request("/interrupt", {})
    assert batches.summary(process)["done"] == 1 and colors(tmp_path / "out") == [4]


def test_the_package_alone_finds_a_running_comfyui(run, url, tmp_path, monkeypatch):
    """With its one requirement, and no torch, tqdm or openpyxl."""
    shutil.copytree(Path(filelock.__file__).parent, tmp_path / "filelock")
    shutil.copytree(CHECKOUT / "backend", tmp_path / "warmstart")
    (tmp_path / "squares.json").write_text(json.dumps(squares()), encoding="utf-8")
    code = "import sys, warmstart.cli; sys.exit(warmstart.cli.main())"
    alone = [sys.executable, "-S", "-c", code, "run", "squares.json", "--set", "color=3"]
    done = subprocess.run([*alone, "--server", url], cwd=tmp_path, capture_output=True, text=True)
    assert "1 of 1 jobs done" in done.stdout, done.stderr
    assert colors(tmp_path / "squares-output") == [3]
    done = subprocess.run([*alone, "--ray", "--comfyui", "."], cwd=tmp_path, capture_output=True)
    assert done.returncode == 1 and b"--ray needs Ray" in done.stderr

    monkeypatch.setattr(command, "USUAL_SERVER", url)
    assert run(tmp_path / "squares.json", "--dry-run")["jobs"] == [
        {"job": 1, "name": "", "inputs": {}, "done": False}
    ]


@pytest.mark.skipif(os.name == "nt", reason="needs a pseudo-terminal")
def test_a_terminal_gets_a_progress_bar(url, tmp_path):
    import termios

    screen, terminal = os.openpty()
    termios.tcsetwinsize(terminal, (24, 80))
    arguments = files(tmp_path, squares(), [{"color": 1}, {"color": "x"}])
    batches.summary(batches.command(*arguments, "--server", url, stderr=terminal), status=1)
    shown = os.read(screen, 2**16).decode()
    os.close(screen), os.close(terminal)
    assert "100%|" in shown and "2/2" in shown and "Job 2 (line 2) failed" in shown


def test_a_started_comfyui_is_restarted_and_leaves_nothing(
    run, model_folder, tmp_path, monkeypatch
):
    monkeypatch.setattr(scheduler, "MAX_LOSSES", 2)  # each costs a start
    graph = Workflow()
    latent = graph.add("SeededLatent", shape="4", seed=0)
    latent = graph.add("Hold", latent=latent, folder=str(tmp_path), step="pass")
    graph.add("SaveLatent", samples=latent, filename_prefix="latent")
    jobs = [{"seed": 1}, {"seed": 2, "step": "crash"}, {"seed": 3}, {"seed": 3}]
    start = batches.to_start(tmp_path / "base", model_folder, "--cpu")
    done = run(*files(tmp_path, graph, jobs), *start, status=1)
    assert [failure["job"] for failure in done["failures"]] == [2]
    assert "lost 2 times: node 2 (Hold): CUDA error" in done["failures"][0]["error"]
    for record in results(tmp_path / "out"):
        for file in record["files"]:
            noise = torch.Generator().manual_seed(record["inputs"]["1.seed"])
            found = load_file(tmp_path / "out" / file["name"])["latent_tensor"]
            assert torch.equal(found, torch.randn(4, generator=noise))
    assert done["done"] == len(list(tmp_path.glob("out/*.latent"))) == 3
    assert all(processes.is_gone(int(path.name[5:])) for path in tmp_path.glob("pass-*"))
    assert (tmp_path / "out" / "comfyui.log").read_text("utf-8").count("Starting server") == 3
    assert len(list(tmp_path.glob("base/output/**/*.latent"))) <= 2  # of jobs that ran twice


def test_what_stands_in_the_way_is_named(run, url, tmp_path):
    arguments, out = files(tmp_path, squares(), [{}]), tmp_path / "out"

    def refusal(*more):
        return run(*arguments, *more, status=1)["error"]

    assert "has no main.py" in refusal("--comfyui", tmp_path)
    (tmp_path / "main.py").write_text("import a_missing_package", encoding="utf-8")
    assert "'a_missing_package'). If that is not its Python" in refusal("--comfyui", tmp_path)
    assert "no-python" in refusal("--comfyui", tmp_path, "--python", tmp_path / "no-python")
    assert "--listen is chosen for you" in refusal("--comfyui", tmp_path, "--", "--listen")
    assert "not for --server" in refusal("--server", url, "--ray")
    assert "--workers needs --ray" in refusal("--server", url, "--workers", 2)
    assert "--set: the workflow has no input" in refusal("--server", url, "--set", "9.x=1")
    assert "is not a ComfyUI" in refusal("--server", f"{url}/elsewhere")
    with socket.socket() as deaf:
        deaf.bind(("127.0.0.1", 0))
        assert "does not answer" in refusal("--server", f"127.0.0.1:{deaf.getsockname()[1]}")
    with closing(Results(out)):
        assert "another run is writing" in refusal("--server", url)
    (out / "results.jsonl").write_text('{"mine": 1}\n', encoding="utf-8")
    assert "is not a result" in refusal("--server", url)
    assert (out / "results.jsonl").read_text(encoding="utf-8") == '{"mine": 1}\n'


def test_a_full_disk_stops_the_run_and_keeps_what_is_done(run, url, tmp_path):
    arguments = files(tmp_path, squares(), [{"color": color} for color in range(40)])
    (tmp_path / "out").mkdir()
    with processes.mounted(tmp_path / "out", "-t", "tmpfs", "-o", "size=64k", "tmpfs") as small:
        done = run(*arguments, "--output", small, "--server", url, status=1)
        assert "No space left" in done["error"]
        assert 0 < done["done"] < 40 and colors(small) == list(range(done["done"]))
