"""ws.linear, for plain weights and for quantized ones."""

from collections.abc import Mapping, Sequence
from functools import lru_cache, partial
from typing import Any

from wavesmith.dtypes import DType
from wavesmith.errors import ArgumentError
from wavesmith.jit import Compiling, precompilable
from wavesmith.ops.gemm.functions import named_operands, prepare_call, request_for
from wavesmith.ops.gemm.spec import Request
from wavesmith.ops.quantize.quantized import Quantized
from wavesmith.ops.quantized_linear.family import FAMILY
from wavesmith.ops.quantized_linear.spec import Spec, check_names
from wavesmith.ops.weights.schemes import Scheme
from wavesmith.runtime.binding import Given
from wavesmith.runtime.folds.matrix import Frame, packed_factor
from wavesmith.runtime.kernel import Runnable
from wavesmith.runtime.views import View
from wavesmith.schedules import NO_OVERRIDES, Overrides, overrides_from


def _spec(request: Request, weights: Scheme, n: int, k: int, given: Sequence[Given], out: tuple[DType, ...]) -> Spec:
    if not isinstance(x := given[0], View):
        raise ArgumentError("x must be an array, not a number")
    frame = Frame({"x": x, "w": packed_factor(n, k)}, "w")
    epilogue = request.epilogue_of(given, request.names.index("n") + 1, frame, sums_are_floats=True)
    return Spec.of(weights, x.dtype, epilogue, request.result_type(out), n, k)


@lru_cache(1024)
def layer_kernel(
    weights: Scheme,
    shape: tuple[int, ...],
    operands: tuple[str, ...],
    options: tuple[Any, Any, Any] = (None, None, None),
    overrides: Overrides = NO_OVERRIDES,
) -> Runnable:
    """Each shape has its own, so that the calls of a model's different layers are each like the one before."""
    if len(shape) != 2:
        raise ArgumentError(f"a linear layer's weights are a matrix of N by K, and these have shape {shape}")
    request = request_for("linear", ("x", *weights.parts(), "n"), operands, *options, None)
    check_names(weights, operands)
    from_call = partial(_spec, request, weights, *shape)
    return Runnable(Compiling(FAMILY, "linear", request.names, from_call, overrides, sizes=("n",)))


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
    (scheme, parts), named = q.factor, named_operands("linear", usual, operands)
    first = x, *parts, *q.shape[:1]
    overrides = overrides_from(FAMILY.name, schedule, transform)
    layer = layer_kernel(scheme, q.shape, tuple(named), (activation, epilogue, dtype), overrides)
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
        names, more = ((), ()) if bias is None else (("bias",), (bias,))
        scheme, parts = w.factor
        kernel = layer_kernel(scheme, w.shape, names)
        values = (x, *parts, w.shape[0], *more)
    return kernel(*values, out=out, device=device, stream=stream, launcher=launcher)
