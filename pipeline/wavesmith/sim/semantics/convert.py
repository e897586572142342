"""Conversions between number formats."""

from typing import Any

import ml_dtypes
import numpy as np

from wavesmith.sim.arrays import Lanes
from wavesmith.sim.semantics import bits
from wavesmith.sim.semantics.matrix import FORMATS
from wavesmith.sim.semantics.table import TYPES, Function, Poison, Table

_EIGHT_BIT_FLOATS = {
    "fp8.fnuz": ml_dtypes.float8_e4m3fnuz,
    "bf8.fnuz": ml_dtypes.float8_e5m2fnuz,
    "fp8.ocp": ml_dtypes.float8_e4m3fn,
    "bf8.ocp": ml_dtypes.float8_e5m2,
}


def _saturating(name: str) -> Function:
    """Towards zero. NaN gives 0."""
    limits = np.iinfo(TYPES[name].dtype)
    return lambda a: np.clip(np.where(a == a, a.astype(np.float64), 0), limits.min, limits.max).astype(limits.dtype)


def _rounding(dtype: Any) -> Function:
    return lambda a: a.astype(dtype)


def _half_towards_zero(a: Lanes) -> Lanes:
    nearest = a.astype(np.float16)
    return bits.unsigned(nearest) - (np.abs(nearest) > np.abs(a))


def _pair(convert: Function) -> Function:
    return lambda low, high: bits.join(convert(high), convert(low))


def _byte(index: int) -> Function:
    return lambda a: a >> 8 * index & 0xFF


def _widening(dtype: Any) -> Function:
    return lambda a: a.astype(np.uint8).view(dtype).astype(np.float32)


def _scaled(name: str, dtype: Any) -> Function:
    """Two elements, or one of eight bits. Of the scale, only the exponent counts."""

    def widen(codes: Lanes, scale: Lanes) -> Lanes:
        factor = (scale >> 23).astype(np.uint8).view(FORMATS["e8m0"].dtype).astype(np.float64)
        values = FORMATS[name].values(codes.astype(np.uint32)[..., None])
        low, high = ((values[..., index] * factor).astype(dtype) for index in range(2))
        return bits.join(high, low) if bits.width(codes) > FORMATS[name].width else low

    return widen


def _narrowing(dtype: Any, saturates: bool) -> Function:
    largest = float(ml_dtypes.finfo(dtype).max)
    return lambda a: (np.clip(a, -largest, largest) if saturates else a).astype(dtype)


def _scaled_down(narrow: Function, bits_each: int, source: str) -> Function:
    """Two elements, each divided by the scale. 16-bit ones come packed in one source."""

    def convert(*sources: Lanes) -> Lanes:
        *pair, scale = sources
        if len(pair) == 1:
            pair = [(pair[0] >> shift).astype(np.uint16).view(FORMATS[source].dtype) for shift in (0, 16)]
        factor = (scale >> 23).astype(np.uint8).view(FORMATS["e8m0"].dtype).astype(np.float64)
        low, high = (narrow((each.astype(np.float64) / factor).astype(np.float32)).view(np.uint8) for each in pair)
        return high.astype(np.uint16) << bits_each | low

    return convert


def _both_bytes(widen: Function) -> Function:
    return lambda a: bits.join(widen(a >> 8), widen(a))


TABLE = Table()
add = TABLE.add

# A result is cast to its type anyway, with rounding to nearest.
for _to, _sources in {"f16": "f32 i16 u16", "f32": "f16 f64 i32 u32", "f64": "f32 i32 u32"}.items():
    add(f"{_to} = T", {f"v_cvt_{_to}_T": lambda a: a}, types=_sources)
