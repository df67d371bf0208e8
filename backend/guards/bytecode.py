"""Reads from a function's bytecode what each of its lines can reach."""

import dis
import functools
import re
import types
from collections import defaultdict
from collections.abc import Iterator
from dataclasses import dataclass, field
from typing import Any, NamedTuple

Chain = tuple[str, ...]


@dataclass
class Line:
    globals: list[Chain] = field(default_factory=list)  # each with the attributes that follow it
    assigned: list[Chain] = field(default_factory=list)
    #: A module's name as written, with its leading dots, and what is taken from it.
    imports: list[tuple[str, Chain]] = field(default_factory=list)
    attributes: set[str] = field(default_factory=set)  # of any object, read or written
    #: The same, apart: those of the function's first argument, and those of anything else.
    of_self: set[str] = field(default_factory=set)
    of_others: set[str] = field(default_factory=set)
    stored: set[str] = field(default_factory=set)
    name_holders: set[str] = field(default_factory=set)  # locals that name an attribute
    reflects: bool = False  # it may read attributes that it does not name
    #: If it asks for an identity or an exact type, the locals and attributes that it may ask it of.
    compared: set[str] | None = None


class _Op(NamedTuple):
    letter: str
    value: Any
    line: int | None
    is_target: bool = False  # of a jump, so another instruction may have run before it


# Each instruction becomes a letter, so that idioms are regular expressions in every Python version.
_LETTERS = {
    "LOAD_GLOBAL": "G", "LOAD_NAME": "G", "STORE_GLOBAL": "g", "DELETE_GLOBAL": "g",
    "LOAD_FAST": "L", "LOAD_DEREF": "L", "STORE_FAST": "l", "STORE_DEREF": "l",
    "LOAD_ATTR": "A", "LOAD_METHOD": "A", "LOAD_SUPER_ATTR": "U",
    "STORE_ATTR": "a", "DELETE_ATTR": "a",
    "LOAD_CONST": "C", "LOAD_SMALL_INT": "C", "BINARY_SUBSCR": "S", "IS_OP": "I",
    "IMPORT_NAME": "M", "IMPORT_FROM": "F", "MATCH_CLASS": "R",
    "POP_TOP": ";", "POP_JUMP": ";", "RETURN": ";",
}  # fmt: skip
_NOISE = ("EXTENDED_ARG", "PUSH_NULL", "PRECALL", "NOP", "NOT_TAKEN")
_CHAIN, _TAKEN = re.compile("GA*"), re.compile("(?:F[lg])*")
# A call such as getattr(self.options, name, None).
_LOOK_UP = re.compile("G([GL](?:A|CS)*)([CL])(?:2|(?:[CB]|[GL]A*)3)")


@functools.lru_cache(maxsize=2048)
def lines_of(code: types.CodeType) -> dict[int | None, Line]:
    ops, lines = list(_ops(code)), defaultdict[int | None, Line](Line)
    text, done = "".join(op.letter for op in ops), -1
    first = code.co_varnames[0] if code.co_argcount else None
    is_steady = not any(op[:2] == ("l", first) for op in ops)
    for at, (letter, value, number, is_target) in enumerate(ops):
        line = lines[number]
        if letter in "AUa":
            line.attributes.add(value)
            of_self = is_steady and letter != "U" and ops[at - 1][:2] == ("L", first)
            (line.of_self if of_self and not is_target else line.of_others).add(value)
            line.stored.update([value] * (letter == "a"))
        elif letter == "g":
            line.assigned.append((value,))
        elif letter == "M":
            line.imports += _imports(ops, text, at)
        elif letter == "R":
            line.reflects = True
        elif letter == "G" and at != done:
            found = _LOOK_UP.match(text, at) if value in ("getattr", "hasattr") else None
            if found and _note_look_up(line, ops, found):
                done = at + 1 if _is_chain(found) else done
            else:
                chain = tuple(op.value for op in ops[slice(*_span(_CHAIN, text, at))])
                line.globals.append(chain)
                if text[at + len(chain)] == "a":
                    line.assigned.append((*chain, ops[at + len(chain)].value))
        asks_type = letter == "G" and value in ("type", "callable")
        if asks_type or (letter == "I" and text[at - 1] != "C"):
            line.compared = (line.compared or set()) | _operands(ops, text, at)
    return dict(lines)


def _ops(code: types.CodeType) -> Iterator[_Op]:
    lines = {offset: line for start, end, line in code.co_lines() for offset in range(start, end)}
    is_target = False
    for op in dis.get_instructions(code):
        name, line = op.opname, lines.get(op.offset)
        is_target = is_target or op.is_jump_target
        if "_FAST" in name and isinstance(op.argval, tuple):  # two instructions in one
            for kind, value in zip(re.findall("LOAD|STORE", name), op.argval, strict=True):
                yield _Op(_LETTERS[f"{kind}_FAST"], value, line)
        elif name in ("CALL", "CALL_FUNCTION") and op.arg in (2, 3):
            yield _Op(str(op.arg), None, line)
        elif name.startswith("BUILD_") and not op.arg:
            yield _Op("B", None, line)
        elif name == "BINARY_OP" and op.argrepr == "[]":
            yield _Op("S", None, line)
        elif name not in _NOISE:
            letter = next((v for key, v in _LETTERS.items() if name.startswith(key)), "?")
            yield _Op(letter, op.argval, line, is_target)
        is_target = is_target and name in _NOISE


def _span(pattern: re.Pattern[str], text: str, start: int) -> tuple[int, int]:
    found = pattern.match(text, start)
    return found.span() if found else (start, start)


def _is_chain(look_up: re.Match[str]) -> bool:
    return look_up[2] == "C" and _CHAIN.fullmatch(look_up[1]) is not None


def _note_look_up(line: Line, ops: list[_Op], found: re.Match[str]) -> bool:
    """False if the attribute's name cannot be known before the line runs."""
    letter, name, number, _ = ops[found.start(2)]
    if letter == "L":
        if number != ops[found.start()].line or ("l", name, number) in (op[:3] for op in ops):
            return False
        line.name_holders.add(name)
    else:
        line.attributes.add(str(name))
        line.of_others.add(str(name))
    if _is_chain(found):
        line.globals.append((*(op.value for op in ops[slice(*found.span(1))]), str(name)))
    return True


def _imports(ops: list[_Op], text: str, at: int) -> list[tuple[str, Chain]]:
    name = "." * ops[at - 2].value + ops[at].value
    taken = ops[slice(*_span(_TAKEN, text, at + 1), 2)] if ops[at - 1].value else []
    # A plain `import a.b` gives the package, and with `as` the module.
    whole = [(module, ()) for module in (name, name.partition(".")[0])]
    return [(name, (op.value,)) for op in taken] or list(whole)


def _operands(ops: list[_Op], text: str, at: int) -> set[str]:
    """Generously: all names in its line, and in its statement up to the nearest branches."""
    start = max(text.rfind(end, 0, at) for end in ";la") + 1
    end = min(place for end in ";la" if (place := (text + end).find(end, at)) >= 0)
    near = (op for place, op in enumerate(ops) if start <= place < end or op.line == ops[at].line)
    return {op.value for op in near if op.letter in "LA"}
