"""ws.rowwise, and the common reductions by PyTorch's names."""

import math
from collections.abc import Sequence
from functools import cache, lru_cache, partial
from typing import Any

import numpy as np

from wavesmith.codegen.expression.syntax import parse
from wavesmith.dtypes import DType, Kind
from wavesmith.errors import ArgumentError, suggest
from wavesmith.jit import Compiling, precompilable
from wavesmith.ops.rowwise import axes
from wavesmith.ops.rowwise.axes import Axis, Shape
from wavesmith.ops.rowwise.family import FAMILY
from wavesmith.ops.rowwise.named import expression_of
from wavesmith.ops.rowwise.spec import POSITION_BITS, spec_of_call
from wavesmith.runtime import arrays
from wavesmith.runtime.kernel import Runnable
from wavesmith.runtime.views import HOST
from wavesmith.schedules import NO_OVERRIDES, Overrides, ScheduleOption, TransformOption, overrides_from

_WAYS = ("mean", "sum", "none")
_dtype_of = cache(arrays.dtype_of)


def rowwise(expression: str, *, schedule: ScheduleOption = None, transform: TransformOption = None) -> Runnable:
    """One kernel for an elementwise expression with `sum`, `mean`, `amax` and `amin` over the last axis.

    Call it as you would the result of `elementwise`.
    """
    return _runnable(expression, None, overrides_from(FAMILY.name, schedule, transform))


def _runnable(text: str, label: str | None, overrides: Overrides = NO_OVERRIDES) -> Runnable:
    parsed = parse(text, rowwise=True)
    return Runnable(
        Compiling(FAMILY, label or repr(parsed.text), parsed.names, partial(spec_of_call, parsed), overrides)
    )


_remembered = lru_cache(1024)(_runnable)
_expression_of = lru_cache(1024)(expression_of)


def _kernel(text: str, label: str, options: dict[str, Any]) -> Runnable:
    """It takes its own keywords out of `options`."""
    if "schedule" not in options and "transform" not in options:
        return _remembered(text, label)
    return _remembered(
        text, label, overrides_from(FAMILY.name, options.pop("schedule", None), options.pop("transform", None))
    )


def _array(name: str, value: Any, options: dict[str, Any]) -> Any:
    if type(value) not in arrays.ADAPTERS:
        (value,) = arrays.adopt(
            [name], [value], arrays.stream_handle(s) if (s := options.get("stream")) is not None else None
        )
    if type(value) not in arrays.ADAPTERS:
        raise ArgumentError(f"{name} must be an array, not {type(value).__name__}")
    return value


def _reduction(op: str) -> Any:
    def reduce(x: Any, axis: Axis = None, *, keepdims: bool = False, **options: Any) -> Any:
        x = _array("x", x, options)
        reduced, text = axes.chosen(axis, len(x.shape)), _expression_of(op, _dtype_of(x.dtype))
        width = math.prod(x.shape[each] for each in reduced)
        if not width and op[0] == "a":
            raise ArgumentError(f"{op} of nothing has no value, and x has shape {tuple(x.shape)}")
        if op.startswith("arg") and width > 2**POSITION_BITS:
            text = f"amin(where((x == a{op[3:]}(x)) | isnan(x), position(x), width(x)))"
        return axes.reduce(_kernel(text, op, options), x, reduced, keepdims, op.startswith("arg"), options)

    reduce.__name__ = reduce.__qualname__ = op
    reduce.__doc__ = f"PyTorch's {op}, over one axis, several or all. `options` are those of any kernel's call."
    return precompilable(reduce)


sum, mean, amax, amin = map(_reduction, ("sum", "mean", "amax", "amin"))
argmax, argmin, logsumexp = map(_reduction, ("argmax", "argmin", "logsumexp"))


def _normalise(op: str, x: Any, axis: Axis, options: dict[str, Any]) -> Any:
    x = _array("x", x, options)
    kernel = _kernel(_expression_of(op, _dtype_of(x.dtype)), op, options)
    return axes.transform(kernel, x, (), (), axes.chosen(axis, len(x.shape)), options)


@precompilable
def softmax(x: Any, axis: Axis = -1, **options: Any) -> Any:
    return _normalise("softmax", x, axis, options)


@precompilable
def log_softmax(x: Any, axis: Axis = -1, **options: Any) -> Any:
    return _normalise("log_softmax", x, axis, options)


