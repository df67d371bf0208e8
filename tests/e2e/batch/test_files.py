"""Job files and grids as people write them, read against a real ComfyUI's node types."""

import datetime
import json

import pytest

from support.comfyui import templates
from warmstart.batch.tables.job_file import MAX_JOBS

SD15 = templates.FOLDER / "api" / "SD1.5.json"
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
def read(plan, tmp_path):
    def read(content, name="jobs.csv", *options):
        if content is not None:
            data = content if isinstance(content, bytes) else content.encode()
            (tmp_path / name).write_bytes(data)
        return plan(SD15, "--jobs", tmp_path / name, *options).batch.jobs

    return read


@pytest.fixture
def read_book(read, tmp_path):
    openpyxl = pytest.importorskip("openpyxl", reason="`python dev.py test` installs it")

    def read_book(rows, *options, edit=lambda book: None):
        book = openpyxl.Workbook()
        for row in rows:
            book.active.append(row)
        edit(book)
        book.save(tmp_path / "jobs.xlsx")
        return read(None, "jobs.xlsx", *options)

    return read_book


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
        ("wide-digits.csv", CLEAN.replace("7.5", "\uff17\uff0e\uff15")),
        ("comment.json", f"// May\n{json.dumps(AS_JSON)}"),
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
    assert inputs(read(CLEAN.encode("cp1252"), "jobs.csv", "--encoding", "cp1252")) == EXPECTED


def test_a_lone_column_of_prompts_needs_no_quotes(read):
    prompts = ["a fox, red; at dawn", "# 1 | a\tb", "007", "a\u2028b", "seed"]
    assert inputs(read("\n".join(["prompt", *prompts]))) == [{"4.text": p} for p in prompts]


def test_a_cell_comes_before_a_setting_and_an_empty_one_changes_nothing(read):
    made = read("seed,steps\n5,\n,9\n", "jobs.csv", "--set", "seed=2", "--set", "negative=a=b")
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
        ("#N/A;1;true", "is a spreadsheet's error"),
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
    causes = ["not JSON", "is an object", "nearest is 'seed'", "takes one value", "two values"]
    assert all(cause in problem for cause, problem in zip(causes, bad, strict=True))
    assert good == {"4.text": ""}


