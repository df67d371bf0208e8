"""Workflows and job files as people save them, read against a real ComfyUI's node types."""

import json

import pytest

from support.comfyui import templates
from support.comfyui.batches import squares
from warmstart.batch import jobs, workflow
from warmstart.batch.job_file import MAX_JOBS, JobFile, Row

API = templates.FOLDER / "api"
CLEAN = 'prompt,seed,cfg\n"a café, at night",1,7.5\n"two\nlines",18446744073709551615,4\n'
EXPECTED = [
    {"4.text": "a café, at night", "7.seed": 1, "7.cfg": 7.5},
    {"4.text": "two\nlines", "7.seed": 2**64 - 1, "7.cfg": 4.0},
]
SEMICOLONS = 'Prompt;SEED;Cfg\na café, at night;1;7,5\n"two\nlines";18446744073709551615;4,0\n'
AS_JSON = [
    {"Prompt": job["4.text"], "seed": job["7.seed"], "cfg": job["7.cfg"]} for job in EXPECTED
]


@pytest.fixture
def load(node_types):
    def load(name="SD1.5", folder=API, **settings):
        return workflow.Workflow(workflow.read(folder / f"{name}.json"), node_types, **settings)

    return load


@pytest.fixture
def read(load, tmp_path):
    def read(content, name="jobs.csv", settings=(), encoding=None, template="SD1.5"):
        (tmp_path / name).write_bytes(content if isinstance(content, bytes) else content.encode())
        flow = load(template)
        return jobs.make(flow, JobFile(tmp_path / name, encoding).rows(flow.inputs), settings)

    return read


def inputs(made):
    return [job.problem or job.describe()["inputs"] for job in made]


@pytest.mark.parametrize(
    ("name", "content"),
    [
        ("bom.csv", CLEAN.encode("utf-8-sig")),
        ("crlf.csv", CLEAN.replace("\n", "\r\n")),
        ("old-mac.csv", CLEAN.replace("\n", "\r")),
        ("semicolons.csv", SEMICOLONS),
        ("hint.csv", f"sep=;\n{SEMICOLONS}"),
        ("unicode-text.txt", SEMICOLONS.replace(";", "\t").encode("utf-16")),
        ("blank-rows.csv", "\n,,\n" + CLEAN.replace("7.5\n", "7.5\n\n,,\n  \n") + ",,\n\n"),
        ("title.csv", f"My jobs, May\n\n{CLEAN}"),
        ("empty-columns.csv", CLEAN.replace("cfg\n", "cfg,,\n").replace("5\n", "5,,\n")),
        ("notes.csv", CLEAN.replace("cfg\n", "cfg,# why\n").replace("7.5", "7.5,for the cover")),
        ("spaces.csv", CLEAN.replace(",seed,", " , seed , ").replace(",1,", ", 1.0 , ")),
        ("joined.csv", CLEAN.replace("7.5\n", "7.5\n\ufeffprompt,seed,cfg\n")),
        ("long-names.csv", CLEAN.replace("prompt,seed,cfg", "Prompt.text,7.seed,ksampler.CFG")),
        ("from-a-chat.csv", f"```csv\n{CLEAN}```\n"),
        ("lines.jsonl", "\ufeff" + "\r\n\r\n".join(map(json.dumps, AS_JSON))),
        ("list.json", json.dumps(AS_JSON, indent=2)),
    ],
    ids=lambda value: value if isinstance(value, str) and len(value) < 20 else "",
)
def test_a_file_as_people_save_it_gives_the_same_jobs(read, name, content):
    made = read(content, name)
    assert inputs(made) == EXPECTED
    assert [job.key for job in made] == [job.key for job in read(CLEAN)]


def test_a_legacy_encoding_is_named_and_never_guessed(read):
    with pytest.raises(ValueError, match=r"jobs\.csv, line 2, is not utf-8.*--encoding cp1252"):
        read(CLEAN.encode("cp1252"))
    assert inputs(read(CLEAN.encode("cp1252"), encoding="cp1252")) == EXPECTED


def test_a_lone_column_of_prompts_needs_no_quotes(read):
    prompts = ["a fox, red; at dawn", "# 1 | a\tb", "007", "a\u2028b"]
    assert inputs(read("\n".join(["prompt", *prompts]))) == [{"4.text": p} for p in prompts]


def test_a_cell_comes_before_a_setting_and_an_empty_one_changes_nothing(read):
    made = read("seed,steps\n5,\n,9\n", settings=[("seed", "2"), ("negative", "a=b")])
    assert inputs(made) == [
        {"7.seed": 5, "5.text": "a=b"},
        {"7.seed": 2, "5.text": "a=b", "7.steps": 9},
    ]


@pytest.mark.parametrize(
    ("row", "cause"),
    [
        ("x;1;true", "7.seed is 'x', which is not a plain number"),
        ("1,23457E+14;1;true", "has lost digits"),
        ("1.000;1;true", "may or may not be in thousands"),
        ("1;1,250;true", "may or may not be in thousands"),
        ("1.5;1;true", "is not a whole number"),
        ("1;nan;true", "is not a plain number"),
        ("1;1;perhaps", "is neither true nor false"),
        ("1;1;true;more", "cell 4, 'more', is under no heading"),
    ],
)
def test_a_bad_row_is_one_bad_job(read, row, cause):
    first, bad, last = read(f"seed;cfg;measure\n1;0,125;NO\n\n{row}\n2;1.125;TRUE\n")
    assert cause in bad.problem and bad.line == 4
    assert inputs([first, last]) == [
        {"7.seed": 1, "7.cfg": 0.125, "3.measure": False},
        {"7.seed": 2, "7.cfg": 1.125, "3.measure": True},
    ]


