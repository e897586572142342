"""Arrays that broadcast against each other and whose last axis stays whole: each is some axes of rows, and a row.

An array of one value a row has a last size of 1, and every array's extent is the width. A table has one more axis in
front.
"""

from collections.abc import Iterator
from dataclasses import replace

from wavesmith.bundle.formula import ALIGNMENT, Placed
from wavesmith.bundle.manifest import Kernel, Parameter
from wavesmith.errors import ArgumentError
from wavesmith.runtime.folds import Arguments, Piece, merged_axes, placed
from wavesmith.runtime.folds.broadcast import Broadcast, broadcast_strides
from wavesmith.runtime.views import View, dense_strides


def _entry(parameter: Parameter, view: View) -> View:
    """What one index into a table gives."""
    if parameter.role != "table":
        return view
    if len(view.shape) < 2:
        raise ArgumentError(f"{parameter.name} is a table, so it needs two axes or more, but has shape {view.shape}")
    return replace(view, shape=view.shape[1:], strides=view.strides[1:])


class Rows:
    def __init__(self, kernel: Kernel, inputs: Arguments) -> None:
        self._parameters, self._results = kernel.parameters, kernel.outputs
        pairs = list(zip(kernel.inputs, inputs, strict=True))
        whole = Broadcast(kernel, [_entry(each, view) if isinstance(view, View) else view for each, view in pairs])
        self.shape, self.strides = whole.shape, whole.strides
        for each, view in pairs:
            if each.role == "column" and view.shape[-1:] not in ((), (1,)):
                raise ArgumentError(
                    f"{each.name} has one value a row, so its last size must be 1, not {view.shape[-1]}"
                )

    def layout_of(self, result: Parameter, given: View | None) -> tuple[tuple[int, ...], tuple[int, ...]]:
        shape = (*self.shape[:-1], 1) if result.role == "column" and self.shape else self.shape
        if result.role == "table":
            if given is None:
                raise ArgumentError("put writes into an array that exists already; pass it as out=")
            own = _entry(result, given).shape
            outer = [1 if size == 1 else full for size, full in zip(own, shape[:-1], strict=False)]
            shape = (given.shape[0], *(outer if len(own) == len(shape) else shape[:-1]), *shape[-1:])
        elif given and result.role == "column" and given.shape == shape[:-1]:
            shape = given.shape
        return shape, dense_strides(shape) if result.role else self.strides

    def pieces(self, arguments: Arguments) -> Iterator[Piece]:
        *outer, width = self.shape or (1,)
        is_empty = not width and all(each.role != "column" for each in self._results)
        if 0 not in outer and not is_empty:
            whole = [
                self._whole(each, view, (*outer, width)) if isinstance(view, View) else view
                for each, view in zip(self._parameters, arguments, strict=True)
            ]
            yield self._merged(whole, len(outer))

    def _whole(self, parameter: Parameter, view: View, shape: tuple[int, ...]) -> Placed:
        entry, front = _entry(parameter, view), int(parameter.role == "table")
        if parameter.role == "column" and parameter in self._results and len(entry.shape) < len(self.shape):
            entry = replace(entry, shape=(*entry.shape, 1), strides=(*entry.strides, 0))
        sizes = (*view.shape[:front], *shape[:-1], *(entry.shape[-1:] or (1,)))
        strides = (*view.strides[:front], *broadcast_strides(entry, len(shape)))
        return placed(view)._replace(sizes=sizes, strides=strides, shape=shape[-1:])  # type: ignore[no-any-return]

    def _merged(self, piece: Piece, rank: int) -> Piece:
        """In the memory order of the array that has most of them."""
        arrays = [each for each in piece if isinstance(each, Placed)]
        axes = [(arrays[0].sizes[axis], [each.strides[axis] for each in arrays]) for axis in range(-rank - 1, -1)]
        leader = max(range(len(arrays)), key=lambda n: sum(map(bool, arrays[n].strides[-rank - 1 :])))
        kept = merged_axes(sorted(axes, key=lambda axis: -abs(axis[1][leader]))) or [(1, [0] * len(arrays))]
        sizes, by_axis = zip(*kept, strict=True)
        moved = (
            each._replace(
                sizes=(*each.sizes[: -rank - 1], *sizes, each.sizes[-1]),
                strides=(*each.strides[: -rank - 1], *own, each.strides[-1]),
            )
            for each, own in zip(arrays, zip(*by_axis, strict=True), strict=True)
        )
        return [next(moved) if isinstance(each, Placed) else each for each in piece]

    def outer_sizes(self, piece: Piece) -> tuple[int, ...]:
        position, parameter = next(each for each in enumerate(self._parameters) if not each[1].is_scalar)
        return tuple(piece[position].sizes[parameter.role == "table" : -1])

    def _part(self, piece: Piece, axis: int, start: int, stop: int) -> Piece:
        """`axis` counts from the last."""
        parts = [each.part(len(each.sizes) + axis, start, stop) if isinstance(each, Placed) else each for each in piece]
        return self._merged(parts, len(self.outer_sizes(piece)))

    def smaller(self, piece: Piece) -> Iterator[Piece]:
        """Halves of the shortest axis of rows, which end in one axis fewer."""
        outer = self.outer_sizes(piece)
        if (size := min(outer)) > 1:
            axis, middle = outer.index(size) - len(outer) - 1, size // 2 - size // 2 % ALIGNMENT or size // 2
            yield from (self._part(piece, axis, *ends) for ends in ((0, middle), (middle, size)))

    def in_multiples(self, piece: Piece, multiple: int) -> tuple[Piece, list[Piece]]:
        """As much of the last axis of rows as is whole multiples, and any rest."""
        size = self.outer_sizes(piece)[-1]
        if not (left := size % multiple):
            return piece, []
        whole = [each.part(len(each.sizes) - 2, 0, size - left) if isinstance(each, Placed) else each for each in piece]
        return whole, [self._part(piece, -2, size - left, size)]
