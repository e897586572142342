"""Turn a product's arrays, of any rank and strides, into the batches of matrices that a variant takes."""

import itertools
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from typing import NamedTuple

from wavesmith.bundle.gemm import ANY_LAYOUT, MAX_SIZE, MX_BLOCK, Facts, Role, Size, Spread, values_per_element
from wavesmith.errors import ArgumentError
from wavesmith.runtime.layout import Binding, Operand, Piece, broadcast_shape
from wavesmith.runtime.views import View
from wavesmith.targets import Target

_MAX_BATCHES = 2**16 - 64  # in one launch; a multiple of 64 keeps later launches aligned like the first
_CUT_AT = 512
_REACH = 2**31 - 2**13  # bytes that a lane's offset can span inside a tile


def _matrix(view: View, is_transposed: bool) -> View:
    """With K last. A vector is one row."""
    if len(view.shape) == 1:
        return replace(view, shape=(1, *view.shape), strides=(0, *view.strides))
    order = [*range(len(view.shape) - 2), *((-1, -2) if is_transposed else (-2, -1))]
    return replace(view, shape=tuple(view.shape[i] for i in order), strides=tuple(view.strides[i] for i in order))


class Frame:
    """The sizes of a product, as NumPy's matmul reads its factors. A linear layer's second is already N by K."""

    def __init__(self, op: str, names: Sequence[str], factors: Sequence[View], mx: str = "") -> None:
        """`factors` are the two, and then their MX scales."""
        for name, view in zip(names, factors, strict=False):
            if not view.shape:
                raise ArgumentError(f"{name} has no dimensions, and a product needs at least one")
        self._factors = [_matrix(view, op == "matmul" and i % 2 == 1) for i, view in enumerate(factors)]
        a, b, *scales = self._factors
        (self.m, self.k), self.n = a.shape[-2:], b.shape[-2]
        shapes = f"{names[0]} is {factors[0].shape} and {names[1]} is {factors[1].shape}"
        if b.shape[-1] != self.k:
            raise ArgumentError(f"the factors disagree on K ({self.k} and {b.shape[-1]}): {shapes}")
        if max(self.m, self.n, self.k) > MAX_SIZE:
            raise ArgumentError(f"M, N and K can be at most {MAX_SIZE}, but {shapes}")
        try:
            self._batch = broadcast_shape(names[:2], [replace(view, shape=view.shape[:-2]) for view in (a, b)])
        except ArgumentError:
            raise ArgumentError(f"the factors' batch dimensions do not broadcast together: {shapes}") from None
        self.k_values = self.k * values_per_element(mx)
        for name, scale, factor in zip(names[2:], scales, (a, b), strict=False):
            if self.k_values % MX_BLOCK or scale.shape != (*factor.shape[:-1], self.k_values // MX_BLOCK):
                raise ArgumentError(
                    f"{name} must be shaped like its factor, with a scale for each {MX_BLOCK} of {self.k_values} values"
                )
        self._has = [len(view.shape) > 1 for view in factors[:2]]  # a vector's M or N is not in the result
        self.shape = (*self._batch, *itertools.compress((self.m, self.n), self._has))

    def _over_result(self, name: str, view: View) -> tuple[int, ...]:
        """Strides along each batch dimension, M and N."""
        sizes = (1,) * (len(self.shape) - len(view.shape)) + view.shape
        if len(sizes) > len(self.shape) or any(
            size not in (1, full) for size, full in zip(sizes, self.shape, strict=True)
        ):
            raise ArgumentError(f"{name} has shape {view.shape}, which does not broadcast to the result's {self.shape}")
        strides = iter(Piece.whole(self.shape, [view]).operands[0].strides)
        return tuple(next(strides) if has else 0 for has in (*[True] * len(self._batch), *self._has))

    def spread(self, name: str, view: View) -> Spread:
        """It goes by the array's rank where it can, so that a call with one row needs no kernel of its own."""
        *_, row_stride, column_stride = self._over_result(name, view)
        has_rows = bool(row_stride) or (self.m == 1 and len(view.shape) > 1)
        if column_stride or (self.n == 1 and self._has[1] and view.shape):
            return "matrix" if has_rows else "row"
        return "column" if has_rows else "item"

    def varies(self, name: str, view: View) -> tuple[bool, bool]:
        """Along M, and along N."""
        *_, row_stride, column_stride = self._over_result(name, view)
        return bool(row_stride), bool(column_stride)

    def require_spread(self, kernel: str, name: str, view: View, spread: Spread) -> None:
        along_m, along_n = self.varies(name, view)
        if (along_m and spread in ("row", "item")) or (along_n and spread in ("column", "item")):
            raise ArgumentError(f"{kernel} takes one {spread} for {name}, but got shape {view.shape}")

    def batches(self, names: Sequence[str], views: Sequence[View], roles: Sequence[Role]) -> Iterator["Batch"]:
        """Launches that together take the whole result. Nearly always that is one."""
        count = len(self._factors)
        strides = [Piece.whole((*self._batch, 0, 0), [view]).operands[0].strides for view in self._factors]
        strides += [self._over_result(name, view) for name, view in zip(names[count:], views[count:], strict=True)]
        # B and its scales, like a bias, are the same for every row of the result.
        is_shared = [role in ("row", "item") or (i < count and i % 2 == 1) for i, role in enumerate(roles)]
        axes = [_Axis(size, [each[axis] for each in strides]) for axis, size in enumerate(self._batch) if size > 1]
        rows = _Axis(self.m, [0 if shared else each[-2] for shared, each in zip(is_shared, strides, strict=True)])
        while axes and not any(itertools.compress(axes[-1].strides, is_shared)):
            taller = rows.inside(axes[-1])
            if not taller or taller.size > MAX_SIZE:
                break
            rows, _ = taller, axes.pop()
        *looped, batch = sorted(_merged(axes)) or [_Axis(1, [0] * len(views))]

        for index in itertools.product(*(range(axis.size) for axis in looped), range(0, batch.size, _MAX_BATCHES)):
            size, arrays = Size(rows.size, self.n, self.k, min(_MAX_BATCHES, batch.size - index[-1])), []
            for i, (view, role) in enumerate(zip(views, roles, strict=True)):
                start = sum(place * axis.strides[i] for place, axis in zip(index, (*looped, batch), strict=True))
                shape = (size.n if i % 2 else size.m, self._factors[i].shape[-1]) if i < count else (size.m, size.n)
                steps = batch.strides[i], strides[i][-2] if is_shared[i] else rows.strides[i], strides[i][-1]
                operand = Operand(view.dtype.size, view.address, start, steps)
                arrays.append(Placed(role, (size.batches, *shape), operand))
            yield Batch(size, tuple(arrays))


class _Axis(NamedTuple):
    size: int
    strides: list[int]  # of each array

    def inside(self, outer: "_Axis") -> "_Axis | None":
        """Both as one axis, if every array allows it."""
        if self.size == 1:
            return outer
        continues = outer.strides == [self.size * stride for stride in self.strides]
        return _Axis(self.size * outer.size, self.strides) if continues else None


def _merged(axes: Sequence[_Axis]) -> list[_Axis]:
    merged: list[_Axis] = []
    for axis in axes:
        if merged and (both := axis.inside(merged[-1])):
            merged[-1] = both
        else:
            merged.append(axis)
    return merged


@dataclass(frozen=True)
class Placed:
    """One array as [batch, rows, columns]."""

    role: Role
    shape: tuple[int, int, int]
    operand: Operand

    @property
    def binding(self) -> Binding:
        return Piece(self.shape, (self.operand,)).bindings()[0] if all(self.shape) else Binding(0, 0, 0, 0)

    def has_strides(self, facts: Facts) -> bool:
        steps = zip(facts.strides(self.role), self.operand.strides, self.shape, strict=True)
        return all(wanted in (None, stride) or size <= 1 for wanted, stride, size in steps)

    def is_aligned(self, facts: Facts, alignment: int) -> bool:
        operand = self.operand
        steps = [
            stride for stride, known in zip(operand.strides, facts.strides(self.role), strict=True) if known is None
        ]
        return not any(
            step % alignment
            for step in (
                operand.address + operand.start * operand.item_size,
                *(step * operand.item_size for step in steps),
            )
        )

    def allows_wide_loads(self, facts: Facts) -> bool:
        (_, outer, _), (_, row_stride, column_stride), size = self.shape, self.operand.strides, self.operand.item_size
        if facts.along_k(self.role):
            lines, leading, ends_well = (facts.tile_m if self.role == "a" else facts.tile_n), row_stride, True
        else:  # the load at a ragged edge moves back, so there must be a whole one, and it must stay aligned
            lines, leading, ends_well = (
                facts.tile_k,
                column_stride,
                outer * size >= 16 and outer * size % facts.alignment == 0,
            )
        return ends_well and 0 <= leading * size * lines < _REACH and self.is_aligned(facts, facts.alignment)


@dataclass(frozen=True)
class Batch:
    size: Size
    arrays: tuple[Placed, ...]

    def passes(self, facts: Facts, target: Target) -> bool:
        if not (facts.takes_size(self.size) and all(array.has_strides(facts) for array in self.arrays)):
            return False
        if target.driver == "cpu" or facts.layout == ANY_LAYOUT:
            return True
        vectors = [array for array in self.arrays if array.role in ("matrix", "row")]
        if (
            facts.plain_results
            and target.needs_aligned_vectors
            and not all(array.is_aligned(facts, min(16, 4 * array.operand.item_size)) for array in vectors)
        ):
            return False
        return all(array.allows_wide_loads(facts) for array in self.arrays[:2])

    def halves(self) -> Iterator["Batch"]:
        """Cut across the longer of M and N, where the second half stays aligned like the first."""
        cuts_n = self.size.n > self.size.m
        whole = self.size[cuts_n]
        middle = whole // 2 // _CUT_AT * _CUT_AT
        for start, length in ((0, middle), (middle, whole - middle)):
            arrays = list(self.arrays)
            for i, array in enumerate(arrays):
                is_factor = array.role in ("a", "b", "scale")
                if not is_factor or i % 2 == cuts_n:
                    axis = 1 if is_factor else 1 + cuts_n
                    batches, rows, columns = (length if each == axis else array.shape[each] for each in range(3))
                    arrays[i] = Placed(array.role, (batches, rows, columns), array.operand.moved(axis, start))
            yield Batch(self.size._replace(**{"mn"[cuts_n]: length}), tuple(arrays))

    def words(self, facts: Facts) -> list[int]:
        """Each array's offset and open strides."""
        words = []
        for array in self.arrays:
            strides = zip(array.operand.strides, facts.strides(array.role), strict=True)
            words += [array.binding.offset, *(stride for stride, known in strides if known is None)]
        return words