def test_a_bad_line_of_json_is_one_bad_job(read):
    lines = ['{"seed": 1', "5", '{"sead": 1}', '{"prompt": ["1", 0]}', '{"seed": 1, "seed": 2}']
    *bad, good = inputs(read("\n".join([*lines, '{"prompt": "", "seed": null}']), "jobs.jsonl"))
    causes = ["not JSON", "is an object", "The nearest is 7.seed", "takes one value", "two values"]
    assert all(cause in problem for cause, problem in zip(causes, bad, strict=True))
    assert good == {"4.text": ""}


@pytest.mark.parametrize(
    ("content", "cause"),
    [
        ("prompt,sead\na,1\n", "has no input 'sead'. The nearest is 7.seed"),
        ("promt;sead\na;1\n", "has no input 'promt'. The nearest is 4.text"),
        ("prompt,remarks\na,b\n", "begin the name with #"),
        ("text\na\n", r"Write one of: 4.text \(Prompt\), 5.text \(Negative prompt\)"),
        ("seed,7.seed\n1,2\n", "'seed' and '7.seed' both set 7.seed"),
        ("7.model\n1\n", "has no input '7.model'"),
        ('prompt,seed\na,1\n"b,2\nc,3\n', "line 3 cannot be read"),
        ("prompt,seed\n", "has no jobs"),
        ("", "has no jobs"),
        ("seed\n" + "1\n" * (MAX_JOBS + 1), "more than 100,000 jobs"),
    ],
    ids=lambda value: value[:20],
)
def test_a_file_that_cannot_be_understood_is_refused_whole(read, content, cause):
    with pytest.raises(ValueError, match=cause):
        read(content)


def test_nan_is_refused_as_a_value_and_not_as_json(read):
    assert "7.cfg is 'NaN'" in read('{"cfg": NaN}', "jobs.jsonl")[0].problem


def test_a_model_file_may_be_named_loosely(read):
    made = read("checkpoint,sampler\nSMALL_SD15,Euler\nabsent,heun\n")
    assert inputs(made) == [
        {"1.ckpt_name": "small_sd15.safetensors", "7.sampler_name": "euler"},
        {"1.ckpt_name": "absent", "7.sampler_name": "heun"},
    ]


@pytest.mark.parametrize("name", templates.NAMES)
def test_both_formats_of_a_template_are_the_same_workflow(load, node_types, name):
    api, converted = load(name), load(name, templates.FOLDER)
    assert templates.comparable(converted.nodes) == templates.comparable(api.nodes)
    for spec in api.nodes.values():  # so that the prompt has to be found by its links
        del spec["_meta"]
    untitled = workflow.Workflow(api.nodes, node_types)
    assert untitled.inputs.find("prompt") == converted.inputs.find("prompt")
    assert untitled.inputs.find("seed").name == "seed"


def test_a_workflow_without_our_nodes_has_no_code_to_wait_for(load, node_types):
    assert load().uses_warmstart and not workflow.Workflow(squares(), node_types).uses_warmstart


def test_whole_numbers_in_the_ui_format_may_have_a_point(load, tmp_path):
    saved = json.loads(json.dumps(templates.read("SD1.5")), parse_int=float)
    (tmp_path / "pointed.json").write_text(json.dumps(saved), encoding="utf-8")
    pointed, clean = load("pointed", tmp_path), load("SD1.5", templates.FOLDER)
    assert (pointed.nodes, pointed.digest) == (clean.nodes, clean.digest)


def test_wildcards_in_the_ui_format_are_picked_alike_in_every_run(load, tmp_path):
    saved = templates.read("SD1.5")
    saved["nodes"][3]["widgets_values"] = ["{a|b|c|d}" * 20]
    (tmp_path / "wild.json").write_text(json.dumps(saved), encoding="utf-16")
    first, second = load("wild", tmp_path), load("wild", tmp_path)
    assert len(first.nodes["4"]["inputs"]["text"]) == 20 and first.digest == second.digest


@pytest.mark.parametrize(
    ("content", "cause"),
    [
        ('{"1": {"class_type": "EmptyImage",\n"inputs": {},}}', "is not JSON .*line 2"),
        ("[" * 100_000, "nested too deeply"),
        ('{"version": 1}', "is not a workflow"),
        ('{"1": {"class_type": "Unheard", "inputs": {}}}', "ComfyUI has no 'Unheard'"),
        ('{"prompt": {"1": {"class_type": "EmptyImage", "inputs": {}}}}', "has no output"),
        ('{"nodes": []}', "cannot be converted"),
        ('{"nodes": [], "links": [], "extra": {"groupNodes": {"a": {}}}}', "group nodes"),
    ],
    ids=lambda value: value[:20],
)
def test_a_bad_workflow_is_refused_with_its_cause(load, tmp_path, content, cause):
    (tmp_path / "bad.json").write_text(content, encoding="utf-8")
    with pytest.raises(ValueError, match=cause):
        load("bad", tmp_path)


def test_jobs_compile_before_sampling_unless_a_lone_worker_is_told_otherwise(load):
    def when(chosen, **settings):
        flow = load(**settings)
        (job,) = jobs.make(flow, [Row(1, {})], [("when", chosen)])
        return flow.prompt(job.values, "x")["2"]["inputs"]["when"]

    assert when("auto") == when("background", same_bits=True) == "before_sampling"
    assert when("background") == "background"
