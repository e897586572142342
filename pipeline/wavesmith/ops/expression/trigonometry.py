"""Circular functions and their inverses, computed in f64 with no branch."""

import math

from wavesmith.ops.expression.exponentials import in_f64, nearest_integer
from wavesmith.ops.expression.values import Value, copysign, fma, has_sign_bit, is_nan, polynomial, sqrt, where

_TWO_OVER_PI = 0xA2F9836E4E441529FC2757D1F534DDC0DB6295993C439041FE5163ABDEBBC561  # times 2^256
_CHUNK_BITS = 28  # a chunk times an f32 is exact in f64


def _chunks_of_two_over_pi(first: int) -> list[float]:
    """Three exact chunks, starting with number `first`, and all that follows them."""

    def rest(chunk: int) -> int:
        return _TWO_OVER_PI % (1 << (256 - _CHUNK_BITS * chunk))

    return [bits / 2**256 for bits in (*(rest(k) - rest(k + 1) for k in range(first, first + 3)), rest(first + 3))]


def _reduce(x: Value) -> tuple[Value, Value, Value]:
    """For an f32 x with |x| = quadrant * pi/2 + r: the quadrant, sin(r) and cos(r)."""
    a = abs(x).to("extf", "f64")
    chunks = [a.like(chunk) for chunk in _chunks_of_two_over_pi(0)]
    for first in (1, 2, 3):
        # From here on, the chunks before `first` add only whole turns.
        skips = a >= 2.0 ** (25 + _CHUNK_BITS * first)
        chunks = [where(skips, new, old) for new, old in zip(_chunks_of_two_over_pi(first), chunks, strict=True)]
    lead = a * chunks[0]
    lead = fma((lead * 0.25).apply("math.floor"), -4, lead)
    whole, quadrant = nearest_integer(fma(a, chunks[2], fma(a, chunks[1], lead)))
    r = fma(a, chunks[3], fma(a, chunks[2], fma(a, chunks[1], lead - whole))) * (math.pi / 2)
    sine = r * polynomial(r * r, [(-1) ** k / math.factorial(2 * k + 1) for k in range(5)])
    cosine = polynomial(r * r, [(-1) ** k / math.factorial(2 * k) for k in range(6)])
    return quadrant.to("trunci", "i32"), sine.to("truncf", "f32"), cosine.to("truncf", "f32")


def _sine_in_quadrant(quadrant: Value, sine: Value, cosine: Value) -> Value:
    result = where((quadrant & 1).equals(0), sine, cosine)
    return where((quadrant & 2).equals(0), result, -result)


def sin(x: Value) -> Value:
    if x.type == "f64":
        return x.apply("math.sin")
    result = _sine_in_quadrant(*_reduce(x))
    return where(has_sign_bit(x), -result, result)


def cos(x: Value) -> Value:
    if x.type == "f64":
        return x.apply("math.cos")
    quadrant, sine, cosine = _reduce(x)
    return _sine_in_quadrant(quadrant + 1, sine, cosine)


def tan(x: Value) -> Value:
    return sin(x) / cos(x)


def _angle(y: Value, x: Value, terms: int) -> Value:
    is_steep = abs(y) > abs(x)
    small, large = where(is_steep, abs(x), abs(y)), where(is_steep, abs(y), abs(x))
    slope = where(large.equals(0), 0, where(small.equals(large), 1, small / large))
    past_eighth = slope > math.sqrt(2) - 1
    t = where(past_eighth, (slope - 1) / (slope + 1), slope)
    angle = t * polynomial(t * t, [(-1) ** k / (2 * k + 1) for k in range(terms)])
    angle = where(past_eighth, angle + math.pi / 4, angle)
    angle = where(is_steep, math.pi / 2 - angle, angle)
    angle = where(has_sign_bit(x), math.pi - angle, angle)
    return where(is_nan(x) | is_nan(y), math.nan, copysign(angle, y))


def _series_terms(x: Value) -> int:
    return 10 if x.type == "f32" else 21


def atan2(y: Value, x: Value) -> Value:
    return in_f64(lambda *wide: _angle(wide[0], wide[1], _series_terms(x)))(y, x)


def atan(x: Value) -> Value:
    return atan2(x, x.like(1))


def asin(x: Value) -> Value:
    return in_f64(lambda wide: _angle(wide, sqrt((1 - wide) * (1 + wide)), _series_terms(x)))(x)


def acos(x: Value) -> Value:
    return in_f64(lambda wide: _angle(sqrt((1 - wide) * (1 + wide)), wide, _series_terms(x)))(x)


def hypot(x: Value, y: Value) -> Value:
    x_is_larger = abs(x) > abs(y)
    small, large = where(x_is_larger, abs(y), abs(x)), where(x_is_larger, abs(x), abs(y))
    ratio = where(small.equals(0), 0, small / large)
    return where(abs(x).equals(math.inf) | abs(y).equals(math.inf), math.inf, large * sqrt(fma(ratio, ratio, 1)))
