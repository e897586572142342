"""A launch plan: what a vmfb function's host code does, as data."""

import operator
from collections.abc import Callable, Sequence
from typing import Any

from msgspec import Struct

from wavesmith.errors import BundleError

# An integer, or [operation, *operands]. The leaves are ["argument", i], the bits of scalar argument i,
# and ["size", i, axis], a size of array argument i. Values are signed 64-bit integers.
Formula = int | list[Any]
Evaluator = Callable[[Sequence[Any]], int]


class Place(Struct, frozen=True):
    """Bytes into a buffer. Buffers are numbered: the arguments, the plan's allocations, the module's weights."""

    buffer: int
    offset: Formula = 0


class Launch(Struct, frozen=True, tag="launch"):
    dispatch: str
    grid: tuple[Formula, Formula, Formula]
    bindings: tuple[Place, ...]
    constants: tuple[Formula, ...]  # each is passed as its low 32 bits


class Copy(Struct, frozen=True, tag="copy"):
    source: Place
    destination: Place
    length: Formula


class Weight(Struct, frozen=True, omit_defaults=True):
    """Memory that a module's plans share: a part of one of its constants, or of a named parameter."""

    length: int
    start: int = 0
    constant: int | None = None
    parameter: str = ""  # SCOPE::KEY

    @property
    def is_computed(self) -> bool:
        """By the module's setup."""
        return self.constant is None and not self.parameter


class Result(Struct, frozen=True):
    place: Place
    shape: tuple[Formula, ...]


class Plan(Struct, frozen=True):
    allocations: tuple[Formula, ...]  # in bytes: scratch, and results that the caller does not bring
    steps: tuple[Launch | Copy, ...]  # in order, on one stream
    results: tuple[Result, ...]


def _unsigned(value: int, bits: int = 64) -> int:
    return value & ((1 << bits) - 1)


def _signed(value: int, bits: int = 64) -> int:
    return _unsigned(value + (1 << (bits - 1)), bits) - (1 << (bits - 1))


def _divide_toward_zero(a: int, b: int) -> int:
    return abs(a) // abs(b) * (1 if (a < 0) == (b < 0) else -1)


OPERATIONS: dict[str, Callable[..., int]] = {
    "add": lambda a, b: _signed(a + b),
    "sub": lambda a, b: _signed(a - b),
    "mul": lambda a, b: _signed(a * b),
    "divs": _divide_toward_zero,
    "rems": lambda a, b: a - b * _divide_toward_zero(a, b),
    "divu": lambda a, b: _signed(_unsigned(a) // _unsigned(b)),
    "remu": lambda a, b: _signed(_unsigned(a) % _unsigned(b)),
    "ceildivs": lambda a, b: -(-a // b),
    "ceildivu": lambda a, b: _signed(-(-_unsigned(a) // _unsigned(b))),
    "floordivs": operator.floordiv,
    "mins": min,
    "maxs": max,
    "minu": lambda a, b: min(a, b, key=_unsigned),
    "maxu": lambda a, b: max(a, b, key=_unsigned),
    "and": operator.and_,
    "or": operator.or_,
    "xor": operator.xor,
    "shl": lambda a, b: _signed(a << (b & 63)),
    "shrs": lambda a, b: a >> (b & 63),
    "shru": lambda a, b: _signed(_unsigned(a) >> (b & 63)),
    "eq": operator.eq,
    "lts": operator.lt,
    "ltu": lambda a, b: _unsigned(a) < _unsigned(b),
    "select": lambda condition, a, b: a if condition else b,
    "zero_extend": _unsigned,  # from the given number of bits
    "sign_extend": _signed,
}


def evaluator(formula: Formula) -> Evaluator:
    """A function of the call's arguments: a shape for each array, an integer of its bits for each scalar."""
    match formula:
        case int():
            return lambda _: formula
        case ["argument", int(position)]:
            return operator.itemgetter(position)
        case ["size", int(position), int(axis)]:
            return lambda arguments: int(arguments[position][axis])
        case [str(name), *operands] if name in OPERATIONS:
            operation, parts = OPERATIONS[name], [evaluator(operand) for operand in operands]
            return lambda arguments: operation(*[part(arguments) for part in parts])
    raise BundleError(f"a launch plan holds the unknown formula {formula!r:.60}")


_SYMBOLS = {"add": "+", "sub": "-", "mul": "*", "eq": "==", "lts": "<", "ltu": "<", "and": "and", "or": "or"}
_SYMBOLS |= {"divs": "/", "divu": "/", "floordivs": "/", "rems": "%", "remu": "%"}


def spelled(formula: Formula, name_of: Callable[..., str], is_operand: bool = False) -> str:
    """For people. `name_of` takes an argument's position and, for a size, the axis."""
    match formula:
        case ["argument" | "size", *place]:
            return name_of(*place)
        case ["xor", ["lts" | "ltu" | "eq" as test, a, b], 1]:
            symbol, a, b = ("!=", a, b) if test == "eq" else ("<=", b, a)
        case [str(name), a, b] if name in _SYMBOLS:
            symbol = _SYMBOLS[name]
        case [str(name), *operands]:
            return f"{name}({', '.join(spelled(operand, name_of) for operand in operands)})"
        case _:
            return str(formula)
    a, b = (spelled(each, name_of, symbol not in ("==", "!=", "<", "<=")) for each in (a, b))
    return f"({a} {symbol} {b})" if is_operand else f"{a} {symbol} {b}"


def arguments_of(formula: Formula) -> set[int]:
    """The positions of the scalar arguments that a formula reads."""
    if isinstance(formula, int) or formula[0] == "size":
        return set()
    if formula[0] == "argument":
        return {formula[1]}
    return set().union(*map(arguments_of, formula[1:]))
