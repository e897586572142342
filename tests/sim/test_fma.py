from fractions import Fraction

import numpy as np
import pytest

from wavesmith.sim.semantics.fma import fma


def rounded_once(exact, dtype):
    info = np.finfo(dtype)
    size = abs(exact)
    exponent = size.numerator.bit_length() - size.denominator.bit_length()
    exponent -= size < Fraction(2) ** exponent
    step = Fraction(2) ** (max(exponent, info.minexp) - info.nmant)
    nearest = round(size / step) * step
    return (-1 if exact < 0 else 1) * (np.inf if nearest > Fraction(float(info.max)) else float(nearest))


@pytest.mark.parametrize("dtype", [np.float16, np.float32, np.float64])
@np.errstate(all="ignore")
def test_fma_rounds_once(dtype):
    random = np.random.default_rng(0)
    info = np.finfo(dtype)
    count = 6000
    # Short mantissas make products that land on ties, which an addend far below must then break.
    bits = random.integers(1, info.nmant + 2, (2, count))
    exponents = random.integers((info.minexp - info.nmant) // 2 - 2, info.maxexp // 2 + 2, (2, count))
    exponents[:, :1000] = info.minexp // 2 - random.integers(0, 4, (2, 1000))  # subnormal results
    a, b = np.ldexp(random.integers(0, 2**bits) | 1, exponents - bits).astype(dtype)
    distance = random.choice([0, 0, -1, 3, 300, -300, -info.nmant, -3 * info.nmant], count)
    c = np.ldexp(a * b * random.choice([-1, 1], count), distance).astype(dtype)
    a, b, c = (side[np.isfinite(a * 0 + b * 0 + c)] for side in (a, b, c))
    exact = (Fraction(float(x)) * Fraction(float(y)) + Fraction(float(z)) for x, y, z in zip(a, b, c, strict=True))
    expected = np.array([rounded_once(value, dtype) for value in exact], dtype)
    assert (expected != a * b + c).sum() > 100
    np.testing.assert_array_equal(fma(a, b, c), expected)


@pytest.mark.parametrize("dtype", [np.float32, np.float64])
@np.errstate(all="ignore")
def test_fma_of_zeros_and_infinities(dtype):
    huge = np.finfo(dtype).max
    cases = [(huge, 2, -huge, huge), (huge, huge, -np.inf, -np.inf), (0, np.inf, 1, np.nan), (-0.0, 1, -0.0, -0.0)]
    a, b, c, expected = np.array([*cases, (1, -1, 1, 0.0)], dtype).T
    result = fma(a, b, c)
    np.testing.assert_array_equal(result, expected)
    assert list(np.signbit(result[-2:])) == [True, False]
