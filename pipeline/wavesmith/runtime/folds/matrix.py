"""The arrays of a matrix product, as batches of matrices. Each becomes [batch, rows, columns], a factor with K last."""

import itertools
from collections.abc import Iterator, Mapping
from dataclasses import replace

from wavesmith.bundle.conventions.matrix import MAX_SIZE
from wavesmith.bundle.manifest import Kernel, Spread
from wavesmith.dtypes import BOOL
from wavesmith.errors import ArgumentError
from wavesmith.runtime.folds import Arguments, Piece, merged_axes, placed
from wavesmith.runtime.folds.broadcast import broadcast_shape, broadcast_strides
from wavesmith.runtime.views import View, dense_strides

_MAX_BATCHES = 2**16 - 64  # in one launch; a multiple of 64 keeps later launches aligned like the first
_CUT_AT, _CUT_FROM = 512, 2**22  # a result with fewer elements fits one launch of any tile
_FACTORS = ("a", "b", "w")


def _matrix(view: View, is_transposed: bool) -> View:
    """With K last. A vector is one row."""
    if len(view.shape) == 1:
        return replace(view, shape=(1, *view.shape), strides=(0, *view.strides))
    order = [*range(len(view.shape) - 2), *((-1, -2) if is_transposed else (-2, -1))]
    return replace(view, shape=tuple(view.shape[i] for i in order), strides=tuple(view.strides[i] for i in order))


def packed_factor(n: int, k: int) -> View:
    """Stands for an N by K factor that is stored in some other form."""
    return View(0, BOOL, (n, k), (k, 1))


class Frame:
    """The sizes of a product, as NumPy's matmul reads its factors."""

    def __init__(self, factors: Mapping[str, View], second: str) -> None:
        """`factors` are the two, and then any scales, each shaped like its factor. `second` is that one's role."""
        for name in (name for name, view in factors.items() if not view.shape):
            raise ArgumentError(f"{name} has no dimensions, and a product needs at least one")
        names, views = list(factors), list(factors.values())
        a, b, *scales = (_matrix(view, second == "b" and i % 2 == 1) for i, view in enumerate(views))
        (self.m, self.k), self.n = a.shape[-2:], b.shape[-2]
        shapes = f"{names[0]} is {views[0].shape} and {names[1]} is {views[1].shape}"
        if b.shape[-1] != self.k:
            raise ArgumentError(f"the factors disagree on K ({self.k} and {b.shape[-1]}): {shapes}")
        if max(self.m, self.n, self.k) > MAX_SIZE:
            raise ArgumentError(f"M, N and K can be at most {MAX_SIZE}, but {shapes}")
        try:
            self.batch = broadcast_shape({names[0]: a.shape[:-2], names[1]: b.shape[:-2]})
        except ArgumentError:
            raise ArgumentError(f"the factors' batch dimensions do not broadcast together: {shapes}") from None
        for name, scale, factor in zip(names[2:], scales, (a, b), strict=False):
            if scale.shape != (*factor.shape[:-1], scales[0].shape[-1]):
                raise ArgumentError(f"{name} must be shaped like its factor, with a scale for each block of K")
        self._has = [len(view.shape) > 1 for view in views[:2]]  # a vector's M or N is not in the result
        self.shape = (*self.batch, *itertools.compress((self.m, self.n), self._has))

    def over_result(self, name: str, view: View) -> tuple[int, ...]:
        """Strides along each batch dimension, M and N."""
        pairs = zip(reversed(view.shape), reversed(self.shape), strict=False)
        if len(view.shape) > len(self.shape) or any(size not in (1, full) for size, full in pairs):
            raise ArgumentError(f"{name} has shape {view.shape}, which does not broadcast to the result's {self.shape}")
        strides = iter(broadcast_strides(view, len(self.shape)))
        return tuple(next(strides) if has else 0 for has in (*[True] * len(self.batch), *self._has))

    def spread(self, name: str, view: View) -> Spread:
        """It goes by the array's rank where it can, so that a call with one row needs no kernel of its own."""
        *_, row_stride, column_stride = self.over_result(name, view)
        has_rows = bool(row_stride) or (self.m == 1 and len(view.shape) > 1)
        if column_stride or (self.n == 1 and self._has[1] and view.shape):
            return "matrix" if has_rows else "row"
        return "column" if has_rows else "item"


