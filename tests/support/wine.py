"""Runs tests on Windows' Python and torch under Wine, laid out as ComfyUI's portable build is.

It uses only the standard library, since the Python that starts it needs no torch.
"""

import os
import shutil
import struct
import subprocess
import sys
import tempfile
from pathlib import Path

from . import CHECKOUT, comfyui_path

PYTHON = "3.12"
# The newest torch that Wine 8 is known to load. For Windows the index has only builds for CPUs.
PINS = "torch==2.11.0", "torchvision==0.26.0", "torchaudio==2.11.0"
TOOLS = "pip", "pytest==9.2.0", "openpyxl==3.1.5"
#: What install.py asks for beside that torch, so that its test needs no network.
WHEELS = "triton-windows==3.6.*", "nvidia-ml-py"
INSTALLER = "uv==0.14.0"  # pip would choose the packages for Linux
TESTS = (
    "tests/e2e/test_windows.py", "tests/backend/base", "tests/backend/batch",
    "tests/backend/store/test_bundle.py", "tests/backend/store/test_prune.py",
    "tests/backend/store/test_store.py",
    "tests/backend/regions/test_sharing.py::test_claim_ends_with_its_process_or_after_a_while",
)  # fmt: skip

HOME = CHECKOUT / ".dev" / "windows"
DRIVE = HOME / "wine" / "drive_c"
# The code page has the first of these letters, and lacks the others.
AWKWARD = DRIVE / "Büro (alt) 作業"
PORTABLE = AWKWARD / "ComfyUI_windows_portable"
EMBEDDED = PORTABLE / "python_embeded"
PLUGIN = PORTABLE / "ComfyUI" / "custom_nodes" / "warmstart"

_WINE = {
    "WINEPREFIX": str(DRIVE.parent),
    "WINEDEBUG": "-all",
    # Wine lacks functions of the C runtime that numpy calls, so it takes the one beside Python.
    # The rest would download things, add menu entries, and wait for a click after a crash.
    "WINEDLLOVERRIDES": "ucrtbase=n,b;mscoree,mshtml,winemenubuilder.exe,winedbg.exe=",
    "LC_ALL": "C.UTF-8",  # from which Wine learns how the names of files are encoded
    "KMP_AFFINITY": "disabled",  # Intel's OpenMP asks what Wine cannot answer
}


def _run(*command):
    if status := subprocess.run(command, env=os.environ | _WINE).returncode:
        sys.exit(status)


def _on_drive(path):
    return "C:\\" + "\\".join(path.relative_to(DRIVE).parts)


def _make_python(scratch):
    """With python.exe as the portable build has it, and plain.exe as an installer leaves it."""
    made = scratch / "python"
    create = "create", "--quiet", "--yes", "--platform=win-64", "--override-channels"
    _run("micromamba", *create, "--channel=conda-forge", "--prefix", made, f"python={PYTHON}")
    for library in (made / "Library" / "bin").glob("*.dll"):
        shutil.copy(library, made / "DLLs")
    (made / "DLLs" / "_wmi.pyd").unlink()  # `platform` uses it, and Wine's WMI crashes
    lacking = "import _winapi; vars(_winapi).pop('CopyFile2', None)\n"  # `shutil` can do without
    (made / "Lib" / "site-packages" / "wine.pth").write_text(lacking, encoding="utf-8")
    for folder in ("include", "libs", "lib", "bin", "Library"):
        shutil.rmtree(made / folder, ignore_errors=True)
    shutil.copy(made / "python.exe", made / "plain.exe")
    # This file makes Python ignore PYTHONPATH, the current folder and a script's folder.
    (made / "python._pth").write_text("../ComfyUI\nLib\nDLLs\n.\nimport site\n", encoding="utf-8")
    return made


def _forwarding_library(name, target):
    """A DLL without code, whose one function is another DLL's."""
    page, directory, texts = 0x1000, 40, f"{name}\0{target}\0".encode()
    tables = page + directory  # of addresses, names and numbers, with one entry each
    exports = struct.pack("<12x7I", tables + 10, 1, 1, 1, tables, tables + 4, tables + 8)
    exports += struct.pack("<2IH", tables + 11 + len(name), tables + 10, 0) + texts
    headers = struct.pack("<2s58xI4s2H12x2H", b"MZ", 64, b"PE", 0x8664, 1, 240, 0x2022)
    headers += struct.pack("<H22xQ2I8xH6x2I4x2H", 0x20B, 2**32, page, page, 6, 2 * page, page, 3, 0)
    headers += struct.pack("<36x3I120x", 16, page, len(exports))
    headers += struct.pack("<8s4I12xI", b".edata", page, page, page, page, 0x40000040)
    return headers.ljust(page, b"\0") + exports.ljust(page, b"\0")


