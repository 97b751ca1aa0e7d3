"""Looks a pickle over before it is run.

Python's unpickler trusts its input: a few bytes can make it allocate gigabytes, overflow the C
stack, or build a structure that takes forever to walk. This follows the stack without building
anything, keeping only each value's depth and its size when written out in full.
"""

import pickle
import pickletools
import re
import struct
from array import array
from dataclasses import dataclass
from itertools import repeat
from operator import itemgetter
from typing import NamedTuple

from ckptmgr.archive.limits import MAX_NESTING, check_measures, most_values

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
_PREFIX_BYTES = {
    pickletools.TAKEN_FROM_ARGUMENT1: 1,
    pickletools.TAKEN_FROM_ARGUMENT4: 4,
    pickletools.TAKEN_FROM_ARGUMENT4U: 4,
    pickletools.TAKEN_FROM_ARGUMENT8U: 8,
}

# By opcode: the action, its values, and its argument's length: fixed, in a prefix, or in lines.
_OPCODES = {
    ord(op.code): (*_ACTIONS[op.name], op.arg.n if op.arg else 0)
    for op in pickletools.opcodes
    if op.name in _ACTIONS
}
_FRAME = pickle.FRAME[0]
_GLOBAL = pickle.GLOBAL[0]
_OPENS = pickle.MARK[0]
_UNSIGNED = {each.size: each.unpack_from for each in map(struct.Struct, ("<B", "<I", "<Q"))}

# Nearly all of a large pickle is numbers or tensors, so each is taken in one step where it can be.
_NUMBERS = re.compile(rb"(?:K.)+|(?:M..)+|(?:J....)+|(?:G.{8})+", re.DOTALL)
_INT = rb"(?:K.|M..|J....)"
_GOT = rb"(h.|j....)"  # a value from the memo
_KEY = b"|".join(rb"X\x0%d\0\0\0\d{%d}" % (digits, digits) for digits in range(1, 8))
_SIZES = rb"(?:\)|%s|(?:I\x85|II\x86|III\x87|\(I{4,8}t)r(....))".replace(b"I", _INT) % _GOT
_TENSOR = re.compile(
    rb"%(got)s\(\(%(got)s%(got)s(?:%(key)s)r(....)%(got)s%(int)str(....)Q"
    rb"%(int)s%(sizes)s%(sizes)s\x89%(got)str(....)Rr(....)"
    % {b"got": _GOT, b"key": _KEY, b"int": _INT, b"sizes": _SIZES},
    re.DOTALL,
)
# Which of its groups take a value from the memo, and which give an index to put one at.
_TENSOR_GETS = itemgetter(0, 1, 2, 4, 6, 8, 10)
_TENSOR_PUTS = itemgetter(3, 5, 7, 9, 11, 12)
_TENSOR_DEPTH = 4
_TENSOR_VALUES = 32


@dataclass(slots=True, eq=False)
class _Measures:
    """What is known of one value on the stack."""

    depth: int
    size: int
    is_held: bool = False
    """Whether it may be inside another value."""


_ATOM = _Measures(0, 1, is_held=True)


class Scan(NamedTuple):
    """Where a pickle ends, and whether it adds to a container that is already inside another.

    That is how cycles are made. The outer container's depth and size were then counted too low, so
    the result of a `tangled` pickle has to be measured again.
    """

    end: int
    tangled: bool


class _Memo(dict[int, _Measures]):
    """The measures of what a pickle has memoized. Tensors' parts are entered late, and in bulk."""

    def __init__(self, most_index: int) -> None:
        self._most_index = most_index
        self._tensors: dict[tuple[bytes, ...], tuple[_Measures, list[bytes]]] = {}

    def measure_tensor(self, match: re.Match[bytes]) -> _Measures:
        """Return a bound on a tensor's measures, and let that stand for each of its parts too."""
        groups = match.groups(b"")
        gets = _TENSOR_GETS(groups)
        known = self._tensors.get(gets)
        if known is None:
            known = self._measure_new_tensor(gets), []
            self._tensors[gets] = known
        measures, puts = known
        puts.extend(_TENSOR_PUTS(groups))
        return measures

    def enter_tensors(self) -> None:
        """Enter the parts of the tensors that were measured since the last call."""
        while self._tensors:
            _, (measures, puts) = self._tensors.popitem()
            indexes = array("I", b"".join(puts))
            expected = len(self) + len(indexes)
            self.update(zip(indexes, repeat(measures)))
            if max(indexes) > self._most_index or len(self) != expected:
                raise ValueError("a memo index is out of range, or is used twice")

    def _measure_new_tensor(self, gets: tuple[bytes, ...]) -> _Measures:
        measures = _Measures(_TENSOR_DEPTH, _TENSOR_VALUES, is_held=True)
        for get in filter(None, gets):
            part = self[int.from_bytes(get[1:], "little")]
            part.is_held = True
            measures.depth = max(measures.depth, part.depth + _TENSOR_DEPTH)
            measures.size += part.size
        return measures

    def __missing__(self, index: int) -> _Measures:
        if not self._tensors:
            raise KeyError(index)
        self.enter_tensors()
        return self[index]