class Matrix:
    """With no second factor among its arrays, a kernel's one size is that factor's N."""

    def __init__(self, kernel: Kernel, inputs: Arguments) -> None:
        given = list(zip(kernel.inputs, inputs, strict=True))
        factors = {each.name: view for each, view in given if each.role in _FACTORS}
        if len(factors) == 1:
            (n,) = (value for each, value in given if each.is_size)
            factors["w"] = packed_factor(n, (inputs[0].shape or (0,))[-1])
        self._frame = frame = Frame(factors, kernel.inputs[1].role)
        self._arrays = {n: each for n, each in enumerate(kernel.parameters) if each.role not in ("", "flat")}
        self.shape, self.strides = frame.shape, dense_strides(frame.shape)
        for each, view in (pair for pair in given if pair[0].role in ("matrix", "row", "column", "item")):
            *_, along_m, along_n = frame.over_result(each.name, view)
            if (along_m and each.role in ("row", "item")) or (along_n and each.role in ("column", "item")):
                raise ArgumentError(f"{kernel.name} takes one {each.role} for {each.name}, but got shape {view.shape}")

    def pieces(self, arguments: Arguments) -> Iterator[Piece]:
        frame, roles = self._frame, [each.role for each in self._arrays.values()]
        if 0 in self.shape:
            return
        strides, depths = [], []
        for position, each in self._arrays.items():
            view, is_factor = arguments[position], each.role in _FACTORS
            view = _matrix(view, each.role == "b") if is_factor else view
            strides.append(
                broadcast_strides(view, len(frame.batch) + 2) if is_factor else frame.over_result(each.name, view)
            )
            depths.append(view.shape[-1] if is_factor else frame.n)
        # The second factor, like a bias, is the same for every row of the result. Batches that share it add rows.
        is_shared = [role in ("b", "w", "row", "item") for role in roles]
        axes = [(size, [each[axis] for each in strides]) for axis, size in enumerate(frame.batch) if size > 1]
        rows = frame.m, [0 if shared else each[-2] for shared, each in zip(is_shared, strides, strict=True)]
        while axes and not any(itertools.compress(axes[-1][1], is_shared)):
            taller, *others = merged_axes([axes[-1], rows])
            if others or taller[0] > MAX_SIZE:
                break
            rows, _ = taller, axes.pop()
        *looped, batch = sorted(merged_axes(axes)) or [(1, [0] * len(roles))]
        for index in itertools.product(*(range(size) for size, _ in looped), range(0, batch[0], _MAX_BATCHES)):
            piece = list(map(placed, arguments))
            for i, (position, role) in enumerate(zip(self._arrays, roles, strict=True)):
                piece[position] = piece[position]._replace(
                    sizes=(
                        min(_MAX_BATCHES, batch[0] - index[-1]),
                        frame.n if role in ("b", "w") else rows[0],
                        depths[i],
                    ),
                    strides=(batch[1][i], strides[i][-2] if is_shared[i] else rows[1][i], strides[i][-1]),
                    start=sum(place * axis[1][i] for place, axis in zip(index, (*looped, batch), strict=True)),
                )
            yield piece

    def smaller(self, piece: Piece) -> Iterator[Piece]:
        """Cut across the longer of M and N, where the second half stays aligned like the first."""
        _, m, n = piece[-1].sizes
        middle = max(m, n) // 2 // _CUT_AT * _CUT_AT
        for ends in ((0, middle), (middle, max(m, n))) if m * n >= _CUT_FROM else ():
            half = piece.copy()
            for position, each in self._arrays.items():
                if each.role not in _FACTORS:
                    half[position] = piece[position].part(1 + (n > m), *ends)
                elif (each.role != "a") == (n > m):
                    half[position] = piece[position].part(1, *ends)
            yield half
