import pytest

from warmstart.base.options import Options


def test_auto_follows_the_environment(monkeypatch):
    monkeypatch.delenv("WARMSTART_WHEN", raising=False)
    assert Options.resolve().background
    assert not Options.resolve("before_sampling").background
    monkeypatch.setenv("WARMSTART_WHEN", " Before_Sampling ")
    assert not Options.resolve().background
    assert Options.resolve("background").background


def test_parts_can_be_switched_off(monkeypatch):
    monkeypatch.setenv("WARMSTART_DISABLE", "graphs, Kernels")
    assert Options.resolve().disabled == {"graphs", "kernels"}


@pytest.mark.parametrize("name", ["WARMSTART_WHEN", "WARMSTART_DISABLE"])
def test_unknown_value_is_named_with_the_choices(monkeypatch, name):
    monkeypatch.setenv(name, "later")
    with pytest.raises(ValueError, match=f"{name} is 'later'. Use one of: "):
        Options.resolve()
