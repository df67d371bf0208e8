import pytest

from warmstart.base.override import Override, is_replaced


class Greeter:
    def greet(self):
        return "plain"


def adding(word):
    return lambda original, args, kwargs: f"{word} {original(*args, **kwargs)}"


def test_latest_override_answers_first_unless_it_is_innermost():
    greeter = Greeter()
    with Override(greeter, "greet", adding("a")), Override(greeter, "greet", adding("b")):
        with Override(greeter, "greet", adding("c"), innermost=True):
            assert greeter.greet() == greeter.greet() == "b a c plain"
            assert not is_replaced(greeter, "greet")
        assert greeter.greet() == "b a plain"
    assert not vars(greeter)


def test_handler_sees_the_object_unaltered_in_every_call():
    greeter = Greeter()
    with Override(greeter, "greet", lambda *_: (dict(vars(greeter)), greeter.greet())):
        assert greeter.greet() == greeter.greet() == ({}, "plain")


def test_patch_around_an_override_outlives_it():
    greeter = Greeter()
    with (first := Override(greeter, "greet", adding("a"))):
        covered = greeter.greet
        greeter.greet = patch = lambda: f"patched {covered()}"
        assert greeter.greet() == "patched a plain"
    with Override(greeter, "greet", adding("b")):
        assert greeter.greet() == "b patched plain"
        assert is_replaced(greeter, "greet")
    assert greeter.greet is patch
    with pytest.raises(RuntimeError, match="a second time"):
        first.__enter__()
