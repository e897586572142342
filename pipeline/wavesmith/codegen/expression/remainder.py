"""An exact f64 fmod with no branch, for the CPU, where IREE links none."""

import math

from wavesmith.codegen.expression.exponentials import nearest_integer, scale
from wavesmith.codegen.values import Value, copysign, fma, is_nan, where

_MANTISSA_BITS = 52
_BIAS = 1023


def _as_integer(x: Value) -> tuple[Value, Value]:
    """A positive value's 53 significant bits as a whole number, and its biased exponent."""
    is_subnormal = x < 2.0 ** (1 - _BIAS)
    bits = where(is_subnormal, x * 2.0**64, x).reinterpret()
    significand = (bits & (2**_MANTISSA_BITS - 1)) | ((_BIAS + _MANTISSA_BITS) << _MANTISSA_BITS)
    return significand.reinterpret(), (bits >> _MANTISSA_BITS) - where(is_subnormal, 64, bits.like(0))


def fmod(x: Value, y: Value) -> Value:
    """With x = n * 2^i and y = m * 2^j, this is (n * 2^(i - j) mod m) * 2^j. The power comes by squaring."""
    (n, i), (m, j) = _as_integer(abs(x)), _as_integer(abs(y))
    inverse, distance = 1 / m, (i - j) & 0xFFF

    def centred(value: Value) -> Value:
        return fma(-nearest_integer(value, inverse)[0], m, value)

    def product(a: Value, b: Value) -> Value:
        # Both are at most m/2, which keeps every step here exact.
        high = a * b
        return centred(centred(high) + fma(a, b, -high))

    power = (((distance >> 6) + _BIAS) << _MANTISSA_BITS).reinterpret()
    for bit in (32, 16, 8, 4, 2, 1):
        power = product(power, power)
        power = centred(where((distance & bit).equals(0), power, power + power))
    residue = product(power, centred(n))
    magnitude = scale(where(residue < 0, residue + m, residue) * 2.0**-_MANTISSA_BITS, j - _BIAS)
    result = where(abs(x) < abs(y), x, copysign(magnitude, x))
    return where(~(abs(x) < math.inf) | y.equals(0) | is_nan(y), math.nan, result)
