"""Picks one choice from each `{a|b}` in a text, always the same one for the same seed."""

import re
from collections.abc import Callable, Sequence

from ...base.checksum import digest

Chooser = Callable[[Sequence[str]], str]
_TOKEN = re.compile(r"\\.|[{}|]|[^\\{}|]+|\\", re.DOTALL)
_COMMENT = re.compile(r"/\*[\s\S]*?\*/|//.*")
_JSON_OBJECT = re.compile(r'\s*"[^"]*"\s*:')


def by_seed(seed: object) -> Chooser:
    """For one text. Editing its other words does not change what a group gives."""
    seen: list[Sequence[str]] = []

    def choose(options: Sequence[str]) -> str:
        seen.append(options)
        return options[int(digest(f"{seed} {seen.count(options)} {options}"), 16) % len(options)]

    return choose


def in_cell(text: str, choose: Chooser) -> str:
    """Braces without a bar, and those of JSON, are text like any other."""
    return _pick(text, choose, all_braces=False) if "|" in text and "{" in text else text


def as_in_browser(text: str, choose: Chooser) -> str:
    """There all braces go, and so do comments in the style of C."""
    return _pick(_COMMENT.sub("", text), choose, all_braces=True)


def escaped(text: str) -> str:
    """So that the browser leaves its braces."""
    return re.sub(r"[{}]", r"\\\g<0>", text)


def _pick(text: str, choose: Chooser, *, all_braces: bool) -> str:
    groups = [[""]]  # the options of each open brace, after the text outside all of them
    for token in _TOKEN.findall(text):
        if token == "{":
            groups.append([""])
        elif token == "|" and len(groups) > 1:
            groups[-1].append("")
        elif token == "}" and len(groups) > 1:
            options = groups.pop()
            is_wildcard = all_braces or (len(options) > 1 and not _JSON_OBJECT.match(options[0]))
            groups[-1][-1] += choose(options) if is_wildcard else f"{{{'|'.join(options)}}}"
        else:
            groups[-1][-1] += token[1] if token in ("\\{", "\\}", "\\|") else token
    while len(groups) > 1:
        options = groups.pop()
        groups[-1][-1] += choose(options) if all_braces else f"{{{'|'.join(options)}"
    return groups[0][0]
