"""Ops that move elements without computing, as kernels that copy between strided places."""

from collections.abc import Callable, Sequence
from dataclasses import replace
from typing import Any

import torch
from torch import fx

from wavesmith.pytorch.buffers import Access, Extra, View, counting
from wavesmith.pytorch.kernels import Kernel, Store, applied
from wavesmith.pytorch.sizes import Size, tidy
from wavesmith.pytorch.steps import Left, Step, aten

_MOST_PARTS = 8  # of a cat; PyTorch copies any number in one launch
_LONGEST_COUNT = 2**20


def _copy(op: fx.Node, sizes: Sequence[Size], source: Access, place: Access) -> Kernel:
    dtype = place.buffer.dtype
    step = Step(op, dtype, on_rows=lambda x: x.to(dtype))
    step("copy", "in0") if source.buffer.dtype == dtype else step.cast("in0")
    return Kernel(tuple(sizes), (Store(place, applied(step, source), op),))


def _spread(view: View, rank: int | None = None) -> Access:
    return view.over(len(view.sizes) if rank is None else rank)


def _indexed(view: View, dim: int, ids: View, leading: int) -> Access:
    """`view` with the axes of `ids` in place of `dim`, of which there are `leading` before them."""
    own, rank = _spread(view).strides, len(ids.sizes)
    spread_ids = Access(ids.buffer, ids.offset, (*[0] * leading, *_spread(ids).strides, *[0] * len(own[dim + 1 :])))
    strides = (*own[:dim], *[0] * rank, *own[dim + 1 :])
    return Access(view.buffer, view.offset, strides, Extra(view.sizes[dim], view.strides[dim], spread_ids))


def _axis(view: View, dim: int) -> int:
    if not view.sizes or 0 in view.sizes:
        raise Left("it indexes a tensor that has no rows")
    return dim % len(view.sizes)


def _cat(op: fx.Node, result: View, parts: Sequence[View], dim: int = 0) -> list[Kernel]:
    dim, parts = dim % len(result.sizes), [part for part in parts if 0 not in part.sizes]
    if len(parts) > _MOST_PARTS:
        raise Left(f"it has more than {_MOST_PARTS} parts")
    if len(parts) > 1 and not isinstance(result.sizes[dim], int):
        raise Left("its length varies, and a cache that grows would need new plans for every token")
    kernels, start = [], 0
    for part in parts:
        place = replace(result, offset=tidy(start * result.strides[dim]), sizes=part.sizes)
        kernels.append(_copy(op, part.sizes, _spread(part), _spread(place)))
        start += part.sizes[dim]
    return kernels


def _index_select(op: fx.Node, result: View, table: View, dim: int, ids: View) -> list[Kernel]:
    dim = _axis(table, dim)
    ids = ids if len(result.sizes) == len(table.sizes) + len(ids.sizes) - 1 else replace(ids, sizes=(1,), strides=(0,))
    return [_copy(op, result.sizes, _indexed(table, dim, ids, dim), _spread(result))]


def _gather(op: fx.Node, result: View, table: View, dim: int, ids: View, *, sparse_grad: bool = False) -> list[Kernel]:
    dim = _axis(table, dim)
    if len(ids.sizes) != len(table.sizes):
        raise Left("its index has no dimensions")
    strides = tuple(0 if axis == dim else stride for axis, stride in enumerate(table.strides))
    source = Access(table.buffer, table.offset, strides, Extra(table.sizes[dim], table.strides[dim], _spread(ids)))
    return [_copy(op, result.sizes, source, _spread(result))]


def _arange(op: fx.Node, result: View, *bounds: Any, **options: Any) -> list[Kernel]:
    start, _, step = (0, *bounds, 1) if len(bounds) == 1 else (*bounds, 1)[:3]
    (length,) = result.sizes
    if not all(type(each) is int for each in (start, step, length)) or start < 0 or step < 0:
        raise Left("it does not count up between fixed integers")
    if (end := start + (length - 1) * step + 1) > _LONGEST_COUNT:
        raise Left(f"it counts beyond {_LONGEST_COUNT:,}")
    return [_copy(op, (length,), Access(counting(end, result.buffer.device), start, (step,)), _spread(result))]


def _check_apart(written: View, *read: View) -> None:
    if any(each.buffer.memory is written.buffer.memory for each in read):
        raise Left("it reads the tensor that it writes")


def _copy_into(op: fx.Node, result: View, place: View, source: Any, non_blocking: bool = False) -> list[Kernel]:
    if not isinstance(source, View) or len(source.sizes) > len(place.sizes):
        raise Left("its source is not a tensor that broadcasts")
    if (place.sizes, _spread(place)) == (source.sizes, _spread(source)):
        return []
    _check_apart(place, source)
    return [_copy(op, place.sizes, _spread(source, len(place.sizes)), _spread(place))]


def _index_copy(op: fx.Node, result: View, cache: View, dim: int, ids: View, rows: View) -> list[Kernel]:
    dim = _axis(cache, dim)
    if len(ids.sizes) != 1 or len(rows.sizes) != len(cache.sizes):
        raise Left("its index or its source has no dimensions")
    if torch.are_deterministic_algorithms_enabled():
        raise Left("repeated indices would not be written in a fixed order")
    _check_apart(cache, ids, rows)
    return [_copy(op, rows.sizes, _spread(rows), _indexed(cache, dim, ids, dim))] if 0 not in rows.sizes else []


# Each takes the node, its result, and then its arguments, with a View for each tensor.
MOVEMENTS: dict[Any, Callable[..., list[Kernel]]] = {
    aten.cat.default: _cat,
    aten.embedding.default: lambda op, result, table, ids, *_, **__: _index_select(op, result, table, 0, ids),
    aten.index_select.default: _index_select,
    aten.gather.default: _gather,
    **dict.fromkeys((aten.arange.default, aten.arange.start, aten.arange.start_step), _arange),
    aten.copy_.default: _copy_into,
    aten.index_copy_.default: _index_copy,
}
