"""The arguments of `warmstart run`."""

import argparse
import os
import urllib.parse

from ..console import absolute_path


def add_to(parser: argparse.ArgumentParser) -> None:
    parser.epilog = "Whatever follows -- is passed to ComfyUI, as in: -- --cpu"
    add = parser.add_argument
    add("workflow", type=absolute_path, help="in the API format or the UI's")
    add("--jobs", type=absolute_path, metavar="FILE", help="CSV or JSON Lines, with a job a row")
    add("--encoding", metavar="NAME", help="of the job file, if it is not Unicode")
    add("--set", type=_setting, action="append", default=[], metavar="NODE.input=VALUE",
        help="for all jobs; may be repeated")  # fmt: skip
    add("--output", type=absolute_path, metavar="FOLDER", help="by default WORKFLOW-output")
    add("--dry-run", action="store_true", help="only list the jobs, in the order of running")
    add("--server", type=_url, metavar="URL", help="a ComfyUI that is running")
    add("--comfyui", type=absolute_path, metavar="FOLDER", help="a ComfyUI to start")
    add("--python", type=_program, metavar="PROGRAM", help="that ComfyUI's Python")
    add("--ray", nargs="?", const="local", metavar="ADDRESS",
        help="a ComfyUI for each GPU of this machine, or of that Ray cluster")  # fmt: skip
    add("--workers", type=_count, metavar="N", help="with --ray, instead of one for each GPU")


def _setting(text: str) -> tuple[str, str]:
    name, equals, value = text.partition("=")
    if not equals or not name.strip():
        raise argparse.ArgumentTypeError(f"{text!r} is not of the form NODE.input=VALUE")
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
