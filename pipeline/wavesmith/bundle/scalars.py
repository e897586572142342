"""What the host works out from a call's scalars before a launch. Integers have any size here, as in Python."""

import operator
from collections.abc import Callable, Mapping, Sequence
from typing import Any

from msgspec import Struct

from wavesmith.errors import ArgumentError, BundleError

# A number, or (operation, *operands). The leaf ("scalar", key) is one of the call's scalars.
ScalarFormula = Any
_MOST_BITS = 4096


class Passed(Struct, frozen=True, tag="scalar"):
    """One scalar of a compiled function. In a bundle, its formula's keys are positions among the kernel's inputs."""

    dtype: str
    formula: ScalarFormula


def _bounded(bits: float) -> None:
    if bits > _MOST_BITS:
        raise OverflowError(f"an integer has more than {_MOST_BITS:,} bits")


def _power(base: Any, exponent: Any) -> Any:
    if isinstance(base, int) and isinstance(exponent, int):
        _bounded((abs(base).bit_length() - 1) * exponent * bool(base))
    return base**exponent


def _shift_left(value: int, count: int) -> int:
    _bounded(count)
    return value << count


def _whole(value: Any) -> int:
    if value != int(value):
        raise ArgumentError(f"the scalars work out to {value} where an integer is needed; make one of them a float")
    return int(value)


def _within(value: Any, low: int, high: int) -> int:
    if not low <= value <= high:
        raise ArgumentError(f"a scalar is {value}, and its place in the kernel takes {low} to {high}; cast the array")
    return _whole(value)


# By the names that expressions give them. An integer divided by zero is 0, as in a kernel.
ARITHMETIC: Mapping[str, Callable[..., Any]] = {
    **{name: getattr(operator, name) for name in ("add", "sub", "mul", "neg", "abs", "xor", "invert")},
    **{name: getattr(operator, name) for name in ("eq", "ne", "lt", "le", "gt", "ge")},
    "and": operator.and_,
    "or": operator.or_,
    "shl": _shift_left,
    "shr": operator.rshift,
    "pow": _power,
    "square": lambda a: _power(a, 2),
    "floordiv": lambda a, b: b and a // b,
    "mod": lambda a, b: b and a % b,
    "fmod": lambda a, b: b and a % (abs(b) if a >= 0 else -abs(b)),
    "floor": lambda a: int(a // 1),
    "ceil": lambda a: -int(-a // 1),
    "trunc": int,
    "round": round,
    "sign": lambda a: (a > 0) - (a < 0),
    "relu": lambda a: max(a, 0),
    "minimum": min,
    "maximum": max,
    "where": lambda condition, a, b: a if condition else b,
    "logical_not": operator.not_,
    "logical_and": lambda a, b: bool(a and b),
    "logical_or": lambda a, b: bool(a or b),
}
_OPERATIONS: Mapping[str, Callable[..., Any]] = {
    **ARITHMETIC,
    "float": float,
    "low_bits": lambda a: (_whole(a) + 2**63) % 2**64 - 2**63,
    "within": _within,
}


def _evaluator(formula: ScalarFormula) -> Callable[[Any], Any]:
    match formula:
        case int() | float():
            return lambda _: formula
        case ["scalar", key]:
            return operator.itemgetter(key)
        case [str(name), *operands] if name in _OPERATIONS:
            operation, parts = _OPERATIONS[name], list(map(_evaluator, operands))
            return lambda scalars: operation(*[part(scalars) for part in parts])
    raise BundleError(f"a kernel's scalars hold the unknown formula {formula!r:.60}")


def evaluator(formula: ScalarFormula) -> Callable[[Sequence[Any] | Mapping[str, Any]], Any]:
    """A function of the call's scalars. It raises ArgumentError for what the kernel cannot take."""
    evaluate = _evaluator(formula)

    def checked(scalars: Sequence[Any] | Mapping[str, Any]) -> Any:
        try:
            return evaluate(scalars)
        except ArgumentError:
            raise
        except (ArithmeticError, TypeError, ValueError) as error:
            raise ArgumentError(f"cannot work out the arithmetic among the scalars: {error.args[-1]}") from None

    return checked


def as_given(key: int | str, dtype: str) -> Passed:
    """A scalar of the call that reaches the function as it is."""
    scalar = ("scalar", key)
    return Passed(dtype, ("float", scalar)) if "f" in dtype else Passed("i64", ("within", scalar, -(2**63), 2**63 - 1))
