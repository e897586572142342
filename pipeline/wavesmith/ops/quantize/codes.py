"""The arithmetic of one value and of one scale, as the bodies of the payload's linalg ops.

Subnormal f32 numbers count as zero, because the reciprocal of such a scale would overflow.
"""

import math
from collections.abc import Callable
from functools import reduce

from wavesmith.codegen.expression.conversions import fp8_code, to_storage
from wavesmith.codegen.values import Value, copysign, fma, is_nan, polynomial, where
from wavesmith.dtypes import DTYPES, F16
from wavesmith.ops.quantize.spec import TABLE_LENGTH, Format, Spec
from wavesmith.ops.quantize.tables import DECADES, largest_element

SMALLEST_NORMAL = 2.0**-126
_NAN_EXPONENT, _NAN_BITS = 0xFF, 0x7FC00000
ROUNDER = 1.5 * 2**23  # in a sum with this, f32's last bit is worth 1
_PAST_INFINITY = 0xFFFFFF  # added to a float's doubled bits, this makes just the NaNs wrap around
# Curves that pass within 0.4 of k at boundary k, lowest power first.
_NF4_CURVE, _FP4_CURVE = (6.6, 11.4, 0.5, -4.2), (0.0, 11.6, -5.3)


def look_up(index: Value, table: str = "table") -> Value:
    return index.body.emit(f"tensor.extract %{table}[{index.to('index_castui', 'index').name}] : tensor<?xf32>", "f32")


def flushed(x: Value, factor: Value | float = 1.0) -> Value:
    """Times `factor`. Multiplying keeps the sign of zero, and NaN."""
    return x * where(abs(x) >= SMALLEST_NORMAL, x.like(factor), 0.0)


def key_of_zero(form: Format) -> int:
    return _PAST_INFINITY if form.fp8 and not form.is_microscaled else 0


def magnitude_key(x: Value, form: Format) -> Value:
    """An unsigned integer in the order of |x|. NaN comes last, or before zero where a code can say NaN."""
    return (x.reinterpret() << 1) + key_of_zero(form)


def block_scale(key: Value, spec: Spec) -> tuple[Value, Value, Value]:
    """From a block's largest key: its stored scale, and two factors that bring its values into the codes' range."""
    form = spec.format
    if form.is_microscaled:
        exponent = key.apply("arith.shrui", 24)
        shared = (exponent - int(math.log2(largest_element(form)))).apply("arith.maxsi", 0)
        is_finite = exponent < _NAN_EXPONENT
        factor = where(is_finite, ((254 - shared) << 23).reinterpret(), math.nan)
        return where(is_finite, shared, _NAN_EXPONENT).to("trunci", "i8"), factor.like(1.0), factor
    bits = (key - key_of_zero(form)).apply("arith.shrui", 1)
    is_zero = bits < 1 << 23
    # Where no code can say NaN, the scale says it for the block.
    absmax = where(is_zero, 0, bits if form.fp8 else where(bits < _NAN_EXPONENT << 23, bits, _NAN_BITS)).reinterpret()
    # The reciprocal of a huge scale would be subnormal.
    shrink = absmax.like(1.0) if spec.dtype is F16 else where(absmax > 2.0**126, absmax.like(0.25), 1.0)
    # Zeros take the code of 0, so that they read back as 0 under a nested scale too, which is not exact.
    return absmax, shrink, where(is_zero, 0.0, 1.0 / (absmax * shrink))


def encode(x: Value, shrink: Value, factor: Value, spec: Spec) -> Value:
    scaled = (x if spec.dtype is F16 else flushed(x, shrink)) * factor
    if spec.has_table:
        return _search(flushed(scaled))
    by_rank = _BY_RANK.get(spec.format.name)
    return by_rank(scaled) if by_rank else _small_float(scaled, spec.format)


def _rank(x: Value, position: Value, length: int) -> Value:
    """The boundaries below x. Rounded, `position` names one of the two around x, so one comparison settles it."""
    nearest = (position + ROUNDER).reinterpret() & (length - 1)
    return nearest + (x > look_up(nearest)).to("extui", "i32")


