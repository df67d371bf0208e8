"""What an installer reads: the registry's metadata, the archive and the requirements."""

import runpy

import pytest
import tomllib
from packaging.requirements import Requirement

import warmstart
from support import CHECKOUT, installs

LINUX = {"sys_platform": "linux", "platform_machine": "x86_64"}
WINDOWS = {"sys_platform": "win32", "platform_machine": "AMD64"}
MAC = {"sys_platform": "darwin", "platform_machine": "arm64"}
installer = runpy.run_path(str(CHECKOUT / "install.py"))
requirements = installer["requirements"]


def on(system, lines):
    parsed = [Requirement(line) for line in lines if line and not line.startswith("#")]
    return [f"{r.name}{r.specifier}" for r in parsed if r.marker.evaluate(system)]


def test_requirements_name_each_systems_triton_and_never_torch():
    lines = (CHECKOUT / "requirements.txt").read_text(encoding="utf-8").splitlines()
    assert on(LINUX, lines) == ["triton", "nvidia-ml-py"]
    assert on(WINDOWS, lines) == ["triton-windows", "nvidia-ml-py"]
    assert on(MAC, lines) == []


@pytest.mark.parametrize(
    ("system", "torch_version", "torch_requires", "expected"),
    [
        (LINUX, "2.11.0", ['triton==3.6.0; platform_system == "Linux"'], "triton==3.6.*"),
        (LINUX, "2.99.0", ["sympy", "triton~=4.1.0"], "triton==4.1.*"),
        (WINDOWS, "2.11.0+cu130", ["sympy"], "triton-windows==3.6.*"),
        (WINDOWS, "2.14.1+cu130", [], "triton-windows==3.8.*"),
        (WINDOWS, "2.16.0+cu132", [], "triton-windows==3.9.*"),
        (WINDOWS, "2.99.0+cu130", [], "triton-windows"),
    ],
)
def test_installer_picks_the_triton_for_the_torch(system, torch_version, torch_requires, expected):
    wanted = requirements(torch_version, torch_requires, for_nvidia=True)
    assert on(system, wanted) == [expected, "nvidia-ml-py"]


def test_installer_can_settle_for_an_earlier_triton_but_no_later_one():
    wanted = installer["or_earlier"](requirements("2.16.0", [], for_nvidia=True))
    (allowed,) = (it.specifier for it in map(Requirement, wanted) if it.name == "triton-windows")
    assert list(allowed.filter(["3.8.0.post29", "3.9.1.post31", "3.10.0"])) == [
        "3.8.0.post29", "3.9.1.post31",
    ]  # fmt: skip


def test_installer_leaves_another_vendors_triton_alone():
    assert requirements("2.11.0+rocm7.2", ["triton-rocm==3.6.0"], for_nvidia=False) == []


def test_registry_accepts_the_metadata_and_the_archive_has_all_that_runs(tmp_path):
    archive = installs.unpack_archive(tmp_path / "archive", tmp_path)
    said = installs.comfy("node", "validate", cwd=tmp_path / "source", home=tmp_path)
    assert ("All validation checks passed" in said, "warning" in said.lower()) == (True, False)
    settings = tomllib.loads((archive / "pyproject.toml").read_text(encoding="utf-8"))
    assert settings["project"]["version"] == warmstart.__version__
    assert settings["tool"]["comfy"]["DisplayName"] == "Warmstart"
    kept = {path.name for path in archive.iterdir()}
    assert {"__init__.py", "install.py", "requirements.txt", "LICENSE", "web", "workflows"} <= kept
    assert "tests" not in kept