@pytest.mark.parametrize(
    ("content", "cause"),
    [
        ("prompt,sead\na,1\n", r"has no input 'sead'. The nearest is 'seed' \(7.seed\)"),
        ("promt;sead\na;1\n", "has no input 'promt'. The nearest is 'prompt'"),
        ("prompt,CFG scale\na,1\n", "The nearest is 'cfg'"),
        ("prompt,negativePrompts\na,b\n", "has no input 'negativePrompts'"),
        ("prompt,lora\na,ink\n", "has no input 'lora'.* --carry.* begin its name with #"),
        ("prompt,Upscaler.factor\na,2\n", "has no input 'Upscaler.factor'"),
        ("Description,SKU\na,1\n", "has no input 'Description'"),
        ("prompt,SKU,SKU\na,1,2\n", "two columns 'SKU'"),
        ("a fox,1\nprompt,seed\nb,2\n", "line 1 looks like a job, but is above the header"),
        ("nr\n1\n2\nseed,width\n4,16\n", "line 2 looks like a job"),
        ("text\na\n", r"Write one of: 4.text \(Prompt\), 5.text \(Negative prompt\)"),
        ("seed,7.seed\n1,2\n", "'seed' and '7.seed' both set 7.seed"),
        ("7.model\n1\n", "has no input '7.model'"),
        ('prompt,seed\na,1\n"b,2\nc,3\n', "line 3 has a quote that is not closed"),
        ('prompt,seed\n"b,2\n"c",3\n', "line 2 has a quote that is not closed"),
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


@pytest.mark.parametrize(
    ("content", "expected"),
    [
        ("seed\n1\n2\n3\nseed,width\n4,16\n", [(1, None), (2, None), (3, None), (4, 16)]),
        ("seed,width\n1,16\n\nWidth;Seed\n32;2\n", [(1, 16), (2, 32)]),
        ("seed,width\n1,16\nseed\n2\n", [(1, 16), (2, None)]),
        ("seed\n1\nSKU,seed,Client\nA,2,B\n", [(1, None), (2, None)]),
        ("Seed\nseed,width\n1,16\n", [(1, 16)]),
        ("seed\n" + "1\n" * 30 + "seed,width\n4,16\n", [(1, None)] * 30 + [(4, 16)]),
    ],
    ids=range(6),
)
def test_joined_files_with_other_columns_lose_no_row(read, content, expected):
    assert [(job["7.seed"], job.get("6.width")) for job in inputs(read(content))] == expected


def test_each_line_that_is_no_job_is_named(read, notices):
    assert len(read("Spring, 2nd round\nYear:,2031\nprompt,seed\na,1\nprompt,seed\nb,2\n")) == 2
    assert notices == [
        "Line 1 is above the header, so it is no job: 'Spring, 2nd round'",
        "Line 2 is above the header, so it is no job: 'Year:,2031'",
        "Line 5 is another header.",
    ]


@pytest.mark.parametrize(
    ("rows", "doubtful"),
    [
        ("a,1,20\nb,2,30\nTotal,3,50", [4]),
        ("a,1,20\nb,2,30\nSUMME:,,", [4]),
        ("a,1,20\nb,2,30\n,3,50", [4]),
        ("a,1,20\nSubtotal,1,20\nb,2,30\nSubtotal,2,30\nGrand total,3,50", [3, 5, 6]),
        ("a,1,20\nb,2,30\nTotal eclipse,3,50", []),
        ("a,1,20\ntotal,2,30\nc,3,50", []),
        (",1,\n,2,\n,3,", []),
    ],
)
def test_a_row_of_totals_is_named_and_not_run(read, rows, doubtful):
    failed = [job for job in read(f"prompt,seed,steps\n{rows}\n") if job.problem]
    assert [job.line for job in failed] == doubtful
    assert all("looks like a row of totals" in job.problem for job in failed)


def test_a_prompt_may_begin_with_a_quoted_phrase(read):
    prompts = ['"OPEN" on a sign, at night', '"Yes" and "No"', "a hen"]
    assert inputs(read("\n".join(["prompt", *prompts]))) == [{"4.text": p} for p in prompts]
    made = read('prompt,seed\n"Hi, you" on a sign,1\n"a ""b"", c" ,2\n"d\ne",3\n')
    assert [tuple(job.values()) for job in inputs(made)] == [
        ('"Hi, you" on a sign', 1), ('a "b", c', 2), ("d\ne", 3),
    ]  # fmt: skip


def test_a_cell_may_be_as_long_as_the_file(read):
    assert (
        inputs(read(f"prompt,seed\n{'fox ' * 50_000}x,1\n"))[0]["4.text"] == "fox " * 50_000 + "x"
    )


@pytest.mark.parametrize(
    "first", ["a fox, width, text on a sign", '"OPEN"', "[a:b:0.5] fox", "Total", "50% grey"]
)
def test_a_text_file_of_prompts_needs_no_header(read, first):
    prompts = [{"4.text": text} for text in (first, "a hen; 2", "seed, sprouting")]
    assert inputs(read(f"{first}\r\n\r\na hen; 2\r\nseed, sprouting", "prompts.txt")) == prompts


def test_a_text_file_may_have_a_header_but_no_wrong_one(read):
    assert inputs(read("May\nPrompt\na fox\n", "prompts.txt")) == [{"4.text": "a fox"}]
    for content in ("prompts\na fox\n", "promt\tsead\na\t1\n", "prompt,sead\na,1\n"):
        with pytest.raises(ValueError, match="has no input"):
            read(content, "prompts.txt")


def test_columns_that_set_nothing_are_carried_and_change_no_key(read, notices):
    content = "SKU,prompt,Model number,# private\nA-007,a fox,12,haggle\n"
    (job,) = read(content, "jobs.csv", "--carry", "model number")
    assert job.carried == {"SKU": "A-007", "Model number": "12"}
    assert notices == ["The column 'SKU' sets no input, and is copied into the results."]
    assert job.key == read("prompt\na fox\n")[0].key


def test_a_studios_usual_columns_are_not_taken_for_typos(read):
    names = "ID,SKU,Client,Notes,Status,Due date,Campaign,Product,Title,Shot,Comment,No.,Артикул"
    (job,) = read(f"{names},seed\n{'x,' * 13}1\n")
    assert list(job.carried) == names.split(",")


def test_wildcards_are_picked_by_the_jobs_seed(read):
    rows = [f"a {{red|blue|{{dark|pale}} green}} fox,{seed}" for seed in range(40)]
    first, second = (read("\n".join(["prompt,seed", *it])) for it in (rows, rows[::-1]))
    colors = {job["4.text"][2:-4] for job in inputs(first)}
    assert colors == {"red", "blue", "dark green", "pale green"}
    assert inputs(first) == inputs(second)[::-1]
    texts = {'{"a": "b|c"}': '{"a": "b|c"}', "{x} a|b": "{x} a|b", r"\{a|b\}": "{a|b}"}
    made = read("\n".join(["prompt", *texts]))
    assert [job["4.text"] for job in inputs(made)] == list(texts.values())


def test_a_lora_tag_is_refused_with_the_way_to_apply_it(read):
    bad, good = read("prompt\na fox <lora:ink:0.8>\na <big> fox\n")
    assert "has the tag <lora:ink:0.8>" in bad.problem and "column `lora`" in bad.problem
    assert good.problem is None


def test_a_workbook_gives_the_same_jobs(read_book):
    rows = [["My jobs"], [], ["prompt", "seed", "cfg"], *(list(job.values()) for job in EXPECTED)]
    rows[-1][1] = str(rows[-1][1])
    assert inputs(read_book(rows)) == EXPECTED


def test_a_workbooks_cells_are_read_as_they_are_shown(read_book):
    def edit(book):
        book.active.merge_cells("A2:A3")
        book.active["D2"].number_format = "00000"

    rows = [["prompt", "seed", "cfg", "SKU"], ["a fox", 1000, 0.1 + 0.2, 42]]
    rows += [[None, 2.0, 1.125, datetime.date(2031, 5, 1)], ["b", 1.2345678901234567e18], ["#REF!"]]
    made = read_book(rows, edit=edit)
    assert inputs(made[:2]) == [
        {"4.text": "a fox", "7.seed": 1000, "7.cfg": 0.3},
        {"4.text": "a fox", "7.seed": 2, "7.cfg": 1.125},
    ]
    assert [job.carried["SKU"] for job in made[:2]] == ["00042", "2031-05-01"]
    assert "has lost digits" in made[2].problem and "spreadsheet's error" in made[3].problem


def test_no_sheet_or_formula_of_a_workbook_is_passed_over(read_book, read, notices):
    def adding(*row):
        return lambda book: [book.create_sheet("More").append(row), book["More"].append([2])]

    assert inputs(read_book([["seed"], [1]], edit=adding("Remarks"))) == [{"7.seed": 1}]
    assert notices == ["The sheet 'More' names no input, so it has no jobs."]
    with pytest.raises(ValueError, match="Pass one as --sheet: Sheet, More"):
        read_book([["seed"], [1]], edit=adding("seed"))
    assert inputs(read(None, "jobs.xlsx", "--sheet", "More")) == [{"7.seed": 2}]
    with pytest.raises(ValueError, match="no result for the formula in A3"):
        read_book([["seed"], [1], ["=A2+1"]])
    with pytest.raises(ValueError, match="cannot be read as a workbook"):
        read("seed\n1\n", "jobs.xlsx")


@pytest.mark.parametrize(
    ("given", "expected"),
    [
        ("width=512, 768", [512, 768]),
        ("seed=1..3,7,10..9", [1, 2, 3, 7, 10, 9]),
        ("steps=10..30:10", [10, 20, 30]),
        ("cfg=0.1..0.35:0.1", [0.1, 0.2, 0.3]),
        ("cfg=1..2", [1.0, 2.0]),
        ("sampler=Euler,heun", ["euler", "heun"]),
        ('prompt="a fox, red",1..3', ["a fox, red", "1..3"]),
        ("prompt=lines.txt", ["a fox, red", '"b" c']),
    ],
)
def test_an_axis_is_a_list_a_range_or_a_file(plan, tmp_path, monkeypatch, given, expected):
    monkeypatch.chdir(tmp_path)
    (tmp_path / "lines.txt").write_text('a fox, red\n\n"b" c\n', encoding="utf-8-sig")
    made = plan(SD15, "--each", given).batch.jobs
    assert [value for job in made for value in job.values.values()] == expected


def test_a_grid_multiplies_a_job_files_rows(read):
    made = read("prompt\na\nb\n", "jobs.csv", "--each", "seed=1..2", "--each", "width=64,80")
    assert [(job.line, *job.values.values()) for job in made] == [
        (line, text, seed, width)
        for line, text in ((2, "a"), (3, "b"))
        for seed in (1, 2)
        for width in (64, 80)
    ]


@pytest.mark.parametrize(
    ("axes", "cause"),
    [
        (["sead=1"], "--each sead: the workflow has no input"),
        (["seed=1,x"], "'x', which is not a plain number"),
        (["seed="], "it has no values"),
        (["seed=1..9999999999"], "more than 100,000 values"),
        (["cfg=1..2:0"], "more than 100,000 values"),
        (["cfg=0.5..0.9"], "needs a step"),
        (["seed=1..1000", "steps=1..1000"], "1,000,000 jobs"),
        (["seed=1", "7.seed=2"], "both set 7.seed"),
        (["4.text=a"], "the column 'prompt' and --each set the same input"),
        (["negative=absent.txt"], "No such file"),
    ],
)
def test_a_bad_axis_is_refused(read, axes, cause):
    with pytest.raises((ValueError, FileNotFoundError), match=cause):
        read("prompt\na\n", "jobs.csv", *(f"--each={axis}" for axis in axes))
