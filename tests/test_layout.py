"""Imports go one way, private torch stays in one package, and importing us changes nothing."""

import ast
import re
import subprocess
import sys

import tomllib

from support import CHECKOUT

OWN_IMPORTS = {
    "diffusers": {"diffusers"},
    "batch": {"tqdm"},
    "graph": {"PIL"},
    "output": {"comfy_cli", "filelock"},
    "tables": {"openpyxl"},
    "ray": {"packaging", "ray"},
    "store": {"filelock"},
}


def sources(folder):
    return {path: path.read_text(encoding="utf-8") for path in (CHECKOUT / folder).rglob("*.py")}


def imports(text):
    """Pairs of the number of leading dots and the module's name."""
    for node in ast.walk(ast.parse(text)):
        if isinstance(node, ast.ImportFrom):
            yield node.level, node.module or ""
        elif isinstance(node, ast.Import):
            yield from ((0, alias.name) for alias in node.names)


def test_backend_imports_only_torch_triton_and_itself():
    allowed = {*sys.stdlib_module_names, "psutil", "torch", "triton", "warmstart"}
    for path, text in sources("backend").items():
        depth = len(path.relative_to(CHECKOUT / "backend").parts)
        own = OWN_IMPORTS.get(path.parent.name, set())
        for level, name in imports(text):
            assert level <= depth if level else name.partition(".")[0] in allowed | own, (
                path,
                name,
            )


def test_nodes_reach_the_backend_only_as_warmstart():
    for path, text in sources("nodes").items():
        depth = len(path.relative_to(CHECKOUT / "nodes").parts)
        assert all(
            level <= depth and not name.startswith("backend") for level, name in imports(text)
        ), path


def test_only_three_packages_use_private_torch():
    private = re.compile(
        r"torch(\.\w+)*\._[a-zA-Z]|torch\.fx\.experimental|\._(modules|parameters)\b"
    )
    for path, text in (sources("backend") | sources("nodes")).items():
        assert {"torchutil", "compiler", "graphs"} & set(
            path.relative_to(CHECKOUT).parts
        ) or not private.search(text), path


LOAD_AND_COMPARE = """
import asyncio, os, sys
import support
support.import_comfyui()
import comfy.model_patcher, comfy.ops, comfy.samplers, nodes, server, torch
import comfy.ldm.modules.attention, comfy_api.latest

def state():
    owners = [torch, torch.nn.functional, torch.nn.Module, comfy.model_patcher.ModelPatcher]
    owners += [module for name, module in sys.modules.items() if name in loaded]
    flags = torch.backends.cudnn.benchmark, torch.get_float32_matmul_precision()
    return dict(os.environ), list(sys.path), flags, [dict(vars(owner)) for owner in owners]

loaded = {name for name in sys.modules if name.startswith("comfy.")}
before, modules = state(), set(sys.modules)
assert asyncio.run(nodes.load_custom_node(str(support.CHECKOUT)))
assert "WarmstartCompileModel" in nodes.NODE_CLASS_MAPPINGS
assert state() == before
assert not [name for name in sys.modules.keys() - modules if name.startswith(("torch", "triton"))]
"""


def test_loading_the_plugin_changes_nothing_and_imports_no_compiler():
    command = [sys.executable, "-c", LOAD_AND_COMPARE]
    done = subprocess.run(command, cwd=CHECKOUT / "tests", capture_output=True, text=True)
    assert done.returncode == 0, done.stderr


def test_the_wheel_lists_every_package():
    settings = tomllib.loads((CHECKOUT / "pyproject.toml").read_text("utf-8"))
    listed = [name.partition(".")[2] for name in settings["tool"]["setuptools"]["packages"][1:]]
    assert sorted(listed) == sorted(
        ".".join(p.relative_to(CHECKOUT).parts[1:-1])
        for p in CHECKOUT.glob("backend/*/**/__init__.py")
    )
