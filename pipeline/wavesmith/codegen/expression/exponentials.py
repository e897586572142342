"""exp, log and the functions built on them, in f32 or f64, from arithmetic alone and with no branch."""

import math
from collections.abc import Callable
from dataclasses import dataclass
from functools import wraps

from wavesmith.codegen.values import (
    Operand,
    Value,
    at_least,
    at_most,
    copysign,
    fma,
    has_sign_bit,
    is_nan,
    polynomial,
    sqrt,
    where,
)

LN2, LOG2_E, LOG10_E = 0.6931471805599453, 1.4426950408889634, 0.4342944819032518


@dataclass(frozen=True)
class Format:
    mantissa_bits: int
    bias: int
    ln2_high: float  # so short that its product with any exponent is exact
    ln2_low: float
    exp_terms: int
    log_terms: int

    @property
    def rounder(self) -> float:
        """Adding this rounds to an integer, and leaves that integer in the sum's low bits."""
        return 1.5 * 2.0**self.mantissa_bits

    @property
    def lowest_power(self) -> int:
        return -(self.bias + self.mantissa_bits + 2)


FORMATS = {
    "f32": Format(23, 127, 0.693145751953125, 1.428606820309417e-06, exp_terms=7, log_terms=4),
    "f64": Format(52, 1023, 0.6931471803691238, 1.9082149292705877e-10, exp_terms=13, log_terms=10),
}


def in_f64(function: Callable[..., Value]) -> Callable[..., Value]:
    """Run an f32 function in f64, where the errors of its steps do not show."""

    @wraps(function)
    def widened(*args: Value) -> Value:
        if args[0].type == "f64":
            return function(*args)
        return function(*(arg.to("extf", "f64") for arg in args)).to("truncf", "f32")

    return widened


def nearest_integer(x: Value, factor: Operand = 1.0) -> tuple[Value, Value]:
    """The integer nearest to a small x * factor, as a float and as an integer of the same width."""
    rounder = x.like(FORMATS[x.type].rounder)
    shifted = fma(x, factor, rounder)
    return shifted - rounder, shifted.reinterpret() - rounder.reinterpret()


def round_half_even(x: Value) -> Value:
    whole_from = 2.0 ** FORMATS[x.type].mantissa_bits
    return where(abs(x) < whole_from, copysign((abs(x) + whole_from) - whole_from, x), x)


def _power_of_two(exponent: Value) -> Value:
    form = FORMATS[f"f{exponent.bits}"]
    return ((exponent + form.bias) << form.mantissa_bits).reinterpret()


def scale(x: Value, exponent: Value) -> Value:
    """In two steps, because the result may be in range when the power of two is not."""
    half = exponent >> 1
    return x * _power_of_two(half) * _power_of_two(exponent - half)


def _expm1_near_zero(r: Value) -> Value:
    series = [1 / math.factorial(k) for k in range(2, FORMATS[r.type].exp_terms + 1)]
    return fma(r * r, polynomial(r, series), r)


def _split_exp(x: Value, tail: Operand | None = None) -> tuple[Value, Value]:
    """(p, n) such that exp(x + tail) = (1 + p) * 2^n."""
    form = FORMATS[x.type]
    n, exponent = nearest_integer(x, LOG2_E)
    r = fma(n, -form.ln2_high, x)
    r = fma(n, -form.ln2_low, r) if tail is None else r + fma(n, -form.ln2_low, tail)
    return _expm1_near_zero(r), exponent


def exp(x: Value, tail: Value | None = None) -> Value:
    form = FORMATS[x.type]
    inside = at_most(at_least(x, form.lowest_power * LN2), (form.bias + 2) * LN2)
    p, exponent = _split_exp(inside, None if tail is None else where(inside.equals(x), tail, 0))
    return scale(1 + p, exponent)


BOOST = 2.0**96


def boosted_exp(x: Value, tail: Value | None = None, factor: Operand = 1) -> Value:
    """factor * exp(x + tail) * BOOST for x <= 0. Where exp itself is subnormal, this still has all its digits."""
    p, exponent = _split_exp(x, tail)
    return where(
        x < (FORMATS[x.type].lowest_power - 16) * LN2, 0, fma(p, factor, factor) * _power_of_two(exponent + 96)
    )


def exp2(x: Value) -> Value:
    form = FORMATS[x.type]
    inside = at_most(at_least(x, form.lowest_power), form.bias + 2)
    n, exponent = nearest_integer(inside)
    return scale(1 + _expm1_near_zero((inside - n) * LN2), exponent)


def expm1(x: Value) -> Value:
    p, exponent = _split_exp(at_most(at_least(x, -50), (FORMATS[x.type].bias + 1.25) * LN2))
    half_power = _power_of_two(exponent - 1)
    return where(exponent.equals(0), copysign(p, x), 2 * fma(half_power, p, half_power - 0.5))