def _nf4(x: Value) -> Value:
    return _rank(x, polynomial(x, _NF4_CURVE), 16)


def _fp4(scaled: Value) -> Value:
    magnitude = abs(scaled).apply("arith.maxnumf", 0.0)
    rank = _rank(magnitude, magnitude * polynomial(magnitude, _FP4_CURVE[1:]), 8)
    # By size, the codes run 0, 1, 6, 7, 4, 5, 2, 3.
    return (rank ^ ((rank & 2) << 1)) | where(scaled <= -SMALLEST_NORMAL, rank.like(8), 0)


def _dynamic(scaled: Value) -> Value:
    x = scaled.apply("arith.maxnumf", -0.99)  # still code 0, which NaN takes too
    # A decade's levels are evenly spaced, and sparser than the last one's, so the lowest line is the right one.
    lines = [
        fma(abs(x), 2**decade / 0.9 * 10.0 ** (DECADES - 1 - decade), 2**decade * 8 / 9 - 0.5).reinterpret()
        for decade in range(DECADES)
    ]
    from_zero = reduce(lambda a, b: a.apply("arith.minsi", b), lines).reinterpret()
    return _rank(x, copysign(from_zero, x) + 126.5, TABLE_LENGTH)


_BY_RANK: dict[str, Callable[[Value], Value]] = {"nf4": _nf4, "fp4": _fp4, "int8": _dynamic}


def _search(x: Value) -> Value:
    """In the caller's ascending levels: bisect to an even code, which keeps a tie with either neighbour."""
    even = x.body.constant(0, "i32")
    for step in (128, 64, 32, 16, 8, 4, 2):
        even = where(x > look_up(even + (step - 1)), even + step, even)
    level = look_up(even)
    is_above = x > level
    neighbour = where(is_above, even + 1, (even - 1).apply("arith.maxsi", 0))
    middle = (level + look_up(neighbour)) * 0.5
    return where(where(is_above, x > middle, x < middle), neighbour, even)


def _small_float(scaled: Value, form: Format) -> Value:
    """An MX block says NaN with its scale alone, so there the caller blanks all its codes."""
    limit = largest_element(form)
    if not form.fp8:
        return _e2m1(scaled)
    if form.is_microscaled:
        return fp8_code(abs(scaled).apply("arith.minnumf", limit), scaled, DTYPES[form.fp8])
    code = fp8_code(abs(scaled) * limit, scaled, DTYPES[form.fp8])
    return where(is_nan(scaled), 0x80 if "fnuz" in form.fp8 else 0x7F, code)  # devices disagree on a NaN's sign


def _e2m1(x: Value) -> Value:
    """Codes rise with the magnitude along three lines, each flatter than the last. The adder rounds to a code."""
    lines = [fma(abs(x), slope, ROUNDER + start) for slope, start in ((2.0, 0), (1.0, 2), (0.5, 4))]
    lowest = reduce(lambda a, b: a.apply("arith.minnumf", b), lines, x.like(ROUNDER + 7))
    return (lowest.reinterpret() & 7) | ((x.reinterpret() >> 28) & 8)


def read_scale(stored: Value, form: Format) -> tuple[Value, Value]:
    """Two factors whose product is the scale, because MX's smallest one is subnormal."""
    if not form.is_microscaled:
        return stored.like(1.0), flushed(stored)
    exponent = stored.to("extui", "i32")
    power = where(exponent.equals(_NAN_EXPONENT), math.nan, (exponent.apply("arith.maxsi", 1) << 23).reinterpret())
    return where(exponent.equals(0), power.like(0.5), 1.0), power


def read_nested_scale(code: Value, outer: Value, offset: Value) -> Value:
    # Flushing also keeps the product and the sum from fusing, which would round once where bitsandbytes rounds twice.
    return flushed(flushed(look_up(code, "nested_table") * flushed(outer)) + flushed(offset))


def decode(code: Value, shrink: Value, scale: Value, spec: Spec) -> Value:
    value = look_up(code) * shrink * scale
    # Flushing also keeps AMD's mixed-precision multiply from rounding straight to f16.
    return to_storage(flushed(value), spec.dtype)
