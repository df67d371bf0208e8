"""The manual names only what exists, leaves out no public name, and shows the recorded figures."""

import ast
import io
import re
from functools import cache

import pytest
from benchmarks import tables

from support import CHECKOUT, comfyui_path
from warmstart.base.options import PARTS
from warmstart.base.status import COUNTERS

MANUAL = [CHECKOUT / "README.md", *sorted(CHECKOUT.glob("docs/*.md"))]
PAGES = [*MANUAL, CHECKOUT / "CHANGELOG.md", *sorted(CHECKOUT.glob("web/docs/*/en.md"))]
PRODUCT = ("*.py", "backend/**/*.py", "nodes/**/*.py", "web/*.js")
TOOLS = ("tests/*/**/*.py", "tests/conftest.py")
OPTION, VARIABLE = r"(?<![\w-])--[a-z][a-z-]+", r"\b[A-Z]{3,}(?:_[A-Z]{2,})+\b"
NODE_ID, ROUTE = r"\bWarmstart[A-Z]\w+", r"(?:GET|POST) /warmstart/([\w/]+)"
CODE = r"(?s)```.*?```|`[^`]+`"
#: Names that other programs read, and that our source therefore never spells.
FOREIGN = {"CUDA_VISIBLE_DEVICES"}
#: Warmstart sets these for its own child processes. No user does.
PRIVATE = {"WARMSTART_SAME_BITS"}

each_page = pytest.mark.parametrize(
    "page", PAGES, ids=lambda page: page.relative_to(CHECKOUT).as_posix()
)


def read(path):
    return path.read_text(encoding="utf-8")


def files(patterns):
    return [path for pattern in patterns for path in CHECKOUT.glob(pattern)]


@cache
def source(patterns):
    return "\n".join(map(read, files(patterns)))


@cache
def texts():
    """The product's strings, each on one line, and with … for a value that is filled in."""
    found = []
    for path in files(PRODUCT):
        if path.suffix == ".js":
            found += re.sub(r"\$\{.*?\}", "…", read(path)).splitlines()
            continue
        for node in ast.walk(ast.parse(read(path))):
            if isinstance(node, ast.JoinedStr):
                parts = (p.value if isinstance(p, ast.Constant) else "…" for p in node.values)
                found.append("".join(parts))
            elif isinstance(node, ast.Constant) and isinstance(node.value, str):
                found.append(node.value.replace("%s", "…"))
    return found


def is_said(quote):
    pattern = re.compile(".*".join(map(re.escape, quote.split("…"))))
    return any(map(pattern.search, texts()))


def prose(page):
    return " ".join(re.sub(CODE, "", read(page)).split())


def anchors(page):
    headings = re.findall(r"(?m)^#+ (.+)", re.sub(r"(?s)```.*?```", "", read(page)))
    return {re.sub(r"[^\w -]", "", heading.lower()).replace(" ", "-") for heading in headings}


@each_page
def test_links_lead_to_a_file_and_a_heading(page):
    for link in re.findall(r"\]\((?!https?:)([^)]+)\)", read(page)):
        name, _, anchor = link.partition("#")
        target = page.parent / name if name else page
        assert target.exists(), link
        assert not anchor or anchor in anchors(target), link


@each_page
def test_paths_in_the_checkout_exist(page):
    paths = re.findall(r"`((?:backend|nodes|tests|web|workflows)/[\w./]*)`", read(page))
    assert [path for path in paths if not (CHECKOUT / path).exists()] == []


def test_pages_that_the_source_points_to_exist():
    names = set(re.findall(r"\bdocs/\w+\.md", source(PRODUCT + TOOLS)))
    assert [name for name in names if not (CHECKOUT / name).exists()] == []


@each_page
def test_quoted_messages_are_the_products(page):
    quotes = re.findall(r'"([^"]+)"', prose(page))
    assert [quote for quote in quotes if not is_said(quote)] == []


def test_bold_labels_in_the_guide_are_the_panels():
    labels = re.findall(r"\*\*(.+?)\*\*", prose(CHECKOUT / "docs" / "guide.md"))
    assert labels
    assert [label for label in labels if not is_said(label)] == []


@each_page
def test_options_variables_node_ids_and_routes_exist(page):
    text, ours = read(page), source(PRODUCT + TOOLS)
    options = set(re.findall(OPTION, ours + read(comfyui_path() / "comfy" / "cli_args.py")))
    assert set(re.findall(OPTION, text)) <= options
    assert set(re.findall(VARIABLE, text)) <= set(re.findall(VARIABLE, ours)) | FOREIGN
    assert set(re.findall(NODE_ID, text)) <= set(re.findall(NODE_ID, source(PRODUCT)))
    assert set(re.findall(ROUTE, text)) <= {it.removeprefix("/warmstart/") for it in texts()}


def test_inputs_and_fields_in_the_reference_exist():
    names = set(re.findall(r"`([a-z][a-z0-9_]*)`", read(CHECKOUT / "docs" / "reference.md")))
    assert names <= set(re.findall(r"\w+", source(PRODUCT)))


def test_every_public_name_is_in_the_manual():
    ours = source(("backend/**/*.py", "nodes/**/*.py"))
    nodes = {folder.name for folder in CHECKOUT.glob("web/docs/*")}
    options = set(re.findall(r'add(?:_argument)?\(\s*"(--[a-z-]+)"', ours))
    variables = set(re.findall(r'"(WARMSTART_[A-Z_]+)"', ours)) - PRIVATE
    assert nodes and options and variables
    shown = set(re.findall(r"[\w-]+", "\n".join(map(read, MANUAL))))
    assert {*nodes, *options, *variables, *PARTS, *COUNTERS} <= shown


@pytest.mark.parametrize("page", tables.PAGES, ids=lambda page: page.name)
def test_tables_show_the_recorded_figures(page):
    assert "<!-- end -->" in read(page)
    assert read(page) == tables.filled(read(page)), "run `python dev.py benchmark tables`"


def test_every_file_of_results_has_a_table():
    page = read(CHECKOUT / "docs" / "benchmarks.md")
    for path in tables.RESULTS.glob("*.json"):
        kind, dash, _ = path.stem.partition("-")
        assert dash and f"<!-- {kind} -->" in page, f"{path.name} is not named KIND-LABEL.json"


def test_charts_show_the_recorded_figures():
    """Only their words and numbers are compared, since positions depend on the machine's fonts."""
    charts, words = tables.charts(), re.compile(r">([^<>]+)</text>")
    assert set(charts) == set(tables.RESULTS.glob("*.svg"))
    for path, run in charts.items():
        tables.draw(run, drawn := io.StringIO())
        assert words.findall(read(path)) == words.findall(drawn.getvalue()) != []
