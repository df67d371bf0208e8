"""Turns what was typed for an input into a value of its type, or says why it is none."""

import json
import math
import re
import unicodedata
from decimal import Decimal
from typing import Any

from .inputs import Input

_TRUTH = dict.fromkeys(("true", "yes", "on", "1"), True)
_TRUTH |= dict.fromkeys(("false", "no", "off", "0"), False)
_NUMBER = re.compile(r"[+-]?(\d{1,40}([.,]\d{0,40})?|[.,]\d{1,40})(e[+-]?\d{1,3})?", re.ASCII)
_MAY_BE_THOUSANDS = re.compile(r"[+-]?[1-9]\d{0,2}([.,])\d{3}")


def convert(given: Any, target: Input) -> Any:
    """`given` is text, or a value from JSON. Ranges and files are for ComfyUI to check."""
    if isinstance(given, list | dict):  # ComfyUI would take a list for a link
        raise ValueError(f"{target} takes one value, not {json.dumps(given):.60}")
    text = given if isinstance(given, str) else json.dumps(given)
    try:
        if target.kind == "STRING":
            return text
        if target.kind == "COMBO":
            return _choice(text.strip(), target.choices)
        if target.kind == "BOOLEAN":
            return _truth(text.strip().lower())
        return _number(text.strip().lower().replace("\u2212", "-"), whole=target.kind == "INT")
    except ValueError as error:
        raise ValueError(f"{target} is {text!r:.60}, which {error}") from None


def _truth(text: str) -> bool:
    if text not in _TRUTH:
        raise ValueError("is neither true nor false")
    return _TRUTH[text]


def _number(text: str, *, whole: bool) -> int | float:
    if not _NUMBER.fullmatch(text):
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


def _choice(text: str, choices: tuple[Any, ...]) -> Any:
    """A file may be named in any case, with either slash, and without its extension."""
    if text in choices:
        return text
    wanted = _loosely(text)
    close = [choice for choice in choices if _loosely(str(choice)) == wanted]
    close = close or [c for c in choices if _loosely(str(c)).rpartition(".")[0] == wanted != ""]
    if len(close) > 1:
        raise ValueError(f"fits both {close[0]} and {close[1]}")
    return close[0] if close else text


def _loosely(name: str) -> str:
    return unicodedata.normalize("NFC", name).replace("\\", "/").casefold()
