"""Runs a batch from its arguments to its summary."""

import argparse
import os
import signal
import threading
import urllib.parse
from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack, closing, contextmanager, suppress
from pathlib import Path

from ..base.console import Outcome, absolute_path
from ..base.options import path_in
from .client import Client, Lost, Rejected
from .output.results import Results
from .plan import Order
from .report import Report
from .scheduler import Scheduler, Worker
from .servers import RESERVED_FLAGS, CannotStart, Install, RunningServer, StartedServer, flag_value

USUAL_SERVER = "http://127.0.0.1:8188"
_INTERRUPTED = 130


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.epilog = "Whatever follows -- is passed to ComfyUI, as in: -- --cpu"
    add = parser.add_argument
    add("workflow", type=absolute_path, help="in the API format or the UI's, or a PNG that has one")
    add("--jobs", type=absolute_path, metavar="FILE",
        help="CSV, .xlsx or JSON Lines with a job a row, or text with a prompt a line")  # fmt: skip
    add("--each", type=_setting, action="append", default=[], metavar="NAME=VALUES",
        help="an axis of a grid: 512,768 or 1..20, a text file or a folder")  # fmt: skip
    add("--set", type=_setting, action="append", default=[], metavar="NAME=VALUE",
        help="for all jobs; may be repeated")  # fmt: skip
    add("--carry", action="append", default=[], metavar="COLUMN",
        help="only copy that column into the results")  # fmt: skip
    add("--sheet", metavar="NAME", help="of the workbook, if several have jobs")
    add("--encoding", metavar="NAME", help="of the job file, if it is not Unicode")
    add("--output", type=absolute_path, metavar="FOLDER", help="by default WORKFLOW-output")
    add("--dry-run", action="store_true", help="only list the jobs: done, to run, or wrong")
    add("--server", type=_url, metavar="URL", help="a ComfyUI that is running")
    add("--comfyui", type=absolute_path, metavar="FOLDER", help="a ComfyUI to start")
    add("--python", type=_program, metavar="PROGRAM", help="that ComfyUI's Python")
    add("--ray", nargs="?", const="local", metavar="ADDRESS",
        help="a ComfyUI for each GPU of this machine, or of that Ray cluster")  # fmt: skip
    add("--workers", type=_count, metavar="N", help="with --ray, instead of one for each GPU")


def _setting(text: str) -> tuple[str, str]:
    name, equals, value = text.partition("=")
    if not equals or not name.strip():
        raise argparse.ArgumentTypeError(f"{text!r} is not of the form NAME=VALUE")
    return name, value


def _url(text: str) -> str:
    url = (text if "://" in text else f"http://{text}").rstrip("/")
    parts = urllib.parse.urlsplit(url)
    plain = not (parts.username or parts.query or parts.fragment) and parts.port != 0
    if parts.scheme not in ("http", "https") or not parts.hostname or not plain:
        raise argparse.ArgumentTypeError("write an address such as http://127.0.0.1:8188")
    return url


def _program(text: str) -> str:
    """A bare name is looked for on the PATH."""
    return str(absolute_path(text)) if os.path.dirname(text) else text


def _count(text: str) -> int:
    if not text.isdecimal() or not 1 <= int(text) <= 1024:
        raise argparse.ArgumentTypeError(f"{text!r} is not a number from 1 to 1024")
    return int(text)