@lru_cache(1024)
def _checked_norm(
    op: str, dtype: DType, shape: Shape, weight: Shape | None, bias: Shape | None, reduced: Shape | None
) -> tuple[str, Shape, float]:
    """Its expression, its axes and PyTorch's default for eps."""
    others = {name: tuple(each) for name, each in (("weight", weight), ("bias", bias)) if each is not None}
    text = expression_of(op, dtype, "weight" in others, "bias" in others)
    if reduced is None:
        reduced = axes.chosen(tuple(range(-max([1, *map(len, others.values())]), 0)), len(shape))
    for name, own in others.items():
        if own != (wanted := tuple(shape[n] for n in reduced)):
            raise ArgumentError(f"{name} has shape {own}, but the axes that {op} normalises have {wanted}")
    return text, reduced, float(np.finfo(dtype.compute.numpy).eps)


def _norm(op: str, x: Any, weight: Any, bias: Any, eps: float | None, axis: Axis, options: dict[str, Any]) -> Any:
    x, others = _array("x", x, options), []
    if weight is not None:
        others.append(weight := _array("weight", weight, options))
    if bias is not None:
        others.append(bias := _array("bias", bias, options))
    shapes = None if weight is None else weight.shape, None if bias is None else bias.shape
    named = None if axis is None else axes.chosen(axis, len(x.shape))
    text, reduced, usual_eps = _checked_norm(op, _dtype_of(x.dtype), x.shape, *shapes, named)
    scalars = (usual_eps if eps is None else float(eps),)
    return axes.transform(_kernel(text, op, options), x, scalars, others, reduced, options)


@precompilable
def rms_norm(x: Any, weight: Any = None, eps: float | None = None, *, axis: Axis = None, **options: Any) -> Any:
    """Over the last axis, or as many of the last as `weight` has. `eps` defaults to that of f32, or of f64."""
    return _norm("rms_norm", x, weight, None, eps, axis, options)


@precompilable
def layer_norm(
    x: Any, weight: Any = None, bias: Any = None, eps: float = 1e-5, *, axis: Axis = None, **options: Any
) -> Any:
    """Over the last axis, or as many of the last as `weight` has."""
    return _norm("layer_norm", x, weight, bias, eps, axis, options)


@precompilable
def cross_entropy(
    logits: Any,
    target: Any,
    *,
    ignore_index: int = -100,
    reduction: str = "mean",
    axis: int | None = None,
    **options: Any,
) -> Any:
    """`target` holds class numbers. As in PyTorch, the classes lie along axis 1 unless `axis` names another."""
    x, target = _array("logits", logits, options), _array("target", target, options)
    if reduction not in _WAYS:
        raise ArgumentError(f"unknown reduction {reduction!r}; {suggest(str(reduction), _WAYS)}")
    (classes,) = axes.chosen(min(1, len(x.shape) - 1) if axis is None else axis, len(x.shape)) or (0,)
    _check_target(tuple(x.shape), classes, target, ignore_index)
    dtype, own, out = _dtype_of(x.dtype), dict(options), options.pop("out", None)
    text = _expression_of("cross_entropy", dtype, loss=dtype if reduction == "none" else dtype.compute)
    column, own["out"] = axes.as_rows(target, (), options), out if reduction == "none" else None
    inputs = {"target": column, "ignore_index": ignore_index}
    losses = axes.reduce(_kernel(text, "cross_entropy", own), x, (classes,), False, False, own, inputs)
    if reduction == "none":
        return losses
    if losses is None:  # only the code is wanted
        losses = arrays.empty_on_host(dtype.compute, tuple(target.shape))
    return _total(losses, target, ignore_index, dtype, reduction, {**options, "out": out})


def _check_target(shape: Sequence[int], classes: int, target: Any, ignore_index: int) -> None:
    if _dtype_of(target.dtype).kind != Kind.INT:
        raise ArgumentError(f"target must hold class numbers, not {_dtype_of(target.dtype)}")
    if not shape or tuple(target.shape) != (*shape[:classes], *shape[classes + 1 :]):
        raise ArgumentError(
            f"logits {tuple(shape)} with classes on axis {classes} cannot have targets {tuple(target.shape)}"
        )
    if arrays.view_of(target).device == HOST:
        values = arrays.as_numpy(target)
        for outside in values[((values < 0) | (values >= shape[classes])) & (values != ignore_index)][:1]:
            raise ArgumentError(f"target holds {outside}, and there are {shape[classes]} classes")


def _total(losses: Any, target: Any, ignore_index: int, dtype: DType, reduction: str, options: dict[str, Any]) -> Any:
    everything = tuple(range(len(target.shape)))
    if reduction == "sum":
        return axes.reduce(
            _kernel(f"cast(sum(x), '{dtype}')", "cross_entropy", options), losses, everything, False, False, options
        )
    kernel = _kernel(f"cast(sum(x) / sum(target != ignore_index), '{dtype}')", "cross_entropy", options)
    inputs = {"target": axes.as_rows(target, everything, options), "ignore_index": ignore_index}
    return axes.reduce(kernel, losses, everything, False, True, options, inputs)
