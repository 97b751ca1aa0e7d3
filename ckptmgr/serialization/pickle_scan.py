"""Looks a pickle over before it is run.

Python's unpickler trusts its input: a few bytes can make it allocate gigabytes, overflow the C
stack, or build a structure that takes forever to walk. This follows the stack without building
anything, keeping only each value's depth and its size when written out in full.
"""

import pickletools
import re
import struct
from array import array
from operator import itemgetter
from typing import NamedTuple

from ckptmgr.archive.limits import MAX_NESTING, check_limit, most_values

CUT_SHORT = IndexError, ValueError, struct.error
"""What a scan raises if the data ends too early. Some malformed pickles raise these too."""

_LEAF, _PUT, _GET, _MARK, _MAKE, _FILL, _EMPTY, _DROP, _SKIP, _STOP = range(10)
_TO_MARK = -1

_ACTIONS: dict[str, tuple[int, int]] = {  # the action, and how many values it takes
    **dict.fromkeys(("BINPUT", "LONG_BINPUT", "MEMOIZE"), (_PUT, 0)),
    **dict.fromkeys(("BINGET", "LONG_BINGET"), (_GET, 0)),
    **dict.fromkeys(("EMPTY_LIST", "EMPTY_DICT", "EMPTY_SET"), (_EMPTY, 0)),
    **dict.fromkeys(("TUPLE", "FROZENSET"), (_MAKE, _TO_MARK)),
    **dict.fromkeys(("TUPLE1", "BINPERSID"), (_MAKE, 1)),
    **dict.fromkeys(("TUPLE2", "REDUCE", "NEWOBJ", "STACK_GLOBAL"), (_MAKE, 2)),
    **dict.fromkeys(("TUPLE3", "NEWOBJ_EX"), (_MAKE, 3)),
    **dict.fromkeys(("APPENDS", "SETITEMS", "ADDITEMS"), (_FILL, _TO_MARK)),
    **dict.fromkeys(("APPEND", "BUILD"), (_FILL, 1)),
    **dict.fromkeys(("PROTO", "FRAME"), (_SKIP, 0)),
    "SETITEM": (_FILL, 2),
    "POP": (_DROP, 1),
    "POP_MARK": (_DROP, _TO_MARK),
    "MARK": (_MARK, 0),
    "STOP": (_STOP, 0),
}
_LEAVES = """NONE NEWTRUE NEWFALSE BININT BININT1 BININT2 LONG1 LONG4 BINFLOAT EMPTY_TUPLE GLOBAL
BINUNICODE SHORT_BINUNICODE BINUNICODE8 BINSTRING SHORT_BINSTRING BINBYTES SHORT_BINBYTES BINBYTES8
BYTEARRAY8 INT"""
_ACTIONS |= dict.fromkeys(_LEAVES.split(), (_LEAF, 0))
_PREFIX_BYTES = {-2: 1, -3: 4, -4: 4, -5: 8}  # pickletools' codes for "the length comes first"

# By opcode: the action, its values, and its argument's length: fixed, in a prefix, or in lines.
_OPCODES = {
    ord(op.code): (*_ACTIONS[op.name], op.arg.n if op.arg else 0)
    for op in pickletools.opcodes
    if op.name in _ACTIONS
}
_FRAME, _GLOBAL, _OPENS = 0x95, ord("c"), ord("(")
_UNSIGNED = {each.size: each.unpack_from for each in map(struct.Struct, ("<B", "<I", "<Q"))}

Measures = list[int]
"""A value's depth, its size, and whether something holds it."""

_ATOM: Measures = [0, 1, True]

# Nearly all of a large pickle is numbers or tensors, so each is taken in one step where it can be.
_INT, _SAVED = rb"(?:K.|M..|J....)", rb"(h.|j....)"
_NUMBERS = re.compile(rb"(?:K.)+|(?:M..)+|(?:J....)+|(?:G.{8})+", re.DOTALL)
_KEY = b"|".join(rb"X\x0%d\0\0\0\d{%d}" % (digits, digits) for digits in range(1, 8))
_SIZES = rb"(?:\)|%s|(?:I\x85|II\x86|III\x87|\(I{4,8}t)r(....))".replace(b"I", _INT) % _SAVED
_TENSOR = re.compile(
    rb"%(saved)s\(\(%(saved)s%(saved)s(?:%(key)s)r(....)%(saved)s%(int)str(....)Q"
    rb"%(int)s%(sizes)s%(sizes)s\x89%(saved)str(....)Rr(....)"
    % {b"saved": _SAVED, b"key": _KEY, b"int": _INT, b"sizes": _SIZES},
    re.DOTALL,
)
_TENSOR_GETS, _TENSOR_PUTS = itemgetter(0, 1, 2, 4, 6, 8, 10), itemgetter(3, 5, 7, 9, 11, 12)
_TENSOR_DEPTH, _TENSOR_VALUES = 4, 32