def run(args: argparse.Namespace) -> Outcome:
    """Runs a workflow over a list of prompts, seeds or LoRAs."""
    _refuse_contradictions(args)
    order = Order(args)
    folder = args.output or Path.cwd() / f"{args.workflow.stem}-output"
    report = Report()
    try:
        with closing(report), ExitStack() as stack:
            results = Results(folder, report.notice, read_only=args.dry_run)
            stack.callback(results.close)
            workers = _workers(args, None if args.dry_run else folder, report.say, stack)
            # Schedulers and containers end a program by SIGTERM. Ray has set its handler by now.
            stack.enter_context(_handling(signal.default_int_handler, signal.SIGTERM))
            scheduler = stack.enter_context(closing(Scheduler(workers, report.say)))
            plan = order.plan(scheduler.first_ready(), results, report.notice)
            if args.dry_run:
                return report.dry_run(plan.batch.jobs, plan.to_do)
            results.begin(plan.batch, plan.files.stamps())
            report.begin(results.path, len(plan.batch.jobs), len(plan.to_do))
            for ended in scheduler.run(plan.workflow, plan.to_do, plan.files):
                with _uninterrupted():  # so that the summary counts what the folder has
                    results.record(*ended)
                    report.count(*ended)
                results.refresh_views()
            report.workers = scheduler.summaries()
    except KeyboardInterrupt:
        return report.summary("it was interrupted", _INTERRUPTED)
    except (CannotStart, Lost, Rejected) as error:
        return report.summary(str(error))
    except OSError as error:
        if report.results_file is None:
            raise
        return report.summary(f"{folder} cannot be written to ({error.strerror})")
    return report.summary()


def _refuse_contradictions(args: argparse.Namespace) -> None:
    if args.server and (given := _option_for_starting(args)):
        raise ValueError(f"{given} is for a ComfyUI that is started for you, and not for --server")
    if args.sheet and not args.jobs:
        raise ValueError("--sheet needs --jobs")
    if args.workers and not args.ray:
        raise ValueError("--workers needs --ray")
    for name in (*RESERVED_FLAGS, *(("--cuda-device", "--default-device") if args.ray else ())):
        if flag_value(args.flags, name) is not None:
            raise ValueError(f"ComfyUI's {name} is chosen for you. Leave it out")


def _option_for_starting(args: argparse.Namespace) -> str | None:
    names = [f"--{name}" for name in ("ray", "comfyui", "python", "store") if getattr(args, name)]
    return next(iter(names + args.flags), None)


def _workers(
    args: argparse.Namespace, logs: Path | None, say: Callable[[str], None], stack: ExitStack
) -> Sequence[Worker]:
    if url := args.server or (not _option_for_starting(args) and _usual_server()):
        say(f"Using the ComfyUI at {url}.")
        return [RunningServer(url)]
    if (folder := nearest_comfyui(args)) is None:
        raise ValueError(
            "no ComfyUI was found. Pass its folder as --comfyui, or a running one as --server"
        )
    install = Install(folder, args.python, tuple(args.flags))
    if args.ray:
        from .ray import cluster

        placed = cluster.workers(args.ray, args.workers, install, args.store, logs, say)
        return stack.enter_context(placed)
    say(f"Starting the ComfyUI in {install.folder}.")
    env = os.environ | ({"WARMSTART_CACHE_DIR": str(args.store)} if args.store else {})
    return [StartedServer("ComfyUI", install, env, logs and logs / "comfyui.log")]


def _usual_server() -> str | None:
    with suppress(Lost):
        Client(USUAL_SERVER).stats(timeout=3)
        return USUAL_SERVER
    return None


def nearest_comfyui(args: argparse.Namespace) -> Path | None:
    if chosen := args.comfyui or path_in("COMFYUI_PATH"):
        return Path(chosen)
    near = [args.checkout.parent.parent] if args.checkout else []
    for folder in (*near, Path.cwd(), Path.cwd() / "ComfyUI"):
        if (folder / "main.py").is_file() and (folder / "comfy").is_dir():
            return Path(folder)
    return None


@contextmanager
def _handling(handler: Callable[..., object], *signals: int) -> Iterator[None]:
    with ExitStack() as restore:
        if threading.current_thread() is threading.main_thread():  # no other may set a handler
            for number in signals:
                restore.callback(signal.signal, number, signal.signal(number, handler))
        yield


@contextmanager
def _uninterrupted() -> Iterator[None]:
    waiting: list[int] = []
    with _handling(lambda number, _: waiting.append(number), signal.SIGINT, signal.SIGTERM):
        yield
    for number in waiting:
        signal.raise_signal(number)
