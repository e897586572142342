"""ws.linear, for plain weights and for 4-bit ones."""

from collections.abc import Mapping, Sequence
from functools import lru_cache, partial
from typing import Any

from wavesmith.dtypes import F32, DType
from wavesmith.errors import ArgumentError
from wavesmith.jit import Compiling, precompilable
from wavesmith.ops.gemm.functions import named_operands, prepare_call, request_for
from wavesmith.ops.gemm.spec import Request
from wavesmith.ops.quantize import spec as quantization
from wavesmith.ops.quantize.quantized import Quantized
from wavesmith.ops.quantized_linear.family import FAMILY
from wavesmith.ops.quantized_linear.spec import Spec, check_format
from wavesmith.runtime.binding import Given
from wavesmith.runtime.folds.matrix import Frame, packed_factor
from wavesmith.runtime.kernel import Runnable
from wavesmith.runtime.views import View
from wavesmith.schedules import NO_OVERRIDES, Overrides, overrides_from


def _spec(
    request: Request, weights: quantization.Spec, n: int, k: int, given: Sequence[Given], out: tuple[DType, ...]
) -> Spec:
    if not isinstance(x := given[0], View):
        raise ArgumentError("x must be an array, not a number")
    frame = Frame({"x": x, "w": packed_factor(n, k)}, "w")
    epilogue = request.epilogue_of(given, request.names.index("n") + 1, frame, sums_are_floats=True)
    return Spec.of(weights, x.dtype, epilogue, request.result_type(out), n, k)


@lru_cache(1024)
def layer_kernel(
    format: str,
    block_size: int,
    nested: bool,
    shape: tuple[int, ...],
    operands: tuple[str, ...],
    options: tuple[Any, Any, Any] = (None, None, None),
    overrides: Overrides = NO_OVERRIDES,
) -> Runnable:
    """Each shape has its own, so that the calls of a model's different layers are each like the one before."""
    if len(shape) != 2:
        raise ArgumentError(f"a linear layer's weights are a matrix of N by K, and these have shape {shape}")
    weights = quantization.Spec.of("dequantize", format, F32, block_size, nested, False)
    request = request_for("linear", ("x", *weights.parts(0), "n"), operands, *options, None)
    check_format(weights, operands)
    from_call = partial(_spec, request, weights, *shape)
    return Runnable(Compiling(FAMILY, "linear", request.names, from_call, overrides, sizes=("n",)))


def _arguments(x: Any, q: Quantized) -> tuple[Any, ...]:
    nested = () if q.nested_absmax is None else (q.nested_absmax, q.nested_offset)
    return x, q.data, q.absmax, *nested, *q.shape[:1]


def _prepare(
    x: Any,
    q: Quantized,
    *,
    activation: str | None = None,
    epilogue: str | None = None,
    operands: Mapping[str, Any] | None = None,
    format: str | None = None,
    dtype: Any = None,
    schedule: Any = None,
    transform: Any = None,
    **usual: Any,
) -> tuple[Runnable, tuple[Any, ...]]:
    if format:
        raise ArgumentError(f"format= is for plain arrays of codes; these weights know that they are {q.format}")
    named, first = named_operands("linear", usual, operands), _arguments(x, q)
    overrides = overrides_from(FAMILY.name, schedule, transform)
    layer = layer_kernel(
        q.format, q.block_size, q.nested, q.shape, tuple(named), (activation, epilogue, dtype), overrides
    )
    return layer, (*first, *[named[name] for name in layer.source.names[len(first) :]])


@precompilable
def linear(
    x: Any,
    w: Any,
    bias: Any = None,
    *,
    out: Any = None,
    device: Any = None,
    stream: Any = None,
    launcher: Any = None,
    **options: Any,
) -> Any:
    """`x @ w.T`, for a plain or a quantized `w`. It takes matmul's options."""
    if not isinstance(w, Quantized):
        kernel, values = prepare_call("linear", x, w, bias=bias, **options)
    elif options:
        kernel, values = _prepare(x, w, bias=bias, **options)
    else:  # a model makes this call hundreds of times a token, and the kernel takes microseconds
        names, values = ((), _arguments(x, w)) if bias is None else (("bias",), (*_arguments(x, w), bias))
        kernel = layer_kernel(w.format, w.block_size, w.nested_absmax is not None, w.shape, names)
    return kernel(*values, out=out, device=device, stream=stream, launcher=launcher)
