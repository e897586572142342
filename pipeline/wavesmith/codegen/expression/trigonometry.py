"""Circular functions and their inverses, computed in f64 with no branch."""

import math
from functools import cache
from itertools import pairwise

from wavesmith.codegen.expression.exponentials import in_f64, nearest_integer
from wavesmith.codegen.values import Value, copysign, fma, has_sign_bit, is_nan, polynomial, sqrt, where

_CHUNK_BITS = 28  # a chunk times an f32 is exact in f64


@cache
def _two_over_pi(bits: int) -> int:
    """Times 2^bits, by Machin's formula."""

    def arctan_of_inverse(n: int) -> int:
        return sum((-1) ** k * ((1 << (bits + 32)) // n ** (2 * k + 1) // (2 * k + 1)) for k in range(bits // 4))

    return (1 << (2 * bits + 33)) // (16 * arctan_of_inverse(5) - 4 * arctan_of_inverse(239))


def _chunks_of_two_over_pi(first: int) -> list[float]:
    """Three exact chunks, starting with number `first`, and all that follows them."""

    def rest(chunk: int) -> int:
        return _two_over_pi(256) % (1 << (256 - _CHUNK_BITS * chunk))

    return [bits / 2**256 for bits in (*(rest(k) - rest(k + 1) for k in range(first, first + 3)), rest(first + 3))]


def _split_f32(x: Value) -> tuple[Value, Value]:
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
    return quadrant, r


def _split_f64(x: Value) -> tuple[Value, Value]:
    """Payne and Hanek's way: the significand times those 192 bits of 2/pi that give neither whole turns nor nothing."""
    bits = abs(x).reinterpret()
    significand = (bits & (2**52 - 1)) | 2**52
    table = [(_two_over_pi(1216) >> (64 * (19 - word))) % 2**64 for word in range(20)]  # the first is before the point
    skipped = ((bits >> 52) - 1013).apply("arith.maxsi", 0)  # so that the product's top two bits count quadrants
    words = [bits.like(word) for word in table[:4]]
    for first in range(1, 17):
        words = [where(skipped >= 64 * first, new, old) for new, old in zip(table[first:], words, strict=False)]
    shift = skipped & 63
    top, middle, bottom = ((a << shift) | _down(_down(b, 1), 63 - shift) for a, b in pairwise(words))
    carried = _high_word(significand, bottom)
    low = significand * middle + carried
    high = significand * top + _high_word(significand, middle) + low.compare("ult", carried).to("extui", "i64")
    fraction = (high << 2) | _down(low, 62)  # signed, so that it counts from the nearest quadrant
    rest = fma(_down(low << 2, 11).to("sitofp", "f64"), 2.0**-53, fraction.to("sitofp", "f64"))
    r = where(abs(x) < math.inf, rest * (math.pi * 2.0**-65), math.nan)
    is_small = abs(x) < math.pi / 4
    return where(is_small, 0, (high + 2**61) >> 62), where(is_small, abs(x), r)


def _down(word: Value, count: Value | int) -> Value:
    return word.apply("arith.shrui", count)


def _high_word(a: Value, b: Value) -> Value:
    """Of the unsigned product."""
    (a_high, a_low), (b_high, b_low) = ((_down(each, 32), each & (2**32 - 1)) for each in (a, b))
    first = a_high * b_low + _down(a_low * b_low, 32)
    return a_high * b_high + _down(first, 32) + _down(a_low * b_high + (first & (2**32 - 1)), 32)


def _reduce(x: Value) -> tuple[Value, Value, Value]:
    """With |x| = quadrant * pi/2 + r: the quadrant, sin(r) and cos(r)."""
    quadrant, r = _split_f32(x) if x.type == "f32" else _split_f64(x)
    terms = 5 if x.type == "f32" else 9
    sine = r * polynomial(r * r, [(-1) ** k / math.factorial(2 * k + 1) for k in range(terms)])
    cosine = polynomial(r * r, [(-1) ** k / math.factorial(2 * k) for k in range(terms + 1)])
    if x.type == "f32":
        sine, cosine = sine.to("truncf", "f32"), cosine.to("truncf", "f32")
    return quadrant.to("trunci", "i32"), sine, cosine


def _sine_in_quadrant(quadrant: Value, sine: Value, cosine: Value) -> Value:
    result = where((quadrant & 1).equals(0), sine, cosine)
    return where((quadrant & 2).equals(0), result, -result)


def sin(x: Value) -> Value:
    result = _sine_in_quadrant(*_reduce(x))
    return where(has_sign_bit(x), -result, result)


def cos(x: Value) -> Value:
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
