"""Quantize and dequantize arrays, with kernels that are compiled on first use."""

import math
from dataclasses import replace
from typing import Any

from msgspec import structs

from wavesmith.dtypes import dtype_from
from wavesmith.errors import ArgumentError, SpecError
from wavesmith.jit import precompilable
from wavesmith.ops.quantize.kernels import dequantizer, described, quantizer
from wavesmith.ops.quantize.quantized import Quantized
from wavesmith.ops.quantize.spec import VALUE_TYPES, Spec
from wavesmith.ops.quantize_matrix import spec as matrix
from wavesmith.ops.quantize_matrix.kernels import matrix_kernel
from wavesmith.ops.weights.schemes import MATRIX_FORMATS, Scheme, flat_scheme, scheme_of
from wavesmith.runtime import arrays
from wavesmith.runtime.views import View
from wavesmith.schedules import Overrides, ScheduleOption, TransformOption, overrides_from

__all__ = ["Quantized", "dequantize", "quantize"]


@precompilable
def quantize(
    x: Any,
    format: str = "nf4",
    block_size: int | None = None,
    *,
    nested: bool = False,
    block_rows: int = 0,
    table: Any = None,
    out: Quantized | None = None,
    device: Any = None,
    stream: Any = None,
    launcher: str | None = None,
    schedule: ScheduleOption = None,
    transform: TransformOption = None,
) -> Quantized | None:
    """Each block of `x` as codes and one scale. `nested` quantizes the scales too. See docs/quantize.md."""
    values = x if type(x) in arrays.ADAPTERS else described("x", x)
    if out is not None and not isinstance(out, Quantized):
        raise ArgumentError(f"out= takes a Quantized, not {type(out).__name__}")
    if block_rows or str(format).lower() in MATRIX_FORMATS:
        if table is not None:
            raise SpecError("only int8 takes a table")
        scheme = Scheme(format=format, block_size=block_size, nested=nested, block_rows=block_rows)
        overrides = overrides_from(matrix.QUANTIZE, schedule, transform)
        return _quantize_matrix(
            x, arrays.view_of(values), scheme, out, overrides, device=device, stream=stream, launcher=launcher
        )
    overrides = overrides_from("quantize", schedule, transform)
    try:
        spec, kernel = quantizer(format, block_size, nested, table is not None, values.dtype, overrides)
        shape = tuple(values.shape)
    except (TypeError, RuntimeError):  # options that cannot be a key, or a tensor with no shape: these say which
        Spec.of("quantize", format, arrays.view_of(values).dtype, block_size, nested, table is not None)
        raise
    if out is not None and (out.layout.is_matrix or (replace(out.spec, op="quantize"), out.shape) != (spec, shape)):
        raise ArgumentError(f"out= is {out!r}, which cannot take {spec} of shape {shape}")
    results = out and [array for name, array in out.arrays.items() if name != "table"]
    parts = kernel(*(x,) if table is None else (x, table), out=results, device=device, stream=stream, launcher=launcher)
    scheme = flat_scheme(spec.format.name, spec.block_size, spec.nested)
    return parts and Quantized.unchecked(scheme, shape, spec.dtype.name, (*parts, table))


def _quantize_matrix(
    x: Any, view: View, scheme: Scheme, out: Quantized | None, overrides: Overrides, **where: Any
) -> Quantized | None:
    """Scales take the type of the values, as in compressed-tensors."""
    if (scheme := scheme_of(scheme)).scale_dtype and view.dtype in VALUE_TYPES:
        scheme = structs.replace(scheme, scale_dtype=view.dtype.name)
    spec = matrix.Spec(matrix.QUANTIZE, scheme, view.dtype, len(view.shape) > 2)
    if out is not None and (out.layout, out.shape, out.dtype) != (scheme, view.shape, view.dtype.name):
        raise ArgumentError(f"out= is {out!r}, which cannot take {spec} of shape {view.shape}")
    parts = matrix_kernel(spec, overrides)(x, out=out and [out.data, out.absmax], **where)
    return parts and Quantized.unchecked(scheme, view.shape, view.dtype.name, parts)


@precompilable
def dequantize(
    quantized: Quantized,
    *,
    dtype: Any = None,
    out: Any = None,
    device: Any = None,
    stream: Any = None,
    launcher: str | None = None,
    schedule: ScheduleOption = None,
    transform: TransformOption = None,
) -> Any:
    """The values again, in their shape. Their type is `dtype`, or that of `out`, or the one they had."""
    if not isinstance(quantized, Quantized):
        raise ArgumentError(f"dequantize takes a Quantized, not {type(quantized).__name__}")
    shape, wanted = quantized.shape, None
    if dtype is not None or out is not None:
        wanted = arrays.dtype_of(described("out", out).dtype) if dtype is None else dtype_from(dtype)
    if quantized.format in MATRIX_FORMATS:
        scheme = structs.replace(quantized.layout, quantizes_x=False)
        own = matrix.Spec(matrix.DEQUANTIZE, scheme, wanted or dtype_from(quantized.dtype), len(shape) > 2)
        kernel = matrix_kernel(own, overrides_from(matrix.QUANTIZE, schedule, transform))
        return kernel(*quantized.arrays.values(), *shape, out=out, device=device, stream=stream, launcher=launcher)
    spec = quantized.spec
    if wanted:
        spec = Spec.of(spec.op, spec.format.name, wanted, spec.block_size, spec.nested, spec.has_table)
    kernel = dequantizer(spec, shape, overrides_from("quantize", schedule, transform))
    return kernel(
        *quantized.arrays.values(), math.prod(shape), out=out, device=device, stream=stream, launcher=launcher
    )
