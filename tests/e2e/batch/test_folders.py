"""What goes into a batch and comes out of it: pictures, replaced files, and older folders."""

import csv
import io
import json
import os
import shutil
import subprocess
import sys
import tarfile

import pytest
import torch
from PIL import Image
from safetensors.torch import load_file

from support import CHECKOUT
from support.comfyui import templates
from support.comfyui.batches import colors, copies, files, paint, results, squares
from support.comfyui.workflows import error, lora, text_to_image
from warmstart import cli

FIRST_RELEASE = "7b3fe92"


def table(folder):
    with (folder / "results.csv").open(encoding="utf-8-sig", newline="") as file:
        return list(csv.DictReader(file))


def test_a_folder_of_pictures_is_uploaded_and_names_the_results(run, url, tmp_path):
    photos, out = tmp_path / "photos", tmp_path / "out"
    for color, name in enumerate(["shoe 2.png", "shoe 10.PNG", "Été..1.png"], 1):
        paint(photos / name, color)
    (photos / "Thumbs.db").touch()
    arguments = [*files(tmp_path, copies(), [{}]), "--each", f"image={photos}", "--server", url]
    assert "1 entries are left out, such as 'Thumbs.db'" in run(*arguments)["notices"][0]
    assert colors(out) == [1, 2, 3]
    names = [record["files"][0]["name"][6:-13] for record in results(out)]
    assert names == ["shoe_2", "shoe_10", "Été_1"]

    paint(photos / "shoe 2.png", 7)
    os.utime(photos / "shoe 10.PNG", (0, 0))
    done = run(*arguments)
    assert (done["done"], done["notices"][-1]) == (1, "Replaced since the last run: shoe 2.png.")
    assert sorted(colors(out)) == [1, 2, 3, 7]
    assert [row["status"] for row in table(out)] == ["done"] * 3 + ["earlier"]


def test_a_cell_names_a_picture_here_or_in_comfyui(run, url, cpu_server, tmp_path):
    theirs, out = cpu_server.base / "input" / "batch" / "theirs.png", tmp_path / "out"
    paint(tmp_path / "a" / "ours.png", 1), paint(theirs, 2)
    (tmp_path / "secret.txt").write_text("no picture")
    names = ["a\\ours.png", "batch/theirs.png", "absent.png", "secret.txt"]
    arguments = [*files(tmp_path, copies(), [{"image": it} for it in names]), "--server", url]
    failures = run(*arguments, status=1)["failures"]
    assert [(it["job"], "neither here nor" in it["error"]) for it in failures] == [(3, 1), (4, 1)]
    assert colors(out) == [1, 2]

    paint(theirs, 3)
    (tmp_path / "a" / "ours.png").unlink()  # which was done, and stays so
    done = run(*arguments, status=1)
    assert (done["done"], done["done_earlier"], colors(out)) == (1, 1, [1, 2, 3])


def test_a_replaced_lora_is_read_again_and_a_touched_one_is_not(
    run, url, cpu_server, model_folder, tmp_path, request
):
    def latent(record):
        return load_file(tmp_path / "out" / record["files"][0]["name"])["latent_tensor"]

    path = cpu_server.base / "models" / "loras" / "style.safetensors"
    path.parent.mkdir(parents=True, exist_ok=True)
    request.addfinalizer(path.unlink)
    shutil.copy(model_folder / "loras" / "small_lora.safetensors", path)
    arguments = [*files(tmp_path, text_to_image(nodes=[lora("style")]), [{}]), "--server", url]
    run(*arguments)
    os.utime(path, (0, 0))
    assert run(*arguments)["done_earlier"] == 1
    shutil.copy(model_folder / "loras" / "small_lora_other.safetensors", path)
    assert run(*arguments)["notices"] == ["Replaced since the last run: style.safetensors."]
    old, new = map(latent, results(tmp_path / "out"))
    right = cpu_server.run(text_to_image(nodes=[lora("small_lora_other")])).latent
    assert error(new, right) < 1e-5 and not torch.allclose(old, new)


def test_a_workflow_saved_again_with_another_value_that_rows_set_resumes(run, url, tmp_path):
    graph, jobs = squares(), [{"color": 1}, {"color": 2}, {}]
    run(*files(tmp_path, graph, jobs), "--server", url)
    graph["1"]["inputs"]["color"] = 9
    done = run(*files(tmp_path, graph, jobs), "--server", url)
    assert (done["done"], done["done_earlier"], colors(tmp_path / "out")) == (1, 2, [1, 2, 0, 9])


