"""Turn a reduction over any axes into one over the last, with views where they will do."""

import math
import operator
from collections.abc import Mapping, Sequence
from functools import lru_cache
from typing import Any

from wavesmith.errors import ArgumentError
from wavesmith.ops.elementwise.functions import elementwise
from wavesmith.runtime import arrays
from wavesmith.runtime.folds import merged_axes
from wavesmith.runtime.kernel import Runnable
from wavesmith.runtime.signature import check_output
from wavesmith.runtime.views import dense_strides
from wavesmith.targets import Target

Axis = int | Sequence[int] | None
Shape = tuple[int, ...]
_copy = elementwise("x")


def chosen(axis: Axis, rank: int) -> tuple[int, ...]:
    """In order, and from the first. As in PyTorch, an array with no axes lets its axis 0 be named."""
    if type(axis) is int and -rank <= axis < rank:
        return (axis % rank,)
    if axis is None:
        return tuple(range(rank))
    listed: Any = axis if isinstance(axis, tuple | list) else [axis]
    try:
        named = list(map(operator.index, listed))
    except TypeError:
        raise ArgumentError(f"axis takes an integer, a tuple of them or None, not {axis!r:.40}") from None
    if not all(-max(rank, 1) <= each < max(rank, 1) for each in named):
        raise ArgumentError(f"axis {axis} is out of range for an array of {rank} dimensions")
    if len(found := {each % max(rank, 1) for each in named}) < len(named):
        raise ArgumentError(f"axis {axis} names an axis twice")
    return tuple(sorted(found)) if rank else ()


@lru_cache(1024)
def _merged_layout(shape: Shape, strides: Shape, reduced: Shape, in_order: bool) -> tuple[Shape, Shape] | None:
    inner = [(shape[n], [strides[n]]) for n in reduced]
    steps = merged_axes(inner if in_order else sorted(inner, key=lambda axis: -abs(axis[1][0])))
    if len(steps) > 1 and 0 not in shape:
        return None
    kept = [n for n in range(len(shape)) if n not in reduced]
    width, step = math.prod(size for size, _ in inner), steps[0][1][0] if steps else 1
    return (*(shape[n] for n in kept), width), (*(strides[n] for n in kept), step)


def _merged(array: Any, reduced: Shape, in_order: bool = True) -> Any:
    """With those axes as one, and last. None if no view has them so."""
    adapter = arrays.adapter_of(array)
    strides = adapter.whole_strides(array)
    layout = strides is not None and _merged_layout(tuple(array.shape), strides, reduced, in_order)
    return adapter.restrided(array, *layout) if layout else None


def _dense_in_rows(like: Any, reduced: Shape, options: Mapping[str, Any]) -> Any:
    """A new array of its shape, whose reduced axes are the innermost."""
    view, stream = arrays.view_of(like), options.get("stream")
    order = [*(n for n in range(len(view.shape)) if n not in reduced), *reduced]
    strides = dict(zip(order, dense_strides(tuple(view.shape[n] for n in order)), strict=True))
    handle = None if stream is None else arrays.stream_handle(stream)
    return arrays.adapter_of(like).empty(like, view.dtype, view.shape, tuple(strides[n] for n in sorted(order)), handle)


def _call_options(options: Mapping[str, Any]) -> dict[str, Any]:
    return {name: each for name, each in options.items() if name not in ("out", "schedule", "transform")}


def as_rows(array: Any, reduced: Shape, options: Mapping[str, Any], in_order: bool = True) -> Any:
    """A view, or else a copy."""
    if reduced == (len(array.shape) - 1,):
        return array
    if (rows := _merged(array, reduced, in_order)) is None:
        _copy(array, out=(dense := _dense_in_rows(array, reduced, options)), **_call_options(options))
        rows = _merged(dense, reduced)
    return rows


def _given_out(options: dict[str, Any], shape: tuple[int, ...]) -> Any:
    (out,) = arrays.adopt(["out"], [options.pop("out")], None)
    if type(out) not in arrays.ADAPTERS:
        raise ArgumentError("out= takes an array")
    check_output("out", arrays.view_of(out), shape)
    return out


def reduce(
    kernel: Runnable,
    x: Any,
    reduced: Shape,
    keepdims: bool,
    in_order: bool,
    options: dict[str, Any],
    others: Mapping[str, Any] = {},
) -> Any:
    """For a kernel with one value a row. `in_order` says that the order of a row's elements matters."""
    shape = tuple([1 if n in reduced else size for n, size in enumerate(x.shape) if keepdims or n not in reduced])
    rows = as_rows(x, reduced, options, in_order)
    brought, out = options.get("out"), None
    if brought is not None:
        out = _merged(given := _given_out(options, shape), reduced if keepdims else ())
    options["out"] = out
    result = kernel(x=rows, **others, **options) if others else kernel(rows, **options)
    if result is not None and brought is not None and out is None:
        _copy(result.reshape(shape), out=given, **_call_options(options))
    return None if result is None else result.reshape(shape) if brought is None else brought


def transform(
    kernel: Runnable, x: Any, scalars: Sequence[Any], others: Sequence[Any], reduced: Shape, options: dict[str, Any]
) -> Any:
    """For a kernel whose result has the shape of x. Its `others` are arrays that have only the reduced axes."""
    rank = len(x.shape)
    if reduced == (rank - 1,):
        return kernel(x, *scalars, *others, **options)
    rows, others = as_rows(x, reduced, options), [as_rows(each, tuple(range(len(reduced))), options) for each in others]
    view, brought = arrays.view_of(x), options.get("out")
    if brought is not None:
        out = _given_out(options, view.shape)
    else:
        options.pop("out", None)
        out = _dense_in_rows(x, (), options)
        out = out if _merged(out, reduced) is not None else _dense_in_rows(x, reduced, options)
    stand_in = out if _merged(out, reduced) is not None else _dense_in_rows(out, reduced, options)
    kernel(rows, *scalars, *others, out=_merged(stand_in, reduced), **options)
    if stand_in is not out:
        _copy(stand_in, out=out, **options)
    return None if isinstance(options.get("device"), Target) else out if brought is None else brought
