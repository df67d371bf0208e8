"""Turns what was typed for an input into a value of its type, or says why it is none."""

import functools
import json
import math
import os
import re
import unicodedata
from collections import defaultdict
from collections.abc import Sequence
from decimal import Decimal
from pathlib import Path
from typing import Any

from .graph.inputs import Input
from .graph.media import LocalFile, kind_of

NUMBER = re.compile(r"[+-]?(\d{1,40}([.,]\d{0,40})?|[.,]\d{1,40})(e[+-]?\d{1,3})?", re.ASCII)
_MAY_BE_THOUSANDS = re.compile(r"[+-]?[1-9]\d{0,2}([.,])\d{3}")
# A typographic minus, and the wide forms that East Asian keyboards type.
_ASCII = {0x2212: ord("-")} | {wide: wide - 0xFEE0 for wide in range(0xFF0B, 0xFF1A)}
_TRUTH = dict.fromkeys(("true", "yes", "on", "1"), True)
_TRUTH |= dict.fromkeys(("false", "no", "off", "0"), False)
_SHEET_ERRORS = {
    "#N/A", "#REF!", "#VALUE!", "#NAME?", "#DIV/0!", "#NUM!", "#NULL!", "#SPILL!", "#CALC!",
    "#ERROR!",
}  # fmt: skip


def convert(given: Any, target: Input, folders: Sequence[Path] = ()) -> Any:
    """`given` is text, or a value from JSON. Pictures are looked for in `folders` first."""
    if isinstance(given, list | dict):  # ComfyUI would take a list for a link
        raise ValueError(f"{target} takes one value, not {json.dumps(given):.60}")
    text = given if isinstance(given, str) else json.dumps(given)
    try:
        if text in _SHEET_ERRORS:
            raise ValueError("is a spreadsheet's error")
        if target.kind == "STRING" or isinstance(given, LocalFile):
            return text
        if target.kind == "COMBO":
            local = target.upload and _local(text.strip(), folders)
            return local or choice(text.strip(), target)
        if target.kind == "BOOLEAN":
            return _truth(text.strip().lower())
        return _number(text.strip().lower().translate(_ASCII), whole=target.kind == "INT")
    except ValueError as error:
        raise ValueError(f"{target} is {text!r:.60}, which {error}") from None


def _truth(text: str) -> bool:
    if text not in _TRUTH:
        raise ValueError("is neither true nor false")
    return _TRUTH[text]


def _number(text: str, *, whole: bool) -> int | float:
    if whole and text.isascii() and text.isdigit() and len(text) <= 40:
        return int(text)
    if not NUMBER.fullmatch(text):
        raise ValueError("is not a plain number")
    if (found := _MAY_BE_THOUSANDS.fullmatch(text)) and (whole or found[1] == ","):
        advice = "plain digits" if whole else "a decimal point"
        raise ValueError(f"may or may not be in thousands. Write it with {advice}")
    number = Decimal(text.replace(",", "."))
    if not whole:
        if math.isinf(float(number)):
            raise ValueError("is too large")
        return float(number)
    if number != int(number):
        raise ValueError("is not a whole number")
    if "e" in text and int(number.as_tuple().exponent) > 0:
        raise ValueError("has lost digits. In a spreadsheet, format the column as text")
    return int(number)


def _local(text: str, folders: Sequence[Path]) -> LocalFile | None:
    """Only pictures and their like, so that somebody's job file cannot send other files away."""
    written = text.strip('"')  # as Windows copies a path
    name = os.path.expanduser(written.replace("\\", "/"))
    paths = (folder / name for folder in folders if kind_of(name))
    return next((LocalFile.at(path, written) for path in paths if os.path.isfile(path)), None)


def choice(text: str, target: Input) -> Any:
    """A file may be named in any case, with either slash, and without its extension or folder."""
    for known, wanted in zip(_spellings(target), (text, *[loosely(text)] * 3), strict=True):
        if len(close := known.get(wanted, [])) > 1:
            raise ValueError(f"fits both {close[0]} and {close[1]}")
        if close:
            return close[0]
    return text


@functools.lru_cache(maxsize=256)
def _spellings(target: Input) -> list[dict[str, list[Any]]]:
    """The choices by their names, from the most exact ones to the least."""
    found: list[dict[str, list[Any]]] = [defaultdict(list) for _ in range(4)]
    for option in dict.fromkeys(it for it in target.choices if not isinstance(it, list | dict)):
        stem = (whole := loosely(str(option))).rpartition(".")[0]
        ends = {name.rpartition("/")[2] for name in (whole, stem) if stem}
        for known, names in zip(found, ([str(option)], [whole], [stem], ends), strict=True):
            for name in filter(None, names):
                known[name].append(option)
    return found


def loosely(name: str) -> str:
    return unicodedata.normalize("NFC", name).replace("\\", "/").casefold()
