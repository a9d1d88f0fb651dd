"""A pickle interpreter that imports nothing and calls nothing that the pickle names.

It builds Python's plain values and containers. Each global becomes a `Global`, and each call of one
becomes a `Stub`, unless the caller has its own constructor for that name. It neither recurses nor
hashes a nested value, so cyclic or deeply nested content can't overflow the stack or loop.
"""

import pickletools
from collections.abc import Callable, Hashable, Mapping
from dataclasses import dataclass, field
from typing import IO, Any

_LITERAL_OPCODES = frozenset(
    opcode.name
    for opcode in pickletools.opcodes
    if opcode.arg and opcode.name.endswith(("INT", "FLOAT", "STRING", "UNICODE", "BYTES"))
) | {"BININT1", "BININT2", "LONG", "LONG1", "LONG4", "BINUNICODE8", "BINBYTES8", "BYTEARRAY8"}
_CONSTANT_OPCODES = {"NONE": None, "NEWTRUE": True, "NEWFALSE": False, "EMPTY_TUPLE": ()}
_TUPLE_LENGTHS = {"TUPLE1": 1, "TUPLE2": 2, "TUPLE3": 3}
_MAX_KEY_LENGTH = 16  # The maximum length of a tuple that is used as a key.


@dataclass(frozen=True)
class Global:
    """The qualified name of a class or a function."""

    name: str


@dataclass(eq=False, repr=False)
class Stub:
    """An inert placeholder with the pickled arguments and state of an object of class `name`."""

    name: str
    arguments: tuple[Any, ...]
    attributes: dict[Any, Any] = field(default_factory=dict)
    items: dict[Any, Any] = field(default_factory=dict)  # The items, if the object is a mapping.
    elements: list[Any] = field(default_factory=list)  # The elements, if the object is a sequence.


def to_key(value: object) -> object:
    """Return `value` if its hash takes constant time, or else a unique placeholder."""
    if isinstance(value, tuple):
        is_flat = len(value) <= _MAX_KEY_LENGTH and not any(isinstance(x, tuple) for x in value)
        return tuple(map(to_key, value)) if is_flat else object()
    return value if isinstance(value, Hashable) else object()


class InertUnpickler:
    """The interpreter of one pickle. Corrupt input may raise any Exception."""

    def __init__(
        self,
        constructors: Mapping[str, Callable[..., Any]],
        load_persistent_storage: Callable[[Any], Any],
    ) -> None:
        self._constructors = constructors
        self._load_persistent_storage = load_persistent_storage
        self._stack: list[Any] = []
        self._marks: list[int] = []
        self._memo: dict[int, Any] = {}

    def read_pickle(self, file: IO[bytes]) -> Any:
        for opcode, argument, _ in pickletools.genops(file):
            self._execute_opcode(opcode.name, argument)
        return self._stack.pop()

    def _execute_opcode(self, opcode: str, argument: Any) -> None:
        stack = self._stack
        match opcode:
            case "PUT" | "BINPUT" | "LONG_BINPUT":
                self._memo[argument] = stack[-1]
            case "MEMOIZE":
                self._memo[len(self._memo)] = stack[-1]
            case "MARK":
                self._marks.append(len(stack))
            case "POP":
                stack.pop()
            case "POP_MARK":
                self._pop_to_mark()
            case "APPEND" | "APPENDS":
                values = self._pop_values(1) if opcode == "APPEND" else self._pop_to_mark()
                (stack[-1].elements if isinstance(stack[-1], Stub) else stack[-1]).extend(values)
            case "ADDITEMS":
                values = self._pop_to_mark()
                stack[-1].update(map(to_key, values))
            case "SETITEM" | "SETITEMS":
                values = self._pop_values(2) if opcode == "SETITEM" else self._pop_to_mark()
                mapping = stack[-1].items if isinstance(stack[-1], Stub) else stack[-1]
                mapping.update(zip(map(to_key, values[::2]), values[1::2], strict=True))
            case "BUILD":
                state = stack.pop()
                if isinstance(stack[-1], Stub):
                    stack[-1].attributes = _get_attributes(state)
            case "PROTO" | "FRAME" | "STOP":
                pass
            case _:
                stack.append(self._build_value(opcode, argument))

    def _build_value(self, opcode: str, argument: Any) -> Any:
        if opcode in _LITERAL_OPCODES:
            return argument
        if opcode in _CONSTANT_OPCODES:
            return _CONSTANT_OPCODES[opcode]
        if opcode in _TUPLE_LENGTHS:
            return tuple(self._pop_values(_TUPLE_LENGTHS[opcode]))
        match opcode:
            case "GET" | "BINGET" | "LONG_BINGET":
                return self._memo[argument]
            case "EMPTY_LIST":
                return []
            case "EMPTY_DICT":
                return {}
            case "EMPTY_SET":
                return set()
            case "TUPLE":
                return tuple(self._pop_to_mark())
            case "FROZENSET":
                return set(map(to_key, self._pop_to_mark()))
            case "GLOBAL":
                return _make_global(*argument.split(" ", 1))
            case "STACK_GLOBAL":
                return _make_global(*self._pop_values(2))
            case "REDUCE" | "NEWOBJ":
                return self.construct_object(*self._pop_values(2))
            case "NEWOBJ_EX":
                return self.construct_object(*self._pop_values(3)[:2])
            case "BINPERSID":
                return self._load_persistent_storage(self._stack.pop())
        raise ValueError(f"unsupported opcode {opcode}")

    def construct_object(self, function: object, arguments: tuple[Any, ...]) -> Any:
        """Return the result of the caller's constructor for `function`, or else a Stub."""
        name = function.name if isinstance(function, Global) else ""
        if constructor := self._constructors.get(name):
            return constructor(*arguments)
        if not isinstance(arguments, tuple):
            raise TypeError(f"the arguments of {name} are not a tuple")
        return Stub(name, arguments)

    def _pop_values(self, count: int) -> list[Any]:
        return [self._stack.pop() for _ in range(count)][::-1]

    def _pop_to_mark(self) -> list[Any]:
        return self._pop_values(len(self._stack) - self._marks.pop())


def _make_global(module: str, name: str) -> Global:
    # Protocol 2 has Python 2's module names.
    return Global(".".join(("builtins" if module == "__builtin__" else module, name)))


def _get_attributes(state: object) -> dict[Any, Any]:
    match state:
        case dict():
            return state
        case (dict() | None as attributes, dict() as slots):
            return slots if attributes is None else attributes | slots
    return {"state": state}  # The argument of a custom __setstate__.
