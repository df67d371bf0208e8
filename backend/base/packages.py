"""Tells whose code a module is."""

import sys

# Their versions are part of every key, so their code and state need no guards of their own.
LIBRARIES = sys.stdlib_module_names | frozenset(
    {"torch", "functorch", "torchgen", "triton", "warmstart"}
    | {"sympy", "mpmath", "numpy", "optree", "typing_extensions"}  # what torch itself calls
)


def package_of(module_name: str | None) -> str:
    return (module_name or "builtins").partition(".")[0]
