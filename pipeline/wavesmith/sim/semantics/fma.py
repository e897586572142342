"""Fused multiply-add with one rounding, which NumPy lacks.

The sum is first rounded to odd: an inexact result gets a 1 as its last bit, so that rounding it again cannot go wrong.
"""

from fractions import Fraction

import numpy as np

from wavesmith.sim.arrays import Lanes

_NEGLIGIBLE = 200  # a term this many binary places below another can only break a tie


def _two_sum(a: Lanes, b: Lanes) -> tuple[Lanes, Lanes]:
    total = a + b
    from_b = total - a
    return total, (a - (total - from_b)) + (b - from_b)


def _halves(a: Lanes) -> tuple[Lanes, Lanes]:
    spread = a * (2.0**27 + 1)
    high = spread - (spread - a)
    return high, a - high


def _two_product(a: Lanes, b: Lanes) -> tuple[Lanes, Lanes]:
    product = a * b
    a_high, a_low = _halves(a)
    b_high, b_low = _halves(b)
    return product, ((a_high * b_high - product) + a_high * b_low + a_low * b_high) + a_low * b_low


def _sum_to_odd(a: Lanes, b: Lanes) -> Lanes:
    total, error = _two_sum(a, b)
    inexact = np.abs(error) > 0
    too_large = inexact & (np.signbit(error) != np.signbit(total))
    return ((total.view(np.int64) - too_large) | inexact).view(np.float64)


def _fma64(a: Lanes, b: Lanes, c: Lanes, scale: Lanes) -> Lanes:
    a, b, c, scale = np.broadcast_arrays(a, b, c, scale)
    # Working on mantissas keeps every step far from overflow and underflow.
    (a_mantissa, a_exponent), (b_mantissa, b_exponent), (c_mantissa, c_exponent) = map(np.frexp, (a, b, c))
    exponent = a_exponent + b_exponent
    gap = c_exponent - exponent
    product, product_error = _two_product(a_mantissa, b_mantissa)
    total, error = _two_sum(np.ldexp(c_mantissa, np.clip(gap, -_NEGLIGIBLE, _NEGLIGIBLE)), product)
    mantissa = total + _sum_to_odd(error, product_error)
    exponent = np.where((gap > _NEGLIGIBLE) & (c != 0), c_exponent - _NEGLIGIBLE, exponent) + scale
    ordinary = np.isfinite(product) & (product != 0) & np.isfinite(c)
    result = np.where(ordinary, np.ldexp(mantissa, exponent), np.ldexp(product + c, scale))
    # ldexp rounds a second time where the result is subnormal, which matters only at an apparent tie.
    tied = ordinary & (np.abs(result) <= 2.0**-1022)
    if tied.any():
        tied &= np.abs(np.ldexp(mantissa, exponent + 1074)) % 1 == 0.5
        for at in zip(*np.nonzero(tied), strict=True):
            exact = (Fraction(a[at]) * Fraction(b[at]) + Fraction(c[at])) * Fraction(2) ** int(scale[at])
            result[at] = float(exact)
    return result


def fma(a: Lanes, b: Lanes, c: Lanes, scale: Lanes | None = None) -> Lanes:
    """(a * b + c) * 2**scale, in the widest of their types."""
    dtype = np.result_type(a, b, c)
    if dtype == np.float64:
        return _fma64(a, b, c, 0 if scale is None else scale)
    # The product of two narrower floats is exact in f64.
    total = _sum_to_odd(a.astype(np.float64) * b.astype(np.float64), c.astype(np.float64))
    return (total if scale is None else np.ldexp(total, scale)).astype(dtype)