class Scan(NamedTuple):
    """Where a pickle ends, and whether it adds to a container that is already inside another.

    That is how cycles are made. The outer container's depth and size were then counted too low, so
    the result of a `tangled` pickle has to be measured again.
    """

    end: int
    tangled: bool


def check_measures(location: str, depth: int, size: int, most: int) -> None:
    """Refuse a value that is too deep, or too large when written out in full."""
    check_limit(location, "its nesting", depth, MAX_NESTING)
    check_limit(location, "its count of values, repeats included,", size, most)


class _Memo(dict[int, Measures]):
    """The measures of what a pickle has memoized. Tensors' parts are entered late, and in bulk."""

    def __init__(self, most_index: int) -> None:
        self._most_index = most_index
        self._tensors: dict[object, tuple[Measures, list[bytes]]] = {}

    def measure_tensor(self, match: re.Match[bytes]) -> Measures:
        """Return a bound on a tensor's measures, and let that stand for each of its parts too."""
        parts = match.groups(b"")
        if (known := self._tensors.get(gets := _TENSOR_GETS(parts))) is None:
            value = [_TENSOR_DEPTH, _TENSOR_VALUES, True]
            for held in (self[int.from_bytes(get[1:], "little")] for get in gets if get):
                value[0], value[1] = max(value[0], held[0] + _TENSOR_DEPTH), value[1] + held[1]
                held[2] = True
            known = self._tensors[gets] = value, []
        known[1].extend(_TENSOR_PUTS(parts))
        return known[0]

    def enter_tensors(self) -> None:
        """Enter the parts of the tensors that were measured since the last call."""
        while self._tensors:
            value, puts = self._tensors.popitem()[1]
            indexes, count = array("I", b"".join(puts)), len(self)
            self.update(dict.fromkeys(indexes, value))
            if max(indexes) > self._most_index or len(self) != count + len(indexes):
                raise ValueError("a memo index is out of range, or is used twice")

    def __missing__(self, index: int) -> Measures:
        if not self._tensors:
            raise KeyError(index)
        self.enter_tensors()
        return self[index]


def scan_pickle(data: bytes, location: str) -> Scan:
    """Find a pickle's end and check its limits, without loading it.

    A pickle past a limit raises `CheckpointError`, and one that ends early raises one of
    `CUT_SHORT`. An unknown opcode or memo entry raises `KeyError`.
    """
    stack: list[Measures] = []
    marks: list[int] = []
    memo = _Memo(len(data))
    position, most, tangled = 0, most_values(len(data)), False
    while True:
        action, count, length = _OPCODES[code := data[position]]
        start = position + 1
        if length >= 0:
            position = start + length
        elif length == -1:
            position = data.index(b"\n", start) + 1
            if code == _GLOBAL:
                position = data.index(b"\n", position) + 1
        else:
            position = start + (prefix := _PREFIX_BYTES[length])
            position += _UNSIGNED[prefix](data, start)[0]

        if action == _GET:
            if data[position] == _OPENS and (match := _TENSOR.match(data, start - 1)):
                stack.append(memo.measure_tensor(match))
                position = match.end()
            else:
                stack.append(value := memo[_UNSIGNED[length](data, start)[0]])
                value[2] = True
        elif action == _PUT:
            if not length or (index := _UNSIGNED[length](data, start)[0]) in memo:
                memo.enter_tensors()
                index = index if length else len(memo)
            if index > len(data):
                raise ValueError("a memo index is out of range")
            memo[index] = stack[-1]
        elif action == _LEAF:
            stack.append(_ATOM)
            if data[position] == code and (match := _NUMBERS.match(data, position)):
                stack += [_ATOM] * ((match.end() - position) // (1 + length))
                position = match.end()
        elif action == _MARK:
            marks.append(len(stack))
        elif action in (_MAKE, _FILL):
            first = marks.pop() if count == _TO_MARK else len(stack) - count
            depth, size = 0, 0
            items, stack[first:] = stack[first:], []
            if items.count(_ATOM) == len(items):
                size, items = len(items), []
            for item in items:
                depth = item[0] if item[0] > depth else depth
                size += item[1]
                item[2] = True
            if action == _MAKE:
                stack.append(value := [depth + 1, size + 1, False])
            elif (value := stack[-1]) is not _ATOM:
                tangled = tangled or bool(value[2])
                value[0], value[1] = max(value[0], depth + 1), value[1] + size
            if value[0] > MAX_NESTING or value[1] > most:
                check_measures(location, value[0], value[1], most)
        elif action == _EMPTY:
            stack.append([1, 1, False])
        elif action == _DROP:
            if count != _TO_MARK and marks and marks[-1] == len(stack):
                raise ValueError("a mark is popped as a value")
            del stack[marks.pop() if count == _TO_MARK else -1 :]
        elif action == _STOP:
            memo.enter_tensors()
            return Scan(position, tangled)
        elif code == _FRAME and int.from_bytes(data[start:position], "little") > len(data):
            raise ValueError("a frame is longer than the pickle")
