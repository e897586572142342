"""Print the fitted coefficients in wavesmith.ops.expression, lowest power first. Needs mpmath."""

import mpmath
import numpy as np

mpmath.mp.dps = 50
ERFC_PIVOT = 2


def scaled_erfc(t: mpmath.mpf) -> mpmath.mpf:
    """(a + pivot) * exp(a^2) * erfc(a), where t = (a - pivot) / (a + pivot)."""
    a = ERFC_PIVOT * (1 + t) / (1 - t)
    return (a + ERFC_PIVOT) * mpmath.exp(a * a) * mpmath.erfc(a)


def fit_scaled_erfc(limit: float, terms: int) -> list[float]:
    end = (limit - ERFC_PIVOT) / (limit + ERFC_PIVOT)
    return [float(c) for c in reversed(mpmath.chebyfit(scaled_erfc, [-1, end], terms))]


def fit_log2_normal_tail(limit: float, degree: int) -> list[float]:
    """log2 of the normal distribution's tail. Far out, where results are tiny, the weight eases."""
    a = limit * (1 - np.cos(np.linspace(0, np.pi, 2000))) / 2
    exact = np.array([float(mpmath.log(mpmath.ncdf(-x), 2)) for x in a])
    return np.polynomial.Polynomial.fit(a, exact, degree, w=1 / (1 + (a / 3) ** 4)).convert().coef.tolist()


if __name__ == "__main__":
    print("_SCALED_ERFC f32", [float(f"{c:.9g}") for c in fit_scaled_erfc(11, 11)])
    print("_SCALED_ERFC f64", fit_scaled_erfc(28, 26))
    print("_LOG2_NORMAL_TAIL", [float(f"{c:.9g}") for c in fit_log2_normal_tail(15, 9)])
