"""Arrays that broadcast against each other, walked in the last result's memory order through few dimensions."""

import math
from collections.abc import Iterator, Mapping, Sequence

from wavesmith.bundle.conventions.flat import MAX_ELEMENTS
from wavesmith.bundle.formula import ALIGNMENT, Placed
from wavesmith.bundle.manifest import Kernel
from wavesmith.errors import ArgumentError
from wavesmith.runtime.folds import Arguments, Piece, merged_axes, placed
from wavesmith.runtime.views import View


def broadcast_shape(shapes: Mapping[str, tuple[int, ...]]) -> tuple[int, ...]:
    rank, shape = max(map(len, shapes.values())), []
    for sizes in zip(*((1,) * (rank - len(each)) + each for each in shapes.values()), strict=True):
        if len(set(sizes) - {1}) > 1:
            shown = ", ".join(f"{name} is {each}" for name, each in shapes.items())
            raise ArgumentError(f"the shapes do not broadcast together: {shown}")
        shape.append(min(set(sizes) - {1}, default=1))
    return tuple(shape)


def broadcast_strides(view: View, rank: int) -> tuple[int, ...]:
    strides = tuple(stride if size > 1 else 0 for size, stride in zip(view.shape, view.strides, strict=True))
    return (0,) * (rank - len(strides)) + strides


def _result_strides(shape: tuple[int, ...], inputs: Sequence[View]) -> tuple[int, ...]:
    """Dense, in the order of the first whole input, so that transposed inputs still stream."""
    order = list(range(len(shape)))
    for view in inputs:
        if view.shape == shape and all(stride for _, stride in view.steps):
            long_axes = [axis for axis in order if shape[axis] > 1]
            by_stride = iter(sorted(long_axes, key=lambda axis: -abs(view.strides[axis])))
            order = [next(by_stride) if axis in long_axes else axis for axis in order]
            break
    return tuple(math.prod(shape[inner] for inner in order[order.index(axis) + 1 :]) for axis in range(len(shape)))


def part_of(piece: Piece, axis: int, start: int, stop: int) -> Piece:
    return [each.part(axis, start, stop) if isinstance(each, Placed) else each for each in piece]


def _merged(piece: Piece) -> Piece:
    arrays, axes = [each for each in piece if isinstance(each, Placed)], []
    starts = [each.start for each in arrays]
    for axis, size in enumerate(arrays[-1].sizes):
        strides = [each.strides[axis] for each in arrays]
        if strides[-1] < 0:
            starts = [start + (size - 1) * stride for start, stride in zip(starts, strides, strict=True)]
            strides = [-stride for stride in strides]
        axes.append((size, strides))
    *outer, last = merged_axes(sorted(axes, key=lambda each: -each[1][-1])) or [(1, [1] * len(arrays))]
    # The longest axis along which a transposed array is consecutive goes next to the last, where tiles expect it.
    outer.sort(key=lambda axis: axis[0] * any(a == 1 < abs(b) for a, b in zip(axis[1], last[1], strict=True)))
    sizes, by_axis = zip(*outer, last, strict=True)
    moved = (
        a._replace(sizes=sizes, strides=s, start=n)
        for a, s, n in zip(arrays, zip(*by_axis, strict=True), starts, strict=True)
    )
    return [next(moved) if isinstance(each, Placed) else each for each in piece]


def within_limits(piece: Piece) -> Iterator[Piece]:
    """No piece has more than 2^30 elements, or reaches further than that in any array."""
    piece = _merged(piece)
    sizes, arrays = piece[-1].sizes, [each for each in piece if isinstance(each, Placed)]
    reaches = [max(size, *((size - 1) * abs(each.strides[n]) for each in arrays)) for n, size in enumerate(sizes)]
    if math.prod(sizes) <= MAX_ELEMENTS and sum(reaches) <= MAX_ELEMENTS:
        yield piece
        return
    axis = reaches.index(max(reaches))
    half = sizes[axis] // 2
    middle = half - half % ALIGNMENT or half  # so that the second half is aligned like the first
    yield from within_limits(part_of(piece, axis, 0, middle))
    yield from within_limits(part_of(piece, axis, middle, sizes[axis]))


class Broadcast:
    def __init__(self, kernel: Kernel, inputs: Arguments) -> None:
        views = {each.name: view for each, view in zip(kernel.inputs, inputs, strict=True) if isinstance(view, View)}
        self.shape = broadcast_shape({name: view.shape for name, view in views.items()})
        self.strides = _result_strides(self.shape, list(views.values()))

    def pieces(self, arguments: Arguments) -> Iterator[Piece]:
        def whole(view: View) -> Placed:
            return placed(view)._replace(sizes=self.shape, strides=broadcast_strides(view, len(self.shape)))  # type: ignore[no-any-return]

        if 0 not in self.shape:
            yield from within_limits([whole(each) if isinstance(each, View) else each for each in arguments])

    def smaller(self, piece: Piece) -> Iterator[Piece]:
        """One for each index of the shortest outer axis."""
        if outer := piece[-1].sizes[:-1]:
            for index in range(min(outer)):
                yield from within_limits(part_of(piece, outer.index(min(outer)), index, index + 1))
