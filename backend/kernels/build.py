"""Has Triton build a kernel for a kind of GPU, which need not be here, and reads the result."""

import json
import re
import threading
from collections.abc import Iterable, Mapping, Sequence
from concurrent.futures import Future, ThreadPoolExecutor
from pathlib import Path
from pkgutil import resolve_name
from tempfile import TemporaryDirectory
from typing import Any

import triton
from triton.backends.compiler import GPUTarget

from ..base.errors import Unsupported
from ..base.machine import cores
from ..store import scratch
from .binaries import CODES, MAP, Binary, Form, Target

_SCRATCH = "QQ"  # Triton gives each kernel two more pointers, which ours never use
#: What a plain launch does not provide. Each must be off, or absent.
_EXTRAS = ("global_scratch_size", "profile_scratch_size", "launch_cooperative_grid", "launch_pdl")
_IN_LLVM = {"i32": "i", "i64": "q", "float": "f", "double": "d", "ptr": "q"}
_MOST_THREADS = 4
_one_at_a_time = threading.Lock()  # since Triton's settings are the whole process's


def build(forms: Sequence[Form], target: Target) -> list[Future[Binary]]:
    """All are done. Triton's passes and its assembler leave Python free for other threads."""
    # Triton's own cache has long paths and no checksums, so it only serves as scratch.
    with (
        _one_at_a_time,
        scratch.plain_temp_folder(),
        TemporaryDirectory(prefix="ws") as folder,
        triton.knobs.cache.scope(),
    ):
        triton.knobs.cache.dir = folder
        with ThreadPoolExecutor(min(max(cores() // 2, 1), _MOST_THREADS)) as threads:
            return [threads.submit(_build, form, target) for form in forms]


def _build(form: Form, target: Target) -> Binary:
    kernel = resolve_name(form.kernel)
    constants, types, multiples = dict(form.constants), {}, {}
    for index, (name, trait) in enumerate(zip(kernel.arg_names, form.types, strict=False)):
        types[name], _, multiple = trait.partition(":")
        if multiple:
            multiples[index,] = [["tt.divisibility", int(multiple)]]
        elif trait == "1":
            constants[name] = 1
    signature = {n: "constexpr" if n in constants else types[n] for n in kernel.arg_names}
    make_source = _gluon_source if kernel.is_gluon() else triton.compiler.ASTSource
    source = make_source(kernel, signature, constants, multiples)
    options = {"num_warps": form.warps, "num_stages": form.stages, "enable_fp_fusion": True}
    compiled = triton.compile(source, GPUTarget(*target), options)
    return read(compiled.metadata_group, (t for t in signature.values() if t != "constexpr"))


def _gluon_source(kernel: Any, signature: dict[str, str], *rest: Any) -> Any:
    """There a descriptor's type also says how its tiles lie in shared memory."""
    from triton.experimental.gluon import _runtime, language

    def with_layout(kind: str) -> str:
        if not kind.startswith("tensordesc"):
            return kind
        tile = triton.language.str_to_ty(kind, None).block_type
        layout = language.NVMMASharedLayout.get_default_for(tile.shape, tile.element_ty)
        return f"{kind[:-1]},{layout!r}>"

    laid_out = {name: with_layout(kind) for name, kind in signature.items()}
    return _runtime.GluonASTSource(kernel, laid_out, *rest)


def read(files: Mapping[str, str], types: Iterable[str]) -> Binary:
    """From the files of one compile. Raises `Unsupported` if `driver` could not launch it."""
    by_kind = {Path(name).suffix: Path(path) for name, path in files.items()}
    facts = json.loads(by_kind[".json"].read_bytes())
    if facts["num_ctas"] != 1 or any(map(facts.get, _EXTRAS)):
        raise Unsupported("its launch needs more than a grid")
    parameters, maps = "".join(map(_codes, types)), facts.get("tensordesc_meta") or []
    # A launch with other parameters than the code reads would end the process.
    declared = _declared(by_kind[".llir"].read_text(encoding="utf-8"), facts["name"])
    if declared != (parameters + _SCRATCH).lower() or len(maps) != parameters.count(MAP):
        raise Unsupported("this Triton passes a kernel's arguments in an unknown way")
    image = (by_kind.get(".cubin") or by_kind[".hsaco"]).read_bytes()
    threads = facts["num_warps"] * facts["target"]["warp_size"]
    return Binary(facts["name"], parameters + _SCRATCH, threads, facts["shared"], maps, image)


def _codes(kind: Any) -> str:
    if kind.startswith("tensordesc"):
        rank = kind.count(",") + 1
        return MAP + "i" * rank + "q" * rank
    return "Q" if kind.startswith("*") else CODES.get(kind, "?")


def _declared(llvm: str, name: str) -> str:
    """The parameters of the compiled function, in lower case since LLVM knows no signs."""
    line = next(x for x in llvm.splitlines() if x.startswith("define") and f"@{name}(" in x)
    listed = re.findall(r"(\w+)([^%]*)%[\w.]+[,)] ?", line.partition(f"@{name}(")[2])
    return "".join(
        MAP.lower() if "byval([128 x i8])" in rest else _IN_LLVM.get(kind, "!")
        for kind, rest in listed
    )
