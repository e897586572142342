"""Turn a reduction over any axes into one over the last, with views where they will do."""

import math
import operator
from collections.abc import Mapping, Sequence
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
_copy = elementwise("x")


def chosen(axis: Axis, rank: int) -> tuple[int, ...]:
    """In order, and from the first. As in PyTorch, an array with no axes lets its axis 0 be named."""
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


def with_last_axis(array: Any) -> Any:
    view = arrays.view_of(array)
    return arrays.adapter_of(array).restrided(array, (*view.shape, 1), (*view.strides, 1))


def _merged(array: Any, reduced: Sequence[int], in_order: bool = True) -> Any:
    """With those axes as one, and last. None if they are not evenly spaced."""
    view = arrays.view_of(array)
    inner = [(view.shape[n], [view.strides[n]]) for n in reduced]
    steps = merged_axes(inner if in_order else sorted(inner, key=lambda axis: -abs(axis[1][0])))
    if len(steps) > 1 and view.size:
        return None
    kept = [n for n in range(len(view.shape)) if n not in reduced]
    shape = (*(view.shape[n] for n in kept), math.prod(size for size, _ in inner))
    return arrays.adapter_of(array).restrided(
        array, shape, (*(view.strides[n] for n in kept), steps[0][1][0] if steps else 1)
    )


def _dense_in_rows(like: Any, reduced: Sequence[int], options: Mapping[str, Any], dtype: Any = None) -> Any:
    """A new array of its shape, whose reduced axes are the innermost."""
    view, stream = arrays.view_of(like), options.get("stream")
    order = [*(n for n in range(len(view.shape)) if n not in reduced), *reduced]
    strides = dict(zip(order, dense_strides(tuple(view.shape[n] for n in order)), strict=True))
    handle = None if stream is None else arrays.stream_handle(stream)
    return arrays.adapter_of(like).empty(
        like, dtype or view.dtype, view.shape, tuple(strides[n] for n in sorted(order)), handle
    )


def _call_options(options: Mapping[str, Any]) -> dict[str, Any]:
    return {name: each for name, each in options.items() if name not in ("out", "schedule", "transform")}


def as_rows(array: Any, reduced: Sequence[int], options: Mapping[str, Any], in_order: bool = True) -> Any:
    """A view, or else a copy."""
    if tuple(reduced) == (len(array.shape) - 1,):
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
    reduced: Sequence[int],
    keepdims: bool,
    in_order: bool,
    options: dict[str, Any],
    others: Mapping[str, Any] = {},
) -> Any:
    """For a kernel with one value a row. `in_order` says that the order of a row's elements matters."""
    shape = tuple([1 if n in reduced else size for n, size in enumerate(x.shape) if keepdims or n not in reduced])
    rows = as_rows(x, reduced, options, in_order)
    if (given := options.get("out")) is not None:
        out = _given_out(options, shape)
        result = kernel(x=rows, **others, out=_merged(out, reduced if keepdims else ()), **options)
        return None if result is None else given
    result = kernel(x=rows, **others, **options)
    return None if result is None else result.reshape(shape)


def transform(
    kernel: Runnable,
    given: Mapping[str, Any],
    scalars: Mapping[str, Any],
    reduced: Sequence[int],
    options: dict[str, Any],
) -> Any:
    """For a kernel whose result has the shape of its array x. Any others have only the reduced axes."""
    x, rank = given["x"], len(given["x"].shape)
    if tuple(reduced) == (rank - 1,):
        return kernel(**given, **scalars, **options)
    rows = {
        name: as_rows(each, reduced if name == "x" else range(len(reduced)), options) for name, each in given.items()
    }
    view, brought = arrays.view_of(x), options.get("out")
    if brought is not None:
        out = _given_out(options, view.shape)
    else:
        options.pop("out", None)
        out = _dense_in_rows(x, (), options)
        out = out if _merged(out, reduced) is not None else _dense_in_rows(x, reduced, options)
    stand_in = out if _merged(out, reduced) is not None else _dense_in_rows(out, reduced, options)
    kernel(**rows, **scalars, out=_merged(stand_in, reduced), **options)
    if stand_in is not out:
        _copy(stand_in, out=out, **options)
    return None if isinstance(options.get("device"), Target) else out if brought is None else brought
