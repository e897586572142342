"""Convert between types, and between a type's stored bits and the value that it computes as."""

import math
from dataclasses import dataclass

from wavesmith.codegen.values import Value, at_least, at_most, fma, is_nan, where
from wavesmith.dtypes import BF16, BOOL, F16, F32, DType, Kind


@dataclass(frozen=True)
class _Fp8:
    mantissa_bits: int
    bias: int
    largest: int  # the code of the largest finite value
    overflow: int  # the code that larger values get, as in PyTorch
    nan: int

    @property
    def has_negative_zero(self) -> bool:
        return self.nan != 0x80


_FP8 = {
    "f8e4m3fn": _Fp8(3, 7, largest=0x7E, overflow=0x7E, nan=0x7F),
    "f8e5m2": _Fp8(2, 15, largest=0x7B, overflow=0x7C, nan=0x7F),
    "f8e4m3fnuz": _Fp8(3, 8, largest=0x7F, overflow=0x80, nan=0x80),
    "f8e5m2fnuz": _Fp8(2, 16, largest=0x7F, overflow=0x80, nan=0x80),
}


@dataclass(frozen=True, eq=False)
class _Widened(Value):
    """A narrow float that remembers its bits, so that storing it again costs nothing."""

    stored: Value
    dtype: DType


def storage_type(dtype: DType) -> str:
    """Types that some chip has no registers for are loaded and stored as integers."""
    return f"i{dtype.bits}" if dtype in (BF16, BOOL) or dtype.is_fp8 else dtype.mlir


def from_storage(stored: Value, dtype: DType) -> Value:
    if dtype is BOOL:
        return stored.compare("ne", 0)
    if dtype is F16:
        wide = stored.to("extf", "f32")
    elif dtype is BF16:
        wide = (stored.to("extui", "i32") << 16).reinterpret()
    elif dtype.is_fp8:
        wide = _decode_fp8(stored, _FP8[dtype.name])
    else:
        return stored
    return _Widened(wide.body, wide.name, wide.type, stored, dtype)


def to_storage(value: Value, dtype: DType) -> Value:
    if isinstance(value, _Widened) and value.dtype is dtype:
        return value.stored
    if dtype is BOOL:
        return value.to("extui", "i8")
    if dtype is F16:
        return value.to("truncf", "f16")
    if dtype is BF16:
        return value.to("truncf", "bf16").reinterpret()
    return _encode_fp8(value, _FP8[dtype.name]) if dtype.is_fp8 else value


def convert(value: Value, source: DType, target: DType) -> Value:
    """From `source.compute` to `target.compute`."""
    source, target = source.compute, target.compute
    if source.mlir == target.mlir:
        return value
    if target is BOOL:
        return value.compare("une" if value.is_float else "ne", 0)
    grows = int(target.mlir[1:]) > value.bits
    if source.kind == Kind.FLOAT:
        if target.kind == Kind.FLOAT:
            return value.to("extf" if grows else "truncf", target.mlir)
        return _float_to_integer(value, target)
    sign = "si" if source.is_signed else "ui"
    if target.kind == Kind.FLOAT:
        return value.to(f"{sign}tofp", target.mlir)
    return value.to(f"ext{sign}" if grows else "trunci", target.mlir)


def _float_to_integer(value: Value, target: DType) -> Value:
    """Out of range, LLVM's own conversion is undefined. Ours saturates to 32 bits or more, then wraps."""
    bits = max(target.bits, 32)
    is_signed = target.is_signed or target.bits < 32
    low, high = (-(2 ** (bits - 1)), 2 ** (bits - 1)) if is_signed else (0, 2**bits)
    precision = 24 if value.type == F32.mlir else 53
    below_high = high - max(1, high >> precision)
    inside = where(is_nan(value), 0, at_most(at_least(value, low), below_high))
    whole = where(value >= high, high - 1, inside.to("fptosi" if is_signed else "fptoui", f"i{bits}"))
    return whole if bits == target.bits else whole.to("trunci", target.mlir)


def _decode_fp8(stored: Value, form: _Fp8) -> Value:
    code = stored.to("extui", "i32")
    magnitude = code & 0x7F
    normal = ((magnitude << (23 - form.mantissa_bits)) + ((127 - form.bias) << 23)).reinterpret()
    subnormal = magnitude.to("sitofp", "f32") * 2.0 ** (1 - form.bias - form.mantissa_bits)
    value = where(magnitude < (1 << form.mantissa_bits), subnormal, normal)
    value = where(magnitude > form.largest if form.has_negative_zero else code.equals(form.nan), math.nan, value)
    if form.overflow not in (form.largest, form.nan):
        value = where(magnitude.equals(form.overflow), math.inf, value)
    return (value.reinterpret() | ((code & 0x80) << 24)).reinterpret()


def _encode_fp8(value: Value, form: _Fp8) -> Value:
    def worth(code: int) -> float:
        exponent, fraction = divmod(code, 1 << form.mantissa_bits)
        return math.ldexp(1 + fraction / (1 << form.mantissa_bits), exponent - form.bias)

    # What is too large, and NaN, become the numbers that their codes would be in a wider type.
    magnitude = abs(value) if form.overflow == form.nan else at_most(abs(value), worth(form.overflow))
    magnitude = magnitude.apply("arith.minnumf", worth(form.nan))
    return _signed_fp8(magnitude, value, form).to("trunci", "i8")


def fp8_code(magnitude: Value, signed_like: Value, dtype: DType) -> Value:
    """As an i32, for a magnitude that is known to be in range."""
    return _signed_fp8(magnitude, signed_like, _FP8[dtype.name])


def _signed_fp8(magnitude: Value, signed_like: Value, form: _Fp8) -> Value:
    dropped, lowest = 23 - form.mantissa_bits, 128 - form.bias
    power = (magnitude.reinterpret() & 0x7F800000).apply("arith.maxui", lowest << 23)
    # In this sum, f32's last bit is worth one step of the narrow type, so the adder does the rounding.
    steps = fma(power.reinterpret(), 2.0**dropped, magnitude).reinterpret()
    code = (power >> dropped) + (steps - power - ((dropped << 23) + (lowest << form.mantissa_bits)))
    signed = code | ((signed_like.reinterpret() >> 24) & 0x80)
    return signed if form.has_negative_zero else where((code & 0xFF).equals(0), code, signed)
