"""Loads a pickled list in which some elements cannot be loaded, so that each of those fails alone."""

from __future__ import annotations

import io
import pickle
import pickletools
from collections.abc import Callable, Iterator
from typing import Any

from grainflow_protocol import arrays
from grainflow_protocol.grain import Device
from grainflow_protocol.payloads import Unloadable
from grainflow_protocol.wire.link import Buffer

# The opcodes that run the user's code, or put objects inside one another. An update changes its first operand.
_UPDATES = {"APPEND", "APPENDS", "SETITEM", "SETITEMS", "ADDITEMS", "BUILD"}
_TUPLES = {"TUPLE", "TUPLE1", "TUPLE2", "TUPLE3"}
_CALLS = {"REDUCE", "NEWOBJ", "NEWOBJ_EX", "STACK_GLOBAL", "FROZENSET"}


def load_next(parts: Iterator[Buffer], device: Device | None = None) -> list[Any]:
    """Like `payloads.load_next`, and far slower, so call it only once that has failed."""
    token = arrays.landing.set((device, False))
    try:
        unpickler = _Unpickler(io.BytesIO(next(parts)), parts)
        loaded = unpickler.load()
    finally:
        arrays.landing.reset(token)
    if type(loaded) not in (list, tuple):
        raise unpickler.error_in(loaded) or pickle.UnpicklingError("it is not a list")
    return [each if (error := unpickler.error_in(each)) is None else Unloadable(error) for each in loaded]


def _guarded(opcode: pickletools.OpcodeInfo, run: Callable[[Any], None]) -> Callable[[Any], None]:
    """Wrap an opcode so that it leaves a damaged object on the stack if it raises, or if an operand is damaged."""
    has_mark = pickletools.markobject in opcode.stack_before
    count = opcode.stack_before.index(pickletools.markobject) if has_mark else len(opcode.stack_before)

    def guarded(self: _Unpickler) -> None:
        stack, marks = self.metastack[-1] if has_mark else self.stack, len(self.metastack) - has_mark
        depth = len(stack) - count
        operands = stack[depth:] + (self.stack if has_mark else [])
        error = next((error for error in map(self.error_in, operands) if error is not None), None)
        result = operands[0] if opcode.name in _UPDATES else object()
        # Lists and tuples are built in any case, since the outermost one holds the elements.
        if error is None or opcode.name in _TUPLES or (opcode.name in _UPDATES and type(operands[0]) is list):
            try:
                run(self)
                result = stack[-1]
            except Exception as raised:
                error = raised
        if error is not None:
            stack[depth:], self.stack, self.append = [result], stack, stack.append
            del self.metastack[marks:]
            self.damaged[id(result)] = result, error

    return guarded


class _Unpickler(pickle._Unpickler):
    """The standard library's unpickler in Python, since the one in C cannot go on after an error."""

    stack: list[Any]
    metastack: list[list[Any]]  # the stacks below each mark
    append: Callable[[Any], None]
    dispatch = pickle._Unpickler.dispatch | {
        ord(opcode.code): _guarded(opcode, pickle._Unpickler.dispatch[ord(opcode.code)])
        for opcode in pickletools.opcodes
        if opcode.name in _UPDATES | _TUPLES | _CALLS
    }

    def __init__(self, stream: io.BytesIO, buffers: Iterator[Buffer]) -> None:
        super().__init__(stream, buffers=buffers)
        self.damaged: dict[int, tuple[object, Exception]] = {}  # by id, with the object so that its id is not reused

    def error_in(self, value: object) -> Exception | None:
        return self.damaged[id(value)][1] if id(value) in self.damaged else None
