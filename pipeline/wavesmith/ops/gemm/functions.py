"""ws.matmul, and what ws.linear shares with it."""

import inspect
from collections.abc import Mapping
from functools import lru_cache
from numbers import Real
from typing import Any

from wavesmith.dtypes import dtype_from
from wavesmith.errors import ArgumentError, SpecError, suggest
from wavesmith.jit import Compiling, precompilable
from wavesmith.ops.gemm.family import FAMILY
from wavesmith.ops.gemm.spec import FACTOR_NAMES, SCALE_NAMES, Request, operand_order
from wavesmith.ops.quantize.quantized import Quantized
from wavesmith.runtime.kernel import Runnable
from wavesmith.schedules import Overrides, ScheduleOption, TransformOption, overrides_from

_USUAL = ("bias", "alpha", "beta", "c", *SCALE_NAMES)


@precompilable
def matmul(
    a: Any,
    b: Any,
    *,
    bias: Any = None,
    activation: str | None = None,
    alpha: Any = None,
    beta: Any = None,
    c: Any = None,
    epilogue: str | None = None,
    operands: Mapping[str, Any] | None = None,
    scale_a: Any = None,
    scale_b: Any = None,
    format: str | None = None,
    dtype: Any = None,
    out: Any = None,
    device: Any = None,
    stream: Any = None,
    launcher: str | None = None,
    schedule: ScheduleOption = None,
    transform: TransformOption = None,
) -> Any:
    """`activation(alpha * scale_a * scale_b * (a @ b) + beta * c + bias)`, in one kernel.

    `epilogue` is an elementwise expression that is applied last. In it, `product` is the value so far, and other
    names come from `operands`. With `format="mxfp8"` or `"mxfp4"`, the scales are those of blocks along K.
    """
    if isinstance(b, Quantized):
        raise ArgumentError("quantized weights go to linear(x, w), which gives x @ w.T")
    kernel, values = prepare_call(
        "matmul", a, b, bias=bias, alpha=alpha, beta=beta, c=c, scale_a=scale_a, scale_b=scale_b, operands=operands,
        activation=activation, epilogue=epilogue, format=format, dtype=dtype, schedule=schedule, transform=transform,
    )  # fmt: skip
    return kernel(*values, out=out, device=device, stream=stream, launcher=launcher)


def prepare_call(
    op: str,
    first: Any,
    second: Any,
    *,
    activation: str | None = None,
    epilogue: str | None = None,
    operands: Mapping[str, Any] | None = None,
    format: str | None = None,
    dtype: Any = None,
    schedule: ScheduleOption = None,
    transform: TransformOption = None,
    **usual: Any,
) -> tuple[Runnable, tuple[Any, ...]]:
    """The kernel for a call, and the values to call it with."""
    named = named_operands(op, usual, operands)
    scales = tuple(named.pop(name, None) for name in SCALE_NAMES) if format else ()
    if scales and any(scale is None for scale in scales):
        raise ArgumentError(f"format={format!r} needs both scale_a and scale_b")
    request = request_for(
        op, (*FACTOR_NAMES[op], *SCALE_NAMES * bool(format)), tuple(named), activation, epilogue, dtype, format
    )
    values = first, second, *scales, *[named[name] for name in request.names[2 + len(scales) :]]
    return _kernel(request, overrides_from(FAMILY.name, schedule, transform)), values


def named_operands(op: str, usual: Mapping[str, Any], operands: Mapping[str, Any] | None) -> dict[str, Any]:
    """The epilogue's operands: those of `usual` that were given, and the user's own."""
    named = {name: value for name, value in usual.items() if value is not None}
    for name in usual:
        if name not in _USUAL:
            options = list(inspect.signature(matmul).parameters)[2:]
            raise ArgumentError(f"{op} has no option {name!r}; {suggest(name, options)}")
    if "beta" in named and "c" not in named and not (isinstance(beta := named.pop("beta"), Real) and beta == 0):
        raise ArgumentError("beta= multiplies c=, which was not given")
    if not (operands is None or isinstance(operands, Mapping)):
        raise ArgumentError(f"operands= takes a dict by name, such as {{'up': up}}, not {type(operands).__name__}")
    for name, value in operands.items() if operands else ():
        if name in named:
            raise ArgumentError(f"{name!r} is given both as an option and among the operands")
        named[name] = value
    return named


@lru_cache(1024)
def request_for(
    op: str, first: tuple[str, ...], operands: tuple[str, ...], activation: Any, epilogue: Any, dtype: Any, mx: Any
) -> Request:
    if not all(isinstance(each or "", str) for each in (*operands, activation, epilogue, mx)):
        raise SpecError("activation=, epilogue=, format= and the names of operands must be strings")
    names = (*first, *sorted(operands, key=operand_order))
    return Request(op, names, activation or "", epilogue or "", None if dtype is None else dtype_from(dtype), mx or "")


@lru_cache(256)
def _kernel(request: Request, overrides: Overrides) -> Runnable:
    return Runnable(Compiling(FAMILY, request.op, request.names, request.spec, overrides))
