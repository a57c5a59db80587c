"""The data in a pickle, read without running it.

Python's unpickler trusts its input even when it may import nothing: a few bytes make it allocate
gigabytes, hash a tuple for years, or overflow the C stack. Here each instruction takes time in
proportion to the bytes that led to it, sets become lists, and dicts keep only plain keys, as text.
"""

import pickletools
from collections.abc import Callable, Iterable
from typing import Any, BinaryIO, NamedTuple

from lazulite.files.source import Source

MAX_INSTRUCTIONS = 2_000_000
LONGEST_KEY = 10_000

_CONSTANTS = {"NONE": None, "NEWTRUE": True, "NEWFALSE": False, "EMPTY_TUPLE": ()}
_LITERALS = {
    *("INT", "BININT", "BININT1", "BININT2", "LONG", "LONG1", "LONG4", "FLOAT", "BINFLOAT"),
    *("UNICODE", "BINUNICODE", "SHORT_BINUNICODE", "BINUNICODE8"),
    *("BINBYTES", "SHORT_BINBYTES", "BINBYTES8", "BYTEARRAY8"),
}
_PYTHON_2_STRINGS = {"STRING", "BINSTRING", "SHORT_BINSTRING"}
_MOST_ARGUMENTS = 16


class _Function(NamedTuple):
    call: Callable[..., Any]


class Unpickler:
    """Reads one pickle.

    `find` gives what a module and a name stand for, and only that can be called. `refer` gives what
    a persistent id stands for. Damage raises ValueError, LookupError or TypeError.
    """

    def __init__(
        self, source: Source, find: Callable[[str, str], Any], refer: Callable[[Any], Any]
    ) -> None:
        self._source, self._find, self._refer = source, find, refer
        self._stack: list[Any] = []
        self._below_marks: list[list[Any]] = []
        self._memo: dict[int, Any] = {}

    def load(self, stream: BinaryIO) -> Any:
        """The next pickle's value."""
        for count, (opcode, argument, _) in enumerate(pickletools.genops(stream)):
            if count == MAX_INSTRUCTIONS:
                raise self._source.error(
                    f"has a pickle of more than the limit of {MAX_INSTRUCTIONS:,} instructions."
                )
            self._follow(opcode.name, argument)
        return self._stack.pop()

    def _follow(self, name: str, argument: Any) -> None:
        stack = self._stack
        match name:
            case _ if name in _LITERALS:
                stack.append(argument)
            case "BINPUT" | "LONG_BINPUT" | "MEMOIZE":
                self._memo[len(self._memo) if argument is None else argument] = stack[-1]
            case "BINGET" | "LONG_BINGET":
                stack.append(self._memo[argument])
            case "MARK":
                self._below_marks.append(stack)
                self._stack = []
            case "TUPLE" | "FROZENSET":
                self._stack = self._below_marks.pop()
                self._stack.append(tuple(stack))
            case "TUPLE1" | "TUPLE2" | "TUPLE3":
                stack.append(tuple(self._take(int(name[-1]))))
            case _ if name in _CONSTANTS:
                stack.append(_CONSTANTS[name])
            case _ if name in _PYTHON_2_STRINGS:
                stack.append(argument.encode("latin-1").decode())
            case "EMPTY_LIST" | "EMPTY_SET":
                stack.append([])
            case "EMPTY_DICT":
                stack.append({})
            case "APPEND" | "APPENDS" | "ADDITEMS":
                items = self._take(1) if name == "APPEND" else self._take_marked()
                list.extend(self._stack[-1], items)
            case "SETITEM" | "SETITEMS":
                items = self._take(2) if name == "SETITEM" else self._take_marked()
                dict.update(
                    self._stack[-1], plain_entries(zip(items[::2], items[1::2], strict=True))
                )
            case "GLOBAL" | "STACK_GLOBAL":
                names = argument.split(" ", 1) if name == "GLOBAL" else self._take(2)
                if not all(isinstance(part, str) for part in names):
                    raise ValueError("a name is not text")
                found = self._find(*names)
                stack.append(_Function(found) if callable(found) else found)
            case "REDUCE":
                match self._take(2):
                    case _Function(call), tuple(arguments) if len(arguments) <= _MOST_ARGUMENTS:
                        stack.append(call(*arguments))
                    case _:
                        raise ValueError("it calls what is no function")
            case "BINPERSID":
                stack.append(self._refer(stack.pop()))
            case "BUILD" | "POP":  # An object's attributes are never needed.
                stack.pop()
            case "POP_MARK":
                self._take_marked()
            case "PROTO" | "FRAME" | "STOP":
                pass
            case _:
                raise ValueError(f"it uses the instruction {name}")

    def _take(self, count: int) -> list[Any]:
        return [self._stack.pop() for _ in range(count)][::-1]

    def _take_marked(self) -> list[Any]:
        items, self._stack = self._stack, self._below_marks.pop()
        return items


def plain_entries(pairs: Iterable[tuple[Any, Any]]) -> dict[str, Any]:
    """The entries whose keys are quick to hash and to compare."""
    return {
        str(key): value
        for key, value in pairs
        if (isinstance(key, str) and len(key) <= LONGEST_KEY)
        or (isinstance(key, int) and key.bit_length() <= 64)
    }
