"""The `warmstart` command."""

import argparse
import json
import sys
import time
from collections.abc import Mapping, Sequence
from dataclasses import asdict
from pathlib import Path
from typing import Any

from . import __version__, doctor
from .base.console import Outcome, absolute_path, printable
from .base.errors import Unsupported
from .base.options import comfyui_store, store_override, user_store
from .batch import command as batch
from .store import bundle, prune
from .store.prune import Condition, Item
from .store.store import Store


def main(arguments: Sequence[str] | None = None, checkout: Path | None = None) -> int:
    """Returns 0, 1 if something is wrong or was refused, or 130 for an interrupted batch.

    Bad usage exits with 2.
    """
    args = _parse(list(sys.argv[1:] if arguments is None else arguments), checkout)
    try:
        outcome = args.run(args)
    except (OSError, ValueError, Unsupported) as error:
        cause = str(error)
        if isinstance(error, OSError) and error.filename:
            cause = f"{error.filename}: {error.strerror}"
        outcome = Outcome({"error": cause}, [], exit_status=1, complaint=cause)
    for line in [json.dumps(outcome.data)] if args.json else outcome.lines:
        print(printable(line), flush=True)
    if outcome.complaint and not args.json:
        print(printable(f"warmstart: {outcome.complaint}."), file=sys.stderr)
    return int(outcome.exit_status)


def _parse(words: list[str], checkout: Path | None) -> argparse.Namespace:
    end = words.index("--") if words[:1] == ["run"] and "--" in words else len(words)
    args = _parser().parse_args(words[:end])
    args.flags, args.checkout = words[end + 1 :], checkout
    if args.run is not batch.run:  # which leaves the store to the ComfyUI that it uses
        comfyui = getattr(args, "comfyui", None)
        args.store = args.store or store_override()
        args.store = args.store or (
            comfyui_store(comfyui / "user") if comfyui else _nearest_store(checkout)
        )
        if args.store is None and checkout is None:  # installed as a package, for `compile`
            args.store = user_store()
    return args


def _nearest_store(checkout: Path | None) -> Path | None:
    """Of the ComfyUI that the checkout is installed in, or else of the current folder."""
    bases = [checkout.parent.parent] if checkout and checkout.parent.name == "custom_nodes" else []
    found = [base for base in (*bases, Path.cwd()) if (base / "custom_nodes").is_dir()]
    return comfyui_store(found[0] / "user") if found else None


def _parser() -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(
        prog="warmstart", description="Runs batches, and looks after Warmstart."
    )
    parser.add_argument("--version", action="version", version=f"%(prog)s {__version__}")
    commands = parser.add_subparsers(required=True, metavar="command")

    def add(group: Any, name: str, run: Any) -> argparse.ArgumentParser:
        command: argparse.ArgumentParser = group.add_parser(
            name, help=run.__doc__, description=run.__doc__
        )
        command.set_defaults(run=run)
        command.add_argument("--json", action="store_true", help="print one JSON object")
        command.add_argument(
            "--store", type=absolute_path, metavar="FOLDER", help="the store's folder"
        )
        return command

    add(commands, "doctor", _doctor).add_argument(
        "--comfyui", type=absolute_path, metavar="FOLDER", help="the ComfyUI to check"
    )
    batch.add_arguments(add(commands, "run", batch.run))
    cache = commands.add_parser("cache", help="Works on the store of compiled code.")
    actions = cache.add_subparsers(required=True, metavar="action")
    add(actions, "list", _list)
    add(actions, "verify", _verify)
    trim = add(actions, "prune", _prune)
    trim.add_argument("--to", metavar="SIZE", help="such as 500MB; by default the store's limit")
    trim.add_argument("--unusable", action="store_true", help="also those for other machines")
    trim.add_argument("--dry-run", action="store_true", help="only say what would go")
    export = add(actions, "export", _export)
    export.add_argument("file", type=absolute_path)
    export.add_argument("ids", nargs="*", help="entries; by default all that are whole")
    export.add_argument("--force", action="store_true", help="replace the file")
    load = add(actions, "import", _import)
    load.add_argument("file", type=absolute_path)
    load.add_argument("--trust", action="store_true", help="accept that its code will be run")
    return parser


def _doctor(args: argparse.Namespace) -> Outcome:
    """Checks torch, Triton, the compiler, the GPU, the store and ComfyUI."""
    checks = [doctor.Check("Warmstart", doctor.State.OK, __version__), *doctor.examine(args.store)]
    checks += doctor.examine_comfyui(batch.nearest_comfyui(args), args.checkout)
    lines = [f"{check.state.value:8}{check.name}: {check.detail}" for check in checks]
    failed = any(check.state is doctor.State.FAILED for check in checks)
    return Outcome({"checks": [asdict(check) for check in checks]}, lines, failed)


def _store(args: argparse.Namespace) -> Store:
    if args.store is None:
        raise ValueError("the store's folder is not known. Pass --store or set WARMSTART_CACHE_DIR")
    return Store(args.store)