def _split_log(x: Value) -> tuple[Value, Value]:
    """(n, f) such that x = 2^n * (1 + f), with 1 + f between the square roots of 1/2 and 2."""
    form = FORMATS[x.type]
    is_subnormal = x < 2.0 ** (1 - form.bias)
    bits = where(is_subnormal, x * 2.0**64, x).reinterpret()
    exponent = (bits - x.like(math.sqrt(0.5)).reinterpret()) >> form.mantissa_bits
    fraction = (bits - (exponent << form.mantissa_bits)).reinterpret() - 1
    n = (exponent if exponent.bits == 32 else exponent.to("trunci", "i32")).to("sitofp", x.type)
    return where(is_subnormal, n - 64, n), fraction


def _atanh_series_rest(s: Value) -> Value:
    """2 atanh(s) = 2s + s * this."""
    return s * s * polynomial(s * s, [2 / (2 * k + 3) for k in range(FORMATS[s.type].log_terms)])


def _log1p_near_zero(f: Value) -> Value:
    s = f / (2 + f)
    return fma(-s, f - _atanh_series_rest(s), f)


def _log_edges(x: Value, ordinary: Value) -> Value:
    return where(x.equals(0), -math.inf, where(x < 0, math.nan, where(x < math.inf, ordinary, x)))


def log(x: Value) -> Value:
    n, f = _split_log(x)
    form = FORMATS[x.type]
    return _log_edges(x, fma(n, form.ln2_high, fma(n, form.ln2_low, _log1p_near_zero(f))))


def log2(x: Value) -> Value:
    n, f = _split_log(x)
    return _log_edges(x, fma(_log1p_near_zero(f), LOG2_E, n))


@in_f64
def log10(x: Value) -> Value:
    return log(x) * LOG10_E


def log1p(x: Value) -> Value:
    total = 1 + x
    rounding = (x - (total - 1)) / total
    return where(total.equals(1), x, log(total) + where(is_nan(rounding), 0, rounding))


def tanh(x: Value) -> Value:
    grown = expm1(2 * at_most(abs(x), 20))
    return copysign(grown / (grown + 2), x)


@in_f64
def sinh(x: Value) -> Value:
    grown = expm1(abs(x))
    return copysign(where(abs(x) < 20, 0.5 * (grown + grown / (grown + 1)), cosh(x)), x)


@in_f64
def cosh(x: Value) -> Value:
    root = exp(abs(x) / 2)  # exp(x) overflows before cosh does
    return fma(0.5 * root, root, 0.5 / (root * root))


@in_f64
def asinh(x: Value) -> Value:
    a = abs(x)
    is_large = a > 1e9
    above_one = where(is_large, a - 1, a + a * a / (1 + sqrt(fma(a, a, 1))))
    return copysign(log1p(above_one) + where(is_large, LN2, x.like(0)), x)


@in_f64
def acosh(x: Value) -> Value:
    t = x - 1
    is_large = x > 1e9
    result = log1p(where(is_large, t, t + sqrt(t * (t + 2)))) + where(is_large, LN2, x.like(0))
    return where(x < 1, math.nan, result)


@in_f64
def atanh(x: Value) -> Value:
    return copysign(0.5 * log1p(2 * abs(x) / (1 - abs(x))), x)


def _wide_log(x: Value) -> tuple[Value, Value]:
    """log(x) as a sum of two f64 values, since pow multiplies its error by up to 700."""
    n, f = _split_log(x)
    form = FORMATS[x.type]
    divisor = 2 + f
    s = f / divisor
    s_low = fma(-s, f - (divisor - 2), fma(-s, divisor, f)) / divisor
    lead = fma(n, form.ln2_high, 2 * s)
    rest = (2 * s - fma(n, -form.ln2_high, lead)) + fma(s, _atanh_series_rest(s), fma(n, form.ln2_low, 2 * s_low))
    high = lead + rest
    return high, rest - (high - lead)


def power(x: Value, y: Value) -> Value:
    magnitude = _positive_power(abs(x), y)
    is_whole = y.apply("math.floor").equals(y)
    is_odd = is_whole & ~(y * 0.5).apply("math.floor").equals(y * 0.5)
    result = where(is_odd & has_sign_bit(x), -magnitude, magnitude)
    result = where((x < 0) & (x > -math.inf) & ~is_whole, math.nan, result)
    return where(y.equals(0) | x.equals(1) | (x.equals(-1) & abs(y).equals(math.inf)), 1, result)


def _positive_power(x: Value, y: Value) -> Value:
    if x.type == "f32":
        return exp(y.to("extf", "f64") * log(x.to("extf", "f64"))).to("truncf", "f32")
    high, low = _wide_log(x)
    product = y * _log_edges(x, high)
    return exp(product, fma(y, low, fma(y, high, -product)))


@in_f64
def cbrt(x: Value) -> Value:
    root = _positive_power(abs(x), x.like(1 / 3))
    better = fma(abs(x) / (root * root) - root, 1 / 3, root)  # the exponent was not quite a third
    return copysign(where(is_nan(better), root, better), x)
