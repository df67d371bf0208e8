import json

import pytest

from warmstart import cli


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