def _misfit(built: Mapping[str, str]) -> str | None:
    try:
        from .torchutil import environment
    except Exception as error:
        raise ValueError(f"torch cannot be imported ({error}). Run `warmstart doctor`") from error
    return environment.misfit(built)


def _row(item: Item) -> str:
    used = time.strftime("%Y-%m-%d", time.localtime(item.last_used))
    remark = f"damaged: {item.problem}" if item.condition is Condition.DAMAGED else item.problem
    name = item.name if item.name.startswith(item.block) else f"{item.name}: {item.block}"
    parts = (item.id, f"{_size(item.bytes):>9}", used, name, remark and f"({remark})")
    return "  ".join(filter(None, parts))


def _size(size: int) -> str:
    return f"{size / 2**20:.1f} MiB"


def _list(args: argparse.Namespace) -> Outcome:
    """Lists the entries, and says why this machine cannot use some."""
    store = _store(args)
    try:
        items, remark = prune.listing(store, _misfit), []
    except ValueError as error:
        items, remark = prune.listing(store), [f"Not compared with this machine: {error}."]
    data = prune.overview(store, items) | {"compared": not remark}
    used = f"{_size(data['bytes'])} of {_size(data['limit'])}"
    summary = f"{len(items)} entries, {used}, in {store.root}"
    return Outcome(data, [*map(_row, items), summary, *remark])


def _verify(args: argparse.Namespace) -> Outcome:
    """Checks every entry against its checksums, and changes nothing."""
    items = prune.listing(_store(args), verify=True)
    bad = [item for item in items if item.problem]
    summary = f"{len(items) - len(bad)} of {len(items)} entries are whole."
    summary += " `cache prune` removes damaged ones." if bad else ""
    data = {"checked": len(items), "bad": [item.describe() for item in bad]}
    return Outcome(data, [*map(_row, bad), summary], bool(bad))


def _prune(args: argparse.Namespace) -> Outcome:
    """Removes damaged entries, and the least recently used entries and kernels beyond a size."""
    store, size = _store(args), prune.limit() if args.to is None else prune.parse_size(args.to)
    items = prune.listing(store, _misfit if args.unusable else None, verify=True)
    useless = Condition.DAMAGED, Condition.FOREIGN
    doomed = [item for item in items if item.condition in useless]
    kept = [item for item in items if item.condition not in useless]
    doomed += prune.over_limit([*kept, *prune.kernel_files(store)], size)
    if not args.dry_run:
        if stuck := len(doomed) - len(prune.remove(store, doomed)):
            raise ValueError(f"{stuck} of {len(doomed)} entries and files could not be removed")
        prune.remove_leftovers(store)
        prune.trim_scratch(size)
    verb, freed = "would go" if args.dry_run else "removed", sum(item.bytes for item in doomed)
    entries = [item for item in doomed if not item.is_kernel_file]
    kernels = len(doomed) - len(entries)
    what = f"{len(entries)} entries" + (f" and {kernels} kernel files" if kernels else "")
    removed = [item.describe() for item in entries]
    data = {"removed": removed, "kernel_files": kernels, "dry_run": args.dry_run}
    return Outcome(data, [*map(_row, entries), f"{what} {verb}, {_size(freed)}"])


def _export(args: argparse.Namespace) -> Outcome:
    """Writes entries to a bundle, for another machine."""
    store = _store(args)
    if args.file.exists() and not args.force:
        raise ValueError(f"{args.file} exists. Pass --force to replace it")
    items = prune.listing(store, verify=True)
    whole = dict.fromkeys(item.id for item in items if not item.problem)
    if missing := [name for name in args.ids if name not in whole]:
        raise ValueError(f"the store has no whole entry {missing[0]!r}. See `cache list`")
    if not (ids := list(dict.fromkeys(args.ids) or whole)):
        raise ValueError(f"{store.root} has no whole entry to export")
    if not args.file.parent.is_dir():
        raise ValueError(f"there is no folder {args.file.parent}")
    bundle.export(store, args.file, ids)
    skipped = 0 if args.ids else len(items) - len(whole)
    summary = f"{len(ids)} entries written to {args.file}"
    summary += f"; {skipped} that are not whole were left out" if skipped else ""
    return Outcome({"file": str(args.file), "entries": ids, "skipped": skipped}, [summary])


def _import(args: argparse.Namespace) -> Outcome:
    """Adds a bundle's entries to the store."""
    store = _store(args)
    if not args.trust:
        raise ValueError(
            "a bundle is code, and ComfyUI will run it. Pass --trust if you would install a plugin "
            "from whoever made it"
        )
    try:
        ids = bundle.import_trusted(store, args.file, prune.limit())
    except bundle.BadBundle as error:
        raise ValueError(f"{args.file.name} was not imported: {error}") from None
    return Outcome({"entries": ids}, [f"{len(ids)} entries imported into {store.root}"])
