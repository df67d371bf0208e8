import argparse
import json
from types import SimpleNamespace

import pytest

from warmstart import cli
from warmstart.batch import command
from warmstart.batch.output.results import Results
from warmstart.batch.plan import Order
from warmstart.batch.scheduler import Ready


@pytest.fixture(scope="session")
def node_types(cpu_server):
    return cpu_server.request("/object_info")


@pytest.fixture
def url(cpu_server):
    return f"http://127.0.0.1:{cpu_server.port}"


@pytest.fixture
def run(capsys):
    def run(*arguments, status=0):
        code = cli.main(["run", "--json", *map(str, arguments)])
        printed = json.loads(capsys.readouterr().out)
        assert code == status, printed
        return printed

    return run


@pytest.fixture
def notices():
    return []


@pytest.fixture
def plan(node_types, tmp_path, notices):
    """What the command would do with a workflow, which is a path or JSON, and its options."""

    def plan(workflow, *options, types=node_types):
        if isinstance(workflow, dict):
            (tmp_path / "workflow.json").write_text(json.dumps(workflow), encoding="utf-8")
            workflow = tmp_path / "workflow.json"
        command.add_arguments(parser := argparse.ArgumentParser())
        order = Order(parser.parse_args([str(it) for it in (workflow, *options)]))
        without_files = SimpleNamespace(model_stamp=lambda _: None, input_stamp=lambda _: None)
        results = Results(tmp_path / "out", read_only=True)
        return order.plan(Ready(without_files, types), results, notices.append)

    return plan
