"""The error function and activations. Each keeps its digits far into its negative tail."""

import math

from wavesmith.codegen.expression.exponentials import BOOST, LOG2_E, boosted_exp, expm1, log1p
from wavesmith.codegen.values import Value, at_least, at_most, copysign, fma, polynomial, where

# Both tables come from tools/fit_polynomials.py.
_ERFC_PIVOT = 2
_SCALED_ERFC = {
    "f32": (
        1.02158271, -0.687160713, 0.279471707, -0.0364414516, -0.021504993, 0.0064741092, 0.00305958398,
        -0.000828975242, -0.000587706004, 4.56321511e-05, 6.73049058e-05,
    ),
    "f64": (
        1.021582705242023, -0.6871606844138107, 0.27947209255605504, -0.03644223150686515, -0.02151066188950295,
        0.006479185067174951, 0.003090612059543539, -0.0008372960517456697, -0.0006630735087160643,
        3.437132100284366e-05, 0.00014447075861913195, 3.414965877754275e-05, -2.1696122590609163e-05,
        -1.6124173369140492e-05, -1.1267021640564996e-06, 3.652929871386714e-06, 2.0072353130380535e-06,
        -1.4734934103159024e-08, -5.850370439865759e-07, -3.0491877712235964e-07, 1.820464376857652e-08,
        9.74835522087275e-08, 3.781708868107648e-08, -7.0306333052828725e-09, -8.841647730631768e-09,
        -1.8586229549868718e-09,
    ),
}  # fmt: skip
_LOG2_NORMAL_TAIL = (
    -0.999991128, -1.15134594, -0.458112622, -0.0544550904, 0.00884811357, -0.00105692646, 8.76926183e-05,
    -4.71672553e-06, 1.46541986e-07, -1.9845255e-09,
)  # fmt: skip
_ERFC_VANISHES = {"f32": 11, "f64": 28}
_GELU_LINEAR = 2 * math.sqrt(2 / math.pi)
_GELU_CUBIC = 0.044715 * _GELU_LINEAR


def _boosted_erfc(a: Value, scale_squared: float) -> Value:
    """erfc(a * scale) * BOOST for a >= 0. Scaling `a` first would round it, and the tail magnifies that."""
    scale = math.sqrt(scale_squared)
    a = at_most(a, _ERFC_VANISHES[a.type] / scale)
    pivot = _ERFC_PIVOT / scale
    t = (a - pivot) / (a + pivot)
    smooth = polynomial(t, [c / scale for c in _SCALED_ERFC[a.type]]) / (a + pivot)
    square = a * a
    return boosted_exp(square * -scale_squared, fma(a, a, -square) * -scale_squared, smooth)


def _erf_over_x(x: Value, scale: float = 1, factor: float = 1) -> Value:
    """factor * erf(x * scale) / x, for |x * scale| under 0.875."""
    terms = range(10 if x.type == "f32" else 18)
    lead = factor * 2 / math.sqrt(math.pi)
    return polynomial(
        x * x, [lead * (-1) ** k * scale ** (2 * k + 1) / (math.factorial(k) * (2 * k + 1)) for k in terms]
    )


def erfc(x: Value) -> Value:
    tail = _boosted_erfc(abs(x), 1) * (1 / BOOST)
    return where(abs(x) < 0.5, fma(-x, _erf_over_x(x), 1), where(x < 0, 2 - tail, tail))


def erf(x: Value) -> Value:
    return where(abs(x) < 0.875, x * _erf_over_x(x), copysign(fma(_boosted_erfc(abs(x), 1), -1 / BOOST, 1), x))


def gelu(x: Value) -> Value:
    tail = _boosted_erfc(abs(x), 0.5)
    far = where(x < 0, (x * tail) * (0.5 / BOOST), x * fma(tail, -0.5 / BOOST, 1))
    return where(abs(x) < 0.75, x * fma(x, _erf_over_x(x, math.sqrt(0.5), 0.5), 0.5), far)


def _times_sigmoid(factor: Value, x: Value, decay: Value) -> Value:
    """factor * sigmoid(x), given exp(-|x|) * BOOST."""
    is_negative = x < 0
    quotient = where(is_negative, factor * decay, factor) / fma(decay, 1 / BOOST, 1)
    return where(is_negative, quotient * (1 / BOOST), quotient)


def sigmoid(x: Value) -> Value:
    return _times_sigmoid(x.like(1), x, boosted_exp(-abs(x)))


def silu(x: Value) -> Value:
    return _times_sigmoid(x, x, boosted_exp(-abs(x)))


def _gelu_tanh_argument(x: Value) -> Value:
    return x * fma(x * x, _GELU_CUBIC, _GELU_LINEAR)


def gelu_tanh(x: Value) -> Value:
    if x.type == "f64":
        return _times_sigmoid(x, x, boosted_exp(-_gelu_tanh_argument(abs(x))))
    # The tail magnifies the argument's rounding, so it is carried in two parts.
    exact = -_gelu_tanh_argument(abs(x).to("extf", "f64"))
    high = exact.to("truncf", "f32")
    return _times_sigmoid(x, x, boosted_exp(high, (exact - high.to("extf", "f64")).to("truncf", "f32")))


def softplus(x: Value) -> Value:
    return at_least(x, 0) + log1p(boosted_exp(-abs(x)) * (1 / BOOST))


def mish(x: Value) -> Value:
    boosted = boosted_exp(-abs(x))
    e = boosted * (1 / BOOST)
    # x * tanh(softplus(x)), written on each side of zero as x * (1 - something small).
    negative = fma(x * boosted, -(e * (e + 1) / fma(e, e + 2, 2)), x * boosted) * (1 / BOOST)
    return where(x < 0, negative, x * (1 - 2 * e * e / fma(2 * e, e + 1, 1)))


def elu(x: Value, alpha: Value) -> Value:
    return where(x > 0, x, alpha * expm1(x))


def hardsigmoid(x: Value) -> Value:
    return at_most(at_least(x + 3, 0), 6) / 6


def hardswish(x: Value) -> Value:
    return x * hardsigmoid(x)


# A result that will be rounded to 16 bits needs no more than a GPU's one-instruction exp2 and reciprocal.
_APPROXIMATE = "fastmath<afn>"


def _quick_times_sigmoid(factor: Value, x: Value) -> Value:
    return factor.apply("arith.divf", 1 + (x * -LOG2_E).apply("math.exp2", flags=_APPROXIMATE), flags=_APPROXIMATE)


def quick_sigmoid(x: Value) -> Value:
    return _quick_times_sigmoid(x.like(1), x)


def quick_silu(x: Value) -> Value:
    return _quick_times_sigmoid(x, x)


def quick_gelu_tanh(x: Value) -> Value:
    return _quick_times_sigmoid(x, _gelu_tanh_argument(x))


def quick_gelu(x: Value) -> Value:
    a = abs(x).apply("arith.minnumf", 15)
    tail = polynomial(a, _LOG2_NORMAL_TAIL).apply("math.exp2", flags=_APPROXIMATE)
    return x * where(x < 0, tail, 1 - tail)