def _adjust_wine():
    (temp := AWKWARD / "Temp").mkdir(parents=True)
    for name in ("TEMP", "TMP"):
        _run("wine", "reg", "add", r"HKCU\Environment", "/f", "/v", name, "/d", _on_drive(temp))
    # Wine 8 lacks this one, from which safetensors and all else in Rust take random numbers.
    library = DRIVE / "windows" / "system32" / "bcryptprimitives.dll"
    if not library.exists():
        library.write_bytes(_forwarding_library("ProcessPrng", "advapi32.SystemFunction036"))


def _install(scratch, python, requirements):
    pip = sys.executable, "-m", "pip", "--quiet"
    _run(*pip, "install", "--target", scratch / "uv", INSTALLER)
    _run(
        scratch / "uv" / "bin" / "uv", "pip", "install", "--quiet", "--no-cache",
        "--python", sys.executable, "--python-platform=windows", f"--python-version={PYTHON}",
        "--target", python / "Lib" / "site-packages", *requirements,
    )  # fmt: skip
    for_windows = "--platform=win_amd64", f"--python-version={PYTHON}", "--no-deps"
    _run(*pip, "download", *for_windows, "--dest", python / "wheels", *WHEELS)


def set_up(requirements):
    wanted = "\n".join([PYTHON, str(comfyui_path()), *requirements, *WHEELS])
    stamp = HOME / "installed.txt"
    if stamp.exists() and stamp.read_text(encoding="utf-8") == wanted:
        return
    if missing := [name for name in ("wine", "micromamba") if shutil.which(name) is None]:
        sys.exit(f"{' and '.join(missing)} must be installed to test for Windows.")
    print(f"Installing Windows' Python, torch and ComfyUI in {HOME}: about 3 GB, once", flush=True)
    shutil.rmtree(HOME, ignore_errors=True)
    HOME.mkdir(parents=True)
    _run("wine", "winecfg", "-v", "win10")
    _adjust_wine()
    unwanted = shutil.ignore_patterns(".git", "__pycache__")
    shutil.copytree(comfyui_path(), PORTABLE / "ComfyUI", ignore=_users_files(unwanted))
    with tempfile.TemporaryDirectory(dir=HOME) as name:
        python = _make_python(Path(name))
        _install(Path(name), python, requirements)
        python.rename(EMBEDDED)
    stamp.write_text(wanted, encoding="utf-8")


def _users_files(others):
    """COMFYUI_PATH may name a ComfyUI in use, with all its models."""
    theirs = {"models", "custom_nodes", "input", "output", "user", "venv", ".venv"}
    top = str(comfyui_path())
    return lambda folder, names: others(folder, names) | (theirs if folder == top else set())


def copy_plugin():
    """The seeded models stay from one run to the next."""
    for old in PLUGIN.glob("[!.]*"):
        shutil.rmtree(old) if old.is_dir() else old.unlink()
    unwanted = shutil.ignore_patterns(".*", "node_modules", "__pycache__")
    shutil.copytree(CHECKOUT, PLUGIN, ignore=unwanted, dirs_exist_ok=True)


def main(arguments):
    if sys.platform != "linux":
        sys.exit("This needs Linux. On Windows itself, run `python dev.py test`.")
    lines = os.environ["COMFYUI_REQUIREMENTS"].splitlines()
    set_up([*filter(None, (line.partition("#")[0].strip() for line in lines)), *PINS, *TOOLS])
    copy_plugin()
    env = {name: value for name, value in os.environ.items() if not name.startswith("PYTHON")}
    env |= _WINE | {"COMFYUI_PATH": _on_drive(PORTABLE / "ComfyUI")}
    env |= {"PYTHONPATH": _on_drive(PLUGIN / "tests"), "PORTABLE_BUILD": _on_drive(PORTABLE)}
    chosen = any((CHECKOUT / it.partition("::")[0]).exists() for it in arguments)
    pytest = "-m", "pytest", "-p", "no:cacheprovider", *arguments, *(() if chosen else TESTS)
    # Each system call goes to Wine's server and back. On a busy machine one core does that faster.
    os.sched_setaffinity(0, [max(os.sched_getaffinity(0))])
    # Without a console, Windows' Python takes only pipes as its standard streams.
    with subprocess.Popen(
        ["wine", EMBEDDED / "plain.exe", *pytest], cwd=PLUGIN, env=env,
        stdin=subprocess.PIPE, stdout=subprocess.PIPE, stderr=subprocess.STDOUT,
    ) as tests:  # fmt: skip
        while printed := tests.stdout.read1():
            print(printed.decode("cp1252", "replace"), end="", flush=True)
    return tests.returncode


if __name__ == "__main__":
    sys.exit(main(sys.argv[1:]))
