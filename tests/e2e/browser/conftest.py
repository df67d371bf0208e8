import pytest

pytest.importorskip("playwright", reason="`python dev.py test` installs it")


@pytest.fixture
def ui(frontend):
    """The module's page. No test may leave an error of ours in its console."""
    yield frontend
    errors = frontend.take_errors()
    assert not errors, "\n".join(errors)
