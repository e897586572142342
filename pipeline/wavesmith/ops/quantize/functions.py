"""Quantize and dequantize arrays, with kernels that are compiled on first use."""

import math
from dataclasses import replace
from typing import Any

from wavesmith.dtypes import dtype_from
from wavesmith.errors import ArgumentError
from wavesmith.jit import precompilable
from wavesmith.ops.quantize.kernels import dequantizer, described, quantizer
from wavesmith.ops.quantize.quantized import Quantized
from wavesmith.ops.quantize.spec import Spec
from wavesmith.runtime import arrays
from wavesmith.schedules import ScheduleOption, TransformOption, overrides_from

__all__ = ["Quantized", "dequantize", "quantize"]


@precompilable
def quantize(
    x: Any,
    format: str = "nf4",
    block_size: int | None = None,
    *,
    nested: bool = False,
    table: Any = None,
    out: Quantized | None = None,
    device: Any = None,
    stream: Any = None,
    launcher: str | None = None,
    schedule: ScheduleOption = None,
    transform: TransformOption = None,
) -> Quantized | None:
    """Each block of `x` as codes and one scale. `nested` quantizes the scales too. See docs/quantize.md."""
    values, overrides = (
        x if type(x) in arrays.ADAPTERS else described("x", x),
        overrides_from("quantize", schedule, transform),
    )
    try:
        spec, kernel = quantizer(format, block_size, nested, table is not None, values.dtype, overrides)
        shape = tuple(values.shape)
    except (TypeError, RuntimeError):  # options that cannot be a key, or a tensor with no shape: these say which
        Spec.of("quantize", format, arrays.view_of(values).dtype, block_size, nested, table is not None)
        raise
    if out is not None and not isinstance(out, Quantized):
        raise ArgumentError(f"out= takes a Quantized, not {type(out).__name__}")
    if out is not None and (replace(out.spec, op="quantize"), out.shape) != (spec, shape):
        raise ArgumentError(f"out= is {out!r}, which cannot take {spec} of shape {shape}")
    results = out and [array for name, array in out.arrays.items() if name != "table"]
    parts = kernel(*(x,) if table is None else (x, table), out=results, device=device, stream=stream, launcher=launcher)
    return parts and Quantized.made_by(spec, shape, parts, table)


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
    spec, shape = quantized.spec, quantized.shape
    if dtype is not None or out is not None:
        wanted = arrays.dtype_of(described("out", out).dtype) if dtype is None else dtype_from(dtype)
        spec = Spec.of(spec.op, spec.format.name, wanted, spec.block_size, spec.nested, spec.has_table)
    kernel = dequantizer(spec, shape, overrides_from("quantize", schedule, transform))
    return kernel(
        *quantized.arrays.values(), math.prod(shape), out=out, device=device, stream=stream, launcher=launcher
    )
