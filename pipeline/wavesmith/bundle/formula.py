"""Integer formulas over a call's sizes. They are stored as data, so that any host can work them out."""

import ast
import math
import operator
from collections.abc import Callable, Iterator, Mapping
from functools import cache, lru_cache, reduce
from typing import Any, NamedTuple

from wavesmith.errors import BundleError

# An integer, or [operation or leaf, *operands]. Values are signed 64-bit integers, and a test gives 0 or 1.
Formula = int | list[Any]
ALIGNMENT = 64  # IREE assumes this of every binding


class Placed(NamedTuple):
    """One of a call's arrays, or a box of its elements, as formulas see it."""

    sizes: tuple[int, ...]
    strides: tuple[int, ...] = ()  # in elements
    item_size: int = 1
    address: int = 0  # of the array's element 0; only its alignment matters
    start: int = 0  # elements from there to the box's first
    shape: tuple[int, ...] = ()  # of the array, before its dimensions were merged

    def part(self, axis: int, start: int, stop: int) -> "Placed":
        sizes = (*self.sizes[:axis], stop - start, *self.sizes[axis + 1 :])
        return self._replace(sizes=sizes, start=self.start + start * self.strides[axis])

    @property
    def reach(self) -> tuple[int, int]:
        """Its lowest and highest elements, counted from its first."""
        ends = [(size - 1) * stride for size, stride in zip(self.sizes, self.strides, strict=True)]
        return sum(end for end in ends if end < 0), sum(end for end in ends if end > 0)

    @property
    def offset(self) -> int:
        """Elements to its first, from the last 64-byte boundary that is at or below all of them."""
        low = self.reach[0]
        lead = (self.address + (self.start + low) * self.item_size) % ALIGNMENT // self.item_size
        return 0 if 0 in self.sizes else lead - low

    @property
    def is_dense(self) -> bool:
        steps = enumerate(zip(self.sizes, self.strides, strict=True), 1)
        return 0 in self.sizes or all(size == 1 or step == math.prod(self.sizes[n:]) for n, (size, step) in steps)


def _along(numbers: tuple[int, ...], axis: int, otherwise: int) -> int:
    return numbers[axis] if axis >= -len(numbers) else otherwise


# Each takes what stands at a position among the arguments. A negative axis counts from the last, and one that
# the array lacks has size 1 and stride 0.
LEAVES: dict[str, Callable[..., int]] = {
    "argument": int,
    "size": lambda array, axis: _along(array.sizes, axis, 1),
    "stride": lambda array, axis: _along(array.strides, axis, 0),
    "extent": lambda array, axis: _along(array.shape, axis, 1),
    "rank": lambda array: len(array.shape),
    "count": lambda array: math.prod(array.sizes),
    "dense": lambda array: array.is_dense,
    "misalignment": lambda array: (array.address + array.start * array.item_size) % ALIGNMENT,
    "offset": lambda array: array.offset,
    "span": lambda array: 0 if 0 in array.sizes else array.offset + array.reach[1] + 1,
}
# Two more values stand among the arguments: the device's compute units, and which of its repeats a call is on.
UNITS, TURN = "units", "turn"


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


def _value(part: Any, known: Any) -> int:
    if type(part) is int:
        return part
    if leaf := LEAVES.get(part[0]):
        return leaf(known[part[1]], *part[2:])
    return OPERATIONS[part[0]](*[_value(each, known) for each in part[1:]])


def evaluate(part: Formula, known: Any) -> int:
    """`known` has a Placed for each array and a number for each scalar, by position."""
    try:
        return int(_value(part, known))
    except (LookupError, TypeError, AttributeError, RecursionError):
        raise BundleError("a stored formula is damaged, or is from a later release") from None


def holds(test: Formula, known: Any) -> bool:
    try:
        return bool(evaluate(test, known))
    except ZeroDivisionError:
        return False


def leaves_of(part: Formula) -> Iterator[list[Any]]:
    waiting = [part]
    while waiting:
        if isinstance(each := waiting.pop(), list):
            yield from [each] if each[0] in LEAVES else ()
            waiting += () if each[0] in LEAVES else each[1:]


_FUNCTIONS = {"min": "mins", "max": "maxs", "cdiv": "ceildivs"}
_OPERATORS = {ast.Add: "add", ast.Sub: "sub", ast.Mult: "mul", ast.FloorDiv: "floordivs", ast.Mod: "rems"}
_OPERATORS |= {ast.And: "and", ast.Or: "or"}  # type: ignore[dict-item]
# As (test, operands swapped, result negated).
_COMPARISONS = {
    ast.Eq: ("eq", False, False), ast.NotEq: ("eq", False, True), ast.Lt: ("lts", False, False),
    ast.Gt: ("lts", True, False), ast.LtE: ("lts", True, True), ast.GtE: ("lts", False, True),
}  # fmt: skip


