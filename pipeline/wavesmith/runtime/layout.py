"""Turn arrays that broadcast against each other into the few dimensions that a variant takes."""

import math
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, replace
from typing import TypeVar

import numpy as np

from wavesmith.bundle.manifest import Access, ViewGuard
from wavesmith.dtypes import DTYPES, DType
from wavesmith.errors import ArgumentError
from wavesmith.runtime.invocation import Buffer
from wavesmith.runtime.views import ALIGNMENT, View, extent

MAX_ELEMENTS = 2**30  # in one launch, and in the stretch of each array that it reaches
Chosen = TypeVar("Chosen")


def broadcast_shape(names: Sequence[str], views: Sequence[View]) -> tuple[int, ...]:
    rank = max(len(view.shape) for view in views)
    shape = []
    for sizes in zip(*((1,) * (rank - len(view.shape)) + view.shape for view in views), strict=True):
        if len(set(sizes) - {1}) > 1:
            shapes = ", ".join(f"{name} is {view.shape}" for name, view in zip(names, views, strict=True))
            raise ArgumentError(f"the shapes do not broadcast together: {shapes}")
        shape.append(min(set(sizes) - {1}, default=1))
    return tuple(shape)


def _broadcast_strides(view: View, rank: int) -> tuple[int, ...]:
    strides = tuple(stride if size > 1 else 0 for size, stride in zip(view.shape, view.strides, strict=True))
    return (0,) * (rank - len(strides)) + strides


def result_strides(shape: tuple[int, ...], inputs: Sequence[View]) -> tuple[int, ...]:
    """Dense, in the order of the first whole input, so that transposed inputs still stream."""
    order = list(range(len(shape)))
    for view in inputs:
        if view.shape == shape and all(stride for _, stride in view.steps):
            long_axes = [axis for axis in order if shape[axis] > 1]
            by_stride = iter(sorted(long_axes, key=lambda axis: -abs(view.strides[axis])))
            order = [next(by_stride) if axis in long_axes else axis for axis in order]
            break
    return tuple(math.prod(shape[inner] for inner in order[order.index(axis) + 1 :]) for axis in range(len(shape)))


@dataclass(frozen=True)
class Operand:
    item_size: int
    address: int  # of the array's element 0; only its alignment matters
    start: int  # elements from there to this piece's first
    strides: tuple[int, ...]

    def moved(self, axis: int, steps: int) -> "Operand":
        return replace(self, start=self.start + steps * self.strides[axis])


@dataclass(frozen=True)
class Binding:
    """An operand as a kernel gets it."""

    shift: int  # bytes from the array's address to the aligned base
    offset: int  # elements from the base to the piece's first
    lead: int  # elements from the base to the piece's lowest
    length: int  # elements from the base to past its highest

    def buffer(self, slot: int, dtype: DType) -> Buffer:
        # Bool and fp8 travel as bytes, and MLIR's integers have no sign.
        carrier = DTYPES["i8" if dtype.size == 1 else dtype.mlir]
        return Buffer(slot, self.shift, carrier, (self.length,), self.lead * carrier.size)