def scan_pickle(data: bytes, location: str) -> Scan:
    """Find a pickle's end and check its limits, without loading it.

    A pickle past a limit raises `LimitError`, and one that ends early raises one of `CUT_SHORT`.
    An unknown opcode or memo entry raises `KeyError`.

    It is one loop, since a call for each opcode would double its time.
    """
    stack: list[_Measures] = []
    marks: list[int] = []
    memo = _Memo(len(data))
    most = most_values(len(data))
    tangled = False
    position = 0
    while True:
        code = data[position]
        action, count, length = _OPCODES[code]
        start = position + 1
        position = start + length if length >= 0 else _end_of_argument(data, start, length)

        if action == _GET:
            tensor = _TENSOR.match(data, start - 1) if data[position] == _OPENS else None
            if tensor:
                stack.append(memo.measure_tensor(tensor))
                position = tensor.end()
            else:
                value = memo[_UNSIGNED[length](data, start)[0]]
                value.is_held = True
                stack.append(value)
        elif action == _PUT:
            if length:
                index = _UNSIGNED[length](data, start)[0]
                if index in memo:
                    memo.enter_tensors()
            else:
                memo.enter_tensors()
                index = len(memo)
            if index > len(data):
                raise ValueError("a memo index is out of range")
            memo[index] = stack[-1]
        elif action == _LEAF:
            stack.append(_ATOM)
            numbers = _NUMBERS.match(data, position) if data[position] == code else None
            if numbers:
                stack += [_ATOM] * ((numbers.end() - position) // (1 + length))
                position = numbers.end()
        elif action == _MARK:
            marks.append(len(stack))
        elif action in (_MAKE, _FILL):
            first = marks.pop() if count == _TO_MARK else len(stack) - count
            depth, size = _take(stack, first)
            if action == _MAKE:
                stack.append(_Measures(0, 1))
            value = stack[-1]
            if value is not _ATOM:
                tangled = tangled or value.is_held
                value.depth = max(value.depth, depth + 1)
                value.size += size
            if value.depth > MAX_NESTING or value.size > most:
                check_measures(location, value.depth, value.size, most)
        elif action == _EMPTY:
            stack.append(_Measures(1, 1))
        elif action == _DROP:
            if count == _TO_MARK:
                del stack[marks.pop() :]
            elif marks and marks[-1] == len(stack):
                raise ValueError("a mark is popped as a value")
            else:
                del stack[-1:]
        elif action == _STOP:
            memo.enter_tensors()
            return Scan(position, tangled)
        elif code == _FRAME and int.from_bytes(data[start:position], "little") > len(data):
            raise ValueError("a frame is longer than the pickle")


def _end_of_argument(data: bytes, start: int, length_code: int) -> int:
    """Return where an argument ends that has no fixed length."""
    if length_code == pickletools.UP_TO_NEWLINE:
        end = data.index(b"\n", start) + 1
        if data[start - 1] == _GLOBAL:  # a module and a name
            end = data.index(b"\n", end) + 1
        return end
    prefix = _PREFIX_BYTES[length_code]
    length: int = _UNSIGNED[prefix](data, start)[0]
    return start + prefix + length


def _take(stack: list[_Measures], first: int) -> tuple[int, int]:
    """Move values from the stack into a container. Return their greatest depth, and their size."""
    items = stack[first:]
    del stack[first:]
    if items.count(_ATOM) == len(items):
        return 0, len(items)
    depth = 0
    size = 0
    for item in items:
        if item.depth > depth:
            depth = item.depth
        size += item.size
        item.is_held = True
    return depth, size