add("i32 = i16", {"v_cvt_i32_i16": lambda a: a}, Poison.BITS)
add("u32 = u16", {"v_cvt_u32_u16": lambda a: a}, Poison.BITS)
add("f32 = b32", {f"v_cvt_f32_ubyte{index}": _byte(index) for index in range(4)}, Poison.BITS)
add("f32 = b32", {"s_cvt_hi_f32_f16": lambda a: (a >> 16).astype(np.uint16).view(np.float16)}, Poison.BITS)
add("b32 = b16", {"v_cvt_f32_bf16": lambda a: a.astype(np.uint32) << 16}, Poison.BITS)

for _to in ("i32", "u32"):
    add(f"{_to} = T", {f"v_cvt_{_to}_T": _saturating(_to)}, types="f32 f64")
for _to in ("i16", "u16"):
    add("T = f16", {"v_cvt_T_f16": _saturating(_to)}, types=_to)
    add("b32 = T T", {f"v_cvt_pk_{_to}_T": _pair(_saturating(_to))}, Poison.PAIR, f"f32 {_to[0]}32")
_to_i32 = _saturating("i32")
add("i32 = f32", dict.fromkeys(("v_cvt_flr_i32_f32", "v_cvt_floor_i32_f32"), lambda a: _to_i32(np.floor(a))))
add("i32 = f32", dict.fromkeys(("v_cvt_rpi_i32_f32", "v_cvt_nearest_i32_f32"), lambda a: _to_i32(np.floor(a + 0.5))))

add(
    "b32 = f32 f32",
    {
        "v_cvt_pk_f16_f32": _pair(_rounding(np.float16)),
        "v_cvt_pk_bf16_f32": _pair(_rounding(ml_dtypes.bfloat16)),
        "v_cvt_pkrtz_f16_f32": _pair(_half_towards_zero),
        "v_cvt_pk_f16_f32.towards_zero": _pair(_half_towards_zero),
        "v_cvt_pk_f16_f32.saturating": _pair(
            lambda a: np.where(np.isinf(a), a, np.clip(a, -65504, 65504)).astype("f2")
        ),
    },
    Poison.PAIR,
)
add("b16 = f32", {"v_cvt_f16_f32.towards_zero": _half_towards_zero})

for _name, _dtype in _EIGHT_BIT_FLOATS.items():
    _format, _flavour = _name.split(".")
    add("f32 = b8", {f"v_cvt_f32_{_name}": _widening(_dtype)})
    add("b64 = b16", {f"v_cvt_pk_f32_{_name}": _both_bytes(_widening(_dtype))}, Poison.BITS)
    for _ending in ("", ".saturating"):
        _narrow = _narrowing(_dtype, bool(_ending))
        add("b16 = f32 f32", {f"v_cvt_pk_{_format}_f32.{_flavour}{_ending}": _pair(_narrow)}, Poison.PAIR)

for _format, _source in {"fp4": "b8", "fp8": "b16", "bf8": "b16"}.items():
    for _to, _result in {"f32": "b64", "f16": "b32", "bf16": "b32"}.items():
        _widen = _scaled(f"{_format}.ocp", FORMATS[_to].dtype)
        add(f"{_result} = {_source} b32", {f"v_cvt_scalef32_pk_{_to}_{_format}": _widen})
        _sources = "f32 f32 b32" if _to == "f32" else "b32 b32"
        for _ending in ("", ".saturating"):
            _narrow = _narrowing(FORMATS[f"{_format}.ocp"].dtype, bool(_ending) or _format == "fp4")
            _convert = _scaled_down(_narrow, TYPES[_source].width // 2, _to)
            add(f"{_source} = {_sources}", {f"v_cvt_scalef32_pk_{_format}_{_to}{_ending}": _convert}, Poison.BITS)
for _format in ("fp8", "bf8"):
    add("f32 = b8 b32", {f"v_cvt_scalef32_f32_{_format}": _scaled(f"{_format}.ocp", np.float32)})
    add("f16 = b8 b32", {f"v_cvt_scalef32_f16_{_format}": _scaled(f"{_format}.ocp", np.float16)})
