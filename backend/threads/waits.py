"""Tells from a thread's innermost frame whether it waits, or may be at work in native code."""

import dis
import functools
import sys
from types import CodeType, FrameType

_WITH, _FOR = "<with>", "<for>"
_ON_A_LOCK = frozenset({_WITH, "acquire", "acquire_lock"})
#: Native functions that libraries and scripts wait in. Others might be calling CUDA.
_WAITS = _ON_A_LOCK | {
    *(_FOR, "sleep", "wait", "get", "poll", "zmq_poll", "select", "accept", "pause", "waitpid"),
    *("recv", "recv_into", "read", "_read", "readline", "readinto", "input"),
    *("run_forever", "run_until_complete", "mainloop", "exec_"),  # uvloop, Tk, Qt
    *("device", "proxy", "run_task_loop", "next_event", "watch"),  # Jupyter, Ray, gRPC, watchfiles
}
_STATEMENTS = {"BEFORE_WITH": _WITH, "SETUP_WITH": _WITH, "FOR_ITER": _FOR}
#: The instructions that call, and how many values they take beyond their count of arguments.
_CALLS = {"CALL": 0, "PRECALL": 0, "CALL_FUNCTION": 0, "CALL_METHOD": 0}
_CALLS |= {"CALL_KW": 1, "CALL_FUNCTION_KW": 1}
_FILLERS = ("PUSH_NULL", "EXTENDED_ARG", "KW_NAMES")


def is_waiting(frame: FrameType) -> bool:
    """Whether it cannot reach CUDA before it runs another instruction of Python."""
    package = str(frame.f_globals.get("__name__")).partition(".")[0]
    callee = _callee(frame.f_code, frame.f_lasti)
    if package in sys.stdlib_module_names:
        return callee is not None  # a function that it was handed is called with `*args`
    return callee in _WAITS


def may_own_lock(owner: CodeType, code: CodeType, offset: int) -> bool:
    """Whether that instruction takes a lock that a call of `owner`, in its module, might have."""
    if (callee := _callee(code, offset)) != _WITH:
        return callee in _ON_A_LOCK
    name = _up_to(code, offset)[-2].argval
    names = (*owner.co_names, *owner.co_varnames, *owner.co_cellvars, *owner.co_freevars)
    return name in names or not isinstance(name, str)


@functools.lru_cache(maxsize=256)
def _up_to(code: CodeType, offset: int) -> tuple[dis.Instruction, ...]:
    return tuple(i for i in dis.get_instructions(code) if i.offset <= offset)


@functools.lru_cache(maxsize=256)
def _callee(code: CodeType, offset: int) -> str | None:
    """The last name in the expression that the instruction calls, if it is a plain call."""
    if not (before := list(_up_to(code, offset))):
        return None
    call = before.pop()
    if call.opname not in _CALLS:
        return _STATEMENTS.get(call.opname)
    if before[-1].opname == "PRECALL":
        before.pop()
    arguments = (call.arg or 0) + _CALLS[call.opname]
    for instruction in reversed(before):
        if arguments <= 0 and instruction.opname not in _FILLERS:
            return instruction.argval if isinstance(instruction.argval, str) else None
        arguments -= dis.stack_effect(instruction.opcode, instruction.arg, jump=False)
    return None