def formula(text: str, /, **names: Any) -> Any:
    """From Python's syntax: + - * // %, comparisons, `and`, `or` and `not` on tests, min, max, cdiv and the leaves.

    `names` are integers, positions or other formulas. What is constant is worked out, so integers give an integer.
    """
    if any(isinstance(each, list) for each in names.values()):
        return _formula(text, **names)
    return _of_numbers(text, **names)


def _formula(text: str, /, **names: Any) -> Any:
    return _built(_parsed(text), {UNITS: ["argument", UNITS], TURN: ["argument", TURN], **names})


_of_numbers = lru_cache(2**14)(_formula)  # each call of new sizes asks the same of its arrays


@cache
def _parsed(text: str) -> ast.expr:
    return ast.parse(text, mode="eval").body


def _built(node: ast.expr, names: Mapping[str, Any]) -> Any:
    def combined(name: str, parts: list[ast.expr]) -> Any:
        return reduce(lambda a, b: applied(name, a, b), [_built(part, names) for part in parts])

    match node:
        case ast.Constant(int(number)):
            return number
        case ast.Name(name):
            return int(names[name]) if isinstance(names[name], int) else names[name]
        case ast.UnaryOp(op, operand):
            value = _built(operand, names)
            return applied("xor", value, 1) if isinstance(op, ast.Not) else applied("sub", 0, value)
        case ast.BinOp(left, op, right):
            return combined(_OPERATORS[type(op)], [left, right])
        case ast.BoolOp(op, values):
            return combined(_OPERATORS[type(op)], values)  # type: ignore[index]
        case ast.Compare(left, [op], [right]):
            test, is_swapped, is_negated = _COMPARISONS[type(op)]
            truth = combined(test, [right, left] if is_swapped else [left, right])
            return applied("xor", truth, 1) if is_negated else truth
        case ast.Call(ast.Name(name), args) if name in LEAVES:
            return [name, *(_built(each, names) for each in args)]
        case ast.Call(ast.Name(name), args):
            return combined(_FUNCTIONS[name], args)
    raise ValueError(f"a formula cannot hold {ast.unparse(node)}")


def applied(name: str, *operands: Formula) -> Formula:
    """The operation, or something shorter that equals it. `and` and `or` must be given tests."""
    if all(isinstance(each, int) for each in operands):
        return int(OPERATIONS[name](*operands))
    match name, *operands:
        case ["mul" | "floordivs" | "ceildivs" | "and", kept, 1] | ["add" | "sub" | "or", kept, 0]:
            return kept  # type: ignore[return-value]
        case ["mul" | "and", 1, kept] | ["add" | "or", 0, kept]:
            return kept  # type: ignore[return-value]
        case ["mul" | "and", _, 0] | ["mul" | "and", 0, _] | ["rems", _, 1]:
            return 0
        case ["or", _, 1] | ["or", 1, _]:
            return 1
    return [name, *operands]


_SYMBOLS = {"add": "+", "sub": "-", "mul": "*", "eq": "==", "lts": "<", "ltu": "<", "and": "and", "or": "or"}
_SYMBOLS |= {"divs": "/", "divu": "/", "floordivs": "/", "rems": "%", "remu": "%"}


def spelled(part: Formula, name_of: Callable[..., str], is_operand: bool = False) -> str:
    """For people. `name_of` takes the parts of a leaf."""
    match part:
        case [str(name), *place] if name in LEAVES:
            return name_of(name, *place)
        case ["xor", ["lts" | "ltu" | "eq" as test, a, b], 1]:
            symbol, a, b = ("!=", a, b) if test == "eq" else ("<=", b, a)
        case [str(name), a, b] if name in _SYMBOLS:
            symbol = _SYMBOLS[name]
        case [str(name), *operands]:
            shown = next((own for own, stored in _FUNCTIONS.items() if stored == name), name)
            return f"{shown}({', '.join(spelled(operand, name_of) for operand in operands)})"
        case _:
            return str(part)
    a, b = (spelled(each, name_of, symbol not in ("==", "!=", "<", "<=")) for each in (a, b))
    return f"({a} {symbol} {b})" if is_operand else f"{a} {symbol} {b}"
