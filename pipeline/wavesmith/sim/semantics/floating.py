"""Float arithmetic. Instructions that hardware only approximates are rounded correctly here."""

import operator

import numpy as np

from wavesmith.sim.arrays import Lanes
from wavesmith.sim.semantics import bits, division
from wavesmith.sim.semantics.fma import fma
from wavesmith.sim.semantics.table import Function, Poison, Table


def _ordering_zeros(pick: Function, merge_signs: Function) -> Function:
    """-0 is less than +0, which NumPy leaves open."""

    def extreme(a: Lanes, b: Lanes) -> Lanes:
        return np.where(a == b, merge_signs(bits.unsigned(a), bits.unsigned(b)).view(a.dtype), pick(a, b))

    return extreme


# NumPy's own fmin and fmax treat a signalling NaN differently from one platform to the next.
min_number = _ordering_zeros(lambda a, b: np.where((a < b) | (b != b), a, b), operator.or_)
max_number = _ordering_zeros(lambda a, b: np.where((a > b) | (b != b), a, b), operator.and_)
_minimum = _ordering_zeros(np.minimum, operator.or_)
_maximum = _ordering_zeros(np.maximum, operator.and_)


def _chain(first: Function, second: Function) -> Function:
    return lambda a, b, c: second(first(a, b), c)


def _median(a: Lanes, b: Lanes, c: Lanes) -> Lanes:
    low = min_number(a, b)
    middle = max_number(low, min_number(max_number(a, b), c))
    return np.where(np.isnan(a) | np.isnan(b) | np.isnan(c), min_number(low, c), middle)


def flushed(a: Lanes) -> Lanes:
    return np.where(np.abs(a) < np.finfo(a.dtype).smallest_normal, np.copysign(0, a), a)


def _transcendental(function: Function) -> Function:
    """The f32 forms flush subnormals whatever the mode says, and compilers scale around that."""

    def approximate(a: Lanes) -> Lanes:
        if a.dtype != np.float32:
            return function(a.astype(np.float64))
        return flushed(function(flushed(a).astype(np.float64)).astype(np.float32))

    return approximate


def _unfused(a: Lanes, b: Lanes, c: Lanes) -> Lanes:
    return flushed(flushed(flushed(a) * flushed(b)) + flushed(c))


def _fraction(a: Lanes) -> Lanes:
    return np.minimum(a - np.floor(a), 1 - np.finfo(a.dtype).epsneg)


def _radians(turns: Lanes) -> Lanes:
    return np.fmod(turns.astype(np.float64), 1) * (2 * np.pi)


def _exponent(a: Lanes) -> Lanes:
    return np.where(np.isfinite(a), np.frexp(a)[1], 0)


TABLE = Table()
add = TABLE.add
_FLOATS = "f16 f32 f64"

add(
    "T = T T",
    {
        "v_add_T": operator.add,
        "v_sub_T": operator.sub,
        "v_subrev_T": lambda a, b: b - a,
        "v_mul_T": operator.mul,
        "v_mul_legacy_T": lambda a, b: np.where((a == 0) | (b == 0), 0, a * b),
        "v_min_T": min_number,
        "v_max_T": max_number,
        "v_minimum_T": _minimum,
        "v_maximum_T": _maximum,
    },
    types=_FLOATS,
)
add(
    "T = T T T",
    {
        "v_min3_T": _chain(min_number, min_number),
        "v_max3_T": _chain(max_number, max_number),
        "v_minmax_T": _chain(min_number, max_number),
        "v_maxmin_T": _chain(max_number, min_number),
        "v_minimum3_T": _chain(_minimum, _minimum),
        "v_maximum3_T": _chain(_maximum, _maximum),
        "v_minimummaximum_T": _chain(_minimum, _maximum),
        "v_maximumminimum_T": _chain(_maximum, _minimum),
        "v_med3_T": _median,
    },
    types="f16 f32",
)

# The "ak" and "mk" forms differ only in which operand is a literal.
add("T = T T T", {"v_fma_T": fma, "v_fmaak_T": fma, "v_fmamk_T": fma}, types=_FLOATS)
add("T = T T T@dst", {"v_fmac_T": fma}, types=_FLOATS)
add("T = T T T", {"v_mad_T": _unfused, "v_madak_T": _unfused, "v_madmk_T": _unfused}, types="f16 f32")
add("T = T T T@dst", {"v_mac_T": _unfused}, types="f16 f32")

add(
    "T = T",
    {
        "v_floor_T": np.floor,
        "v_ceil_T": np.ceil,
        "v_trunc_T": np.trunc,
        "v_rndne_T": np.rint,
        "v_fract_T": _fraction,
        "v_frexp_mant_T": lambda a: np.frexp(a)[0],
        "v_rcp_T": _transcendental(np.reciprocal),
        "v_rcp_iflag_T": _transcendental(np.reciprocal),
        "v_sqrt_T": _transcendental(np.sqrt),
        "v_rsq_T": _transcendental(lambda a: 1 / np.sqrt(a)),
        "v_exp_T": _transcendental(np.exp2),
        "v_log_T": _transcendental(np.log2),
        "v_sin_T": lambda turns: np.sin(_radians(turns)),
        "v_cos_T": lambda turns: np.cos(_radians(turns)),
    },
    types=_FLOATS,
)
add("i32 = T", {"v_frexp_exp_i32_T": _exponent}, types="f32 f64")
add("i16 = f16", {"v_frexp_exp_i16_f16": _exponent})
add("T = T i32", {"v_ldexp_T": np.ldexp}, types="f32 f64")
add("f16 = f16 i16", {"v_ldexp_f16": np.ldexp})
add("b32 = f16 f16", {"v_pack_b32_f16": lambda low, high: bits.join(high, low)}, Poison.BITS)

add("T mask = T T T", {"v_div_scale_T": division.div_scale}, types="f32 f64")
add("T = T T T mask@vcc", {"v_div_fmas_T": division.div_fmas}, types="f32 f64")
add("T = T T T", {"v_div_fixup_T": division.div_fixup}, types=_FLOATS)
add("f64 = f64 u32", {"v_trig_preop_f64": division.trig_preop})