def test_a_dry_run_refuses_what_comfyui_refuses_and_shows_what_is_done(run, url, tmp_path, capsys):
    graph = text_to_image(nodes=[lora()], steps=1)
    graph.add("PreviewImage", images=graph.add("LoadImage", image="absent.png"))
    paint(tmp_path / "here.png", 1)
    good = {"image": "here.png"}
    bad = [{"lora": "small_lorra"}, {"seed": -1}, {"cfg": 101}, {"sampler": "eular"}]
    jobs = [good, {}, *(good | it for it in bad)]
    arguments = [*files(tmp_path, graph, jobs), "--server", url]
    dry = run(*arguments, "--dry-run", status=1)
    assert not (tmp_path / "out").exists()
    causes = [
        "'absent.png'",
        "nearest is 'small_lora.safetensors'",
        "minimum of 0",
        "maximum",
        "euler",
    ]
    assert all(c in it["error"] for c, it in zip(causes, dry["failures"], strict=True))
    real = run(*arguments, status=1)
    assert sorted(it["job"] for it in real["failures"]) == [it["job"] for it in dry["failures"]]

    files(tmp_path, graph, [good | {"seed": 5}, good])
    before = {path: path.read_bytes() for path in (tmp_path / "out").iterdir()}
    assert cli.main(["run", "--dry-run", *map(str, arguments)]) == 0
    done, new, summary = capsys.readouterr().out.splitlines()
    assert done.startswith("2 (done): ") and new.startswith("1: ")
    assert summary == "Of 2 jobs: 1 done earlier, 1 would run."
    assert before == {path: path.read_bytes() for path in (tmp_path / "out").iterdir()}


def test_the_table_has_each_jobs_values_and_no_formula(run, url, tmp_path):
    texts = ["=1+1", "+1", "-x", "@a", " =b", '狐,\n"a"', "\ud83d"]
    jobs = [{"SKU": text, "=Client": "Acme", "Color": n} for n, text in enumerate(texts)]
    run(*files(tmp_path, squares(), [*jobs, {"Color": "-x"}]), "--server", url, status=1)
    *rows, failed = table(out := tmp_path / "out")
    assert [row["SKU"] for row in rows] == [*(f"'{it}" for it in texts[:5]), texts[5], "\\ud83d"]
    assert [(row["Color"], row["'=Client"]) for row in rows] == [(str(n), "Acme") for n in range(7)]
    assert all((out / row["files"]).is_file() for row in rows)
    assert failed["status"] == "failed" and "not a plain number" in failed["error"]


def test_somebody_elses_files_in_the_folder_are_kept(run, url, tmp_path):
    (out := tmp_path / "out").mkdir()
    for name in ("index.html", "results.csv"):
        (out / name).write_text("mine")
    assert len(run(*files(tmp_path, squares(), [{}]), "--server", url)["notices"]) == 2
    assert (out / "index.html").read_text() == (out / "results.csv").read_text() == "mine"


@pytest.fixture(scope="module")
def first_release(tmp_path_factory):
    archive = subprocess.run(["git", "archive", FIRST_RELEASE], cwd=CHECKOUT, capture_output=True)
    if archive.returncode:
        pytest.skip("needs the repository's history")
    with tarfile.open(fileobj=io.BytesIO(archive.stdout)) as tar:
        tar.extractall(folder := tmp_path_factory.mktemp("first"), filter="data")
    return lambda *words: subprocess.run(
        [sys.executable, folder, "run", *map(str, words)], check=True
    )


def test_a_folder_that_the_first_release_wrote_resumes(
    first_release, run, url, cpu_server, tmp_path
):
    paint(picture := cpu_server.base / "input" / "first.png", 5)
    graph, out = copies(), tmp_path / "out"
    graph.add("PreviewAny", source=graph.add("PrimitiveFloat", value=1))
    jobs = [{"image": "first.png", "value": 2}] * 2 + [{"image": "first.png", "name": "mine"}]
    arguments = [*files(tmp_path, graph, jobs), "--server", url]
    first_release(*arguments)
    before = sorted(out.glob("*.png"))
    files(tmp_path, graph, [*jobs, jobs[0]])
    assert [job["done"] for job in run(*arguments, "--dry-run")["jobs"]] == [True] * 3 + [False]
    done = run(*arguments)
    assert (done["done_earlier"], done["done"], len(results(out))) == (3, 1, 4)
    assert sorted(out.glob("*.png"))[:3] == before
    paint(picture, 6)
    assert run(*arguments)["done"] == 4


def test_a_saved_workflow_of_the_first_release_resumes_unless_it_was_misread(
    first_release, run, url, tmp_path
):
    saved = templates.read("SD1.5")
    saved["nodes"][1]["mode"] = saved["nodes"][2]["mode"] = 4  # our nodes are bypassed
    saved["nodes"][4]["widgets_values"] = ["{blur|noise}"]
    jobs = [{"prompt": "a fox"}, {"prompt": "a {red|blue} fox"}]
    arguments = [*files(tmp_path, saved, jobs), "--server", url]
    arguments += [
        f"--set={it}" for it in ("checkpoint=small_sd15", "width=64", "height=64", "steps=1")
    ]
    first_release(*arguments)
    done = run(*arguments)
    assert (done["done_earlier"], done["done"]) == (1, 1)
    with Image.open(tmp_path / "out" / table(tmp_path / "out")[1]["files"]) as picture:
        assert json.loads(picture.text["prompt"])["4"]["inputs"]["text"] in (
            "a red fox",
            "a blue fox",
        )
