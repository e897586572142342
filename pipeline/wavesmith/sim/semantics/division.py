"""The helpers of IEEE division and of trigonometric range reduction."""

import functools

import numpy as np

from wavesmith.sim.arrays import Array, Lanes
from wavesmith.sim.semantics import bits
from wavesmith.sim.semantics.fma import fma

# By bytes of the type: the power of two to scale by, and the difference of exponents that nears overflow.
_SCALE = {4: 64, 8: 128}
_HUGE_QUOTIENT = {4: 96, 8: 768}
_TWO_OVER_PI_BITS = 1201


def _exponent(a: Lanes) -> Lanes:
    """As stored, with its bias."""
    info = np.finfo(a.dtype)
    return (bits.unsigned(a) >> info.nmant & (1 << info.nexp) - 1).astype(np.int32)


def div_scale(a: Lanes, denominator: Lanes, numerator: Lanes) -> tuple[Lanes, Lanes]:
    """Scale one side of a division away from subnormals, and say whether the quotient must be scaled back."""
    info = np.finfo(a.dtype)
    step = _SCALE[a.itemsize]
    huge_denominator = np.abs(denominator) > 1 / info.smallest_normal
    tiny_quotient = np.abs(numerator / denominator) < info.smallest_normal
    cases = (  # the first that holds gives the scale and the flag
        (_exponent(numerator) - _exponent(denominator) >= _HUGE_QUOTIENT[a.itemsize], step * (a == denominator), True),
        (_exponent(denominator) == 0, step, False),
        (huge_denominator & tiny_quotient, -step * (a == denominator), True),
        (huge_denominator, -step, False),
        (tiny_quotient, step * (a == numerator), True),
        (_exponent(numerator) <= info.nmant + 1, step, False),
    )
    conditions, scales, flags = zip(*cases, strict=True)
    zero = (numerator == 0) | (denominator == 0)
    scaled = np.ldexp(a, np.select(conditions, scales, 0))
    return np.where(zero, np.nan, scaled), np.select(conditions, flags, False) & ~zero


def div_fmas(a: Lanes, b: Lanes, quotient: Lanes, scaled: Lanes) -> Lanes:
    """The last step of a division. A scaled quotient's size tells which way it was scaled."""
    step = _SCALE[a.itemsize]
    return fma(a, b, quotient, np.where(np.abs(quotient) >= 2, step, -step) * scaled)


def div_fixup(quotient: Lanes, denominator: Lanes, numerator: Lanes) -> Lanes:
    info = np.finfo(quotient.dtype)
    exact = numerator / denominator
    special = ~np.isfinite(numerator) | ~np.isfinite(denominator) | (numerator == 0) | (denominator == 0)
    underflow = _exponent(numerator) - _exponent(denominator) < info.minexp - info.nmant - 1
    size = np.where(underflow, 0, np.where(np.isfinite(quotient), quotient, np.inf))
    return np.where(special, exact, np.copysign(size, exact))


def _arctangent_of_inverse(n: int, one: int) -> int:
    terms = range(1, one.bit_length(), 2)
    return sum((-1) ** (k // 2) * (one // (k * n**k)) for k in terms)


@functools.cache
def _two_over_pi_segments() -> Array:
    """The 53 bits that start at each position of 2/pi, as integers."""
    one = 1 << _TWO_OVER_PI_BITS + 64
    pi = 16 * _arctangent_of_inverse(5, one) - 4 * _arctangent_of_inverse(239, one)  # Machin's formula
    fraction = (2 * one << _TWO_OVER_PI_BITS) // pi
    starts = range(_TWO_OVER_PI_BITS + 1)
    return np.array([(fraction << start + 53 >> _TWO_OVER_PI_BITS) % 2**53 for start in starts], np.float64)


def trig_preop(a: Lanes, segment: Lanes) -> Lanes:
    """A segment of 2/pi, counted from the first bit that affects the fraction of a * 2/pi."""
    exponent = _exponent(a)
    start = (segment & 31).astype(np.int32) * 53 + np.maximum(exponent - 1077, 0)
    return np.ldexp(_two_over_pi_segments().take(start, mode="clip"), 128 * (exponent >= 1968) - 53 - start)