@dataclass(frozen=True)
class Piece:
    """A box of elements, outermost dimension first. The last operand is an output."""

    sizes: tuple[int, ...]
    operands: tuple[Operand, ...]

    @staticmethod
    def whole(shape: tuple[int, ...], views: Sequence[View]) -> "Piece":
        operands = [Operand(view.dtype.size, view.address, 0, _broadcast_strides(view, len(shape))) for view in views]
        return Piece(shape, tuple(operands))

    def merged(self) -> "Piece":
        """The same elements, walked in the output's memory order through as few dimensions as possible."""
        operands, steps = list(self.operands), []
        for axis, size in enumerate(self.sizes):
            direction = -1 if operands[-1].strides[axis] < 0 else 1
            if direction < 0:
                operands = [operand.moved(axis, size - 1) for operand in operands]
            if size > 1:
                steps.append((size, [direction * operand.strides[axis] for operand in operands]))
        kept: list[tuple[int, list[int]]] = []
        for size, strides in sorted(steps, key=lambda step: -step[1][-1]):
            continues = bool(kept) and kept[-1][1] == [size * stride for stride in strides]
            kept.append((size * kept.pop()[0] if continues else size, strides))
        sizes, by_axis = zip(*(kept or [(1, [1] * len(operands))]), strict=True)
        by_operand = zip(operands, zip(*by_axis, strict=True), strict=True)
        return Piece(sizes, tuple(replace(operand, strides=strides) for operand, strides in by_operand))

    def part(self, axis: int, start: int, stop: int) -> "Piece":
        sizes = (*self.sizes[:axis], stop - start, *self.sizes[axis + 1 :])
        return Piece(sizes, tuple(operand.moved(axis, start) for operand in self.operands))

    def access(self, run: int, aligned: bool) -> tuple[Access, ...]:
        """The best way to reach each operand in vectors of `run`."""

        def best(operand: Operand) -> Access:
            *outer, inner = operand.strides
            first = operand.address // operand.item_size + operand.start
            if inner != 1 or (aligned and any(step % run for step in (first, *outer))):
                return "strided" if inner else "splat"
            return "stream" if all(outer) else "cached"

        return tuple(map(best, self.operands))

    def passes(self, guard: ViewGuard) -> bool:
        if len(self.sizes) > guard.rank or (guard.rank > 1 and self.sizes[-1] < guard.run):
            return False
        pairs = zip(self.access(guard.run, guard.aligned), guard.access, strict=True)
        return all(taken in (found, "strided") or (found, taken) == ("stream", "cached") for found, taken in pairs)

    def bindings(self) -> list[Binding]:
        bindings = []
        for operand in self.operands:
            low, high = extent(self.sizes, operand.strides)
            lowest = (operand.start + low) * operand.item_size
            slack = (operand.address + lowest) % ALIGNMENT
            lead = slack // operand.item_size
            bindings.append(Binding(lowest - slack, lead - low, lead, lead - low + high + 1))
        return bindings

    def words(self, guard: ViewGuard) -> list[int]:
        """The sizes, offsets and strides that follow a variant's scalars."""
        padding = guard.rank - len(self.sizes)
        words = [*[1] * padding, *self.sizes]
        for operand, binding, access in zip(self.operands, self.bindings(), guard.access, strict=True):
            words += [
                binding.offset,
                *[0] * padding,
                *(operand.strides if access == "strided" else operand.strides[:-1]),
            ]
        return words


def cover(
    piece: Piece, max_rank: int, choose: Callable[[Piece], tuple[ViewGuard, Chosen]]
) -> Iterator[tuple[Piece, ViewGuard, Chosen]]:
    """Launches that together take every element once. Nearly always that is one."""
    piece = piece.merged()
    sizes = piece.sizes
    reaches = [
        max(size, *((size - 1) * abs(operand.strides[axis]) for operand in piece.operands))
        for axis, size in enumerate(sizes)
    ]
    if math.prod(sizes) > MAX_ELEMENTS or sum(reaches) > MAX_ELEMENTS:
        axis = int(np.argmax(reaches))
        half = sizes[axis] // 2
        middle = half - half % ALIGNMENT or half  # so that the second half is aligned like the first
        parts = [piece.part(axis, 0, middle), piece.part(axis, middle, sizes[axis])]
    elif len(sizes) > max_rank:
        axis = int(np.argmin(sizes[:-1]))
        parts = [piece.part(axis, index, index + 1) for index in range(sizes[axis])]
    else:
        guard, chosen = choose(piece)
        axis = len(sizes) - 1
        whole_runs = sizes[axis] - (sizes[axis] % guard.run if guard.rank > 1 else 0)
        yield piece.part(axis, 0, whole_runs), guard, chosen
        parts = [piece.part(axis, whole_runs, sizes[axis])] if whole_runs < sizes[axis] else []
    for part in parts:
        yield from cover(part, max_rank, choose)
