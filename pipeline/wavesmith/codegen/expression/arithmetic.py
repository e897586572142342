"""Operators and exact functions, with PyTorch's answers at the edges."""

import math
import operator
from collections.abc import Callable

from wavesmith.codegen.expression.exponentials import round_half_even
from wavesmith.codegen.values import Value, at_least, copysign, is_nan, where

Operation = Callable[..., Value]


def _named(op: str) -> Operation:
    return lambda x, *others: x.apply(op, *others)


def _comparisons(prefix: str, equal: str, unequal: str) -> dict[str, Operation]:
    predicates = {"eq": equal, "ne": unequal, **{name: prefix + name for name in ("lt", "le", "gt", "ge")}}
    return {name: lambda x, y, p=predicate: x.compare(p, y) for name, predicate in predicates.items()}


def _sign(x: Value) -> Value:
    return where(x > 0, 1, where(x < 0, -1, x.like(0)))


def _needs_flooring(remainder: Value, divisor: Value) -> Value:
    return ~remainder.equals(0) & ((remainder < 0) ^ (divisor < 0))


def _floored(remainder: Value, divisor: Value) -> Value:
    return where(_needs_flooring(remainder, divisor), remainder + divisor, remainder)


def _float_floordiv(x: Value, y: Value, remainder: Value) -> Value:
    """floor(x / y) is one too high when the quotient rounds up to an integer, so go by the remainder."""
    quotient = (x - remainder) / y
    quotient = round_half_even(where(_needs_flooring(remainder, y), quotient - 1, quotient))
    return where(y.equals(0), x / y, where(quotient.equals(0), copysign(quotient, x / y), quotient))


def float_divisions(fmod: Operation) -> dict[str, Operation]:
    return {
        "fmod": fmod,
        "mod": lambda x, y: _floored(fmod(x, y), y),
        "floordiv": lambda x, y: _float_floordiv(x, y, fmod(x, y)),
    }


def _safe_divisor(y: Value) -> Value:
    """A CPU traps on these two, which would take the process down."""
    return where(y.equals(0) | y.equals(-1), 1, y)


def _signed_remainder(x: Value, y: Value) -> Value:
    return x.apply("arith.remsi", _safe_divisor(y))


def _signed_floordiv(x: Value, y: Value) -> Value:
    quotient = x.apply("arith.divsi", _safe_divisor(y))
    quotient = where(_needs_flooring(_signed_remainder(x, y), y), quotient - 1, quotient)
    return where(y.equals(0), 0, where(y.equals(-1), -x, quotient))


def _unsigned_remainder(x: Value, y: Value) -> Value:
    return x.apply("arith.remui", y.apply("arith.maxui", 1))


def _shift(op: str) -> Operation:
    return lambda x, y: where(y.compare("ult", x.bits), x.apply(op, y & (x.bits - 1)), 0)


def power_by_squaring(x: Value, exponent: int) -> Value:
    if exponent < 2:
        return x if exponent else x.like(1)
    even_part = power_by_squaring(x * x, exponent // 2)
    return even_part * x if exponent % 2 else even_part


def _wrapping_power(x: Value, y: Value) -> Value:
    result = x.like(1)
    for bit in range(x.bits):
        result = where((y & (1 << bit)).equals(0), result, result * x)
        x = x * x
    return result


def _signed_power(x: Value, y: Value) -> Value:
    return where((y < 0) & ~abs(x).equals(1), 0, _wrapping_power(x, y))


def _unchanged(x: Value) -> Value:
    return x


def _always(truth: bool) -> Operation:
    return lambda x: x.body.constant(truth, "i1")


_COMMON: dict[str, Operation] = {
    "add": operator.add,
    "sub": operator.sub,
    "mul": operator.mul,
    "neg": operator.neg,
    "square": lambda x: x * x,
}
_INTEGER: dict[str, Operation] = {
    **_COMMON,
    **dict.fromkeys(("floor", "ceil", "trunc", "round"), _unchanged),
    "and": operator.and_,
    "or": operator.or_,
    "xor": operator.xor,
    "invert": operator.invert,
    "shl": _shift("arith.shli"),
    "isnan": _always(False),
    "isinf": _always(False),
    "isfinite": _always(True),
}
ON_SIGNED: dict[str, Operation] = {
    **_INTEGER,
    **_comparisons("s", "eq", "ne"),
    "abs": abs,
    "sign": _sign,
    "relu": lambda x: x.apply("arith.maxsi", 0),
    "minimum": _named("arith.minsi"),
    "maximum": _named("arith.maxsi"),
    "floordiv": _signed_floordiv,
    "mod": lambda x, y: _floored(_signed_remainder(x, y), y),
    "fmod": _signed_remainder,
    "shr": lambda x, y: x >> y.apply("arith.minui", x.bits - 1),
    "pow": _signed_power,
}
ON_UNSIGNED: dict[str, Operation] = {
    **_INTEGER,
    **_comparisons("u", "eq", "ne"),
    "abs": _unchanged,
    "sign": lambda x: x.apply("arith.minui", 1),
    "relu": _unchanged,
    "minimum": _named("arith.minui"),
    "maximum": _named("arith.maxui"),
    "floordiv": lambda x, y: where(y.equals(0), 0, x.apply("arith.divui", y.apply("arith.maxui", 1))),
    "mod": _unsigned_remainder,
    "fmod": _unsigned_remainder,
    "shr": _shift("arith.shrui"),
    "pow": _wrapping_power,
}
ON_BOOL: dict[str, Operation] = {**ON_UNSIGNED, "add": operator.or_, "mul": operator.and_}
ON_FLOAT: dict[str, Operation] = {
    **_COMMON,
    **_comparisons("o", "oeq", "une"),
    **{name: _named(f"math.{name}") for name in ("floor", "ceil", "sqrt", "copysign")},
    "trunc": lambda x: copysign(abs(x).apply("math.floor"), x),
    "round": round_half_even,
    "div": operator.truediv,
    "reciprocal": lambda x: 1 / x,
    "abs": abs,
    "sign": _sign,
    "relu": lambda x: at_least(x, 0),
    "leaky_relu": lambda x, slope: where(x > 0, x, x * slope),
    "minimum": lambda x, y: where((x < y) | is_nan(x), x, y),
    "maximum": lambda x, y: where((x > y) | is_nan(x), x, y),
    **float_divisions(_named("arith.remf")),
    "isnan": is_nan,
    "isinf": lambda x: abs(x).equals(math.inf),
    "isfinite": lambda x: abs(x) < math.inf,
}
