"""Elements in row-major order. Inputs whose parameters state no shape must all have the same one."""

from collections.abc import Iterable

from wavesmith.bundle.manifest import Kernel
from wavesmith.errors import ArgumentError
from wavesmith.runtime.folds import Arguments, Piece, merged_axes, placed
from wavesmith.runtime.views import View, dense_strides


class Flat:
    def __init__(self, kernel: Kernel, inputs: Arguments) -> None:
        arrays = {n: each for n, each in enumerate(kernel.inputs) if isinstance(inputs[n], View)}
        walked = [n for n, each in arrays.items() if each.shape is None]
        self.shape = inputs[walked[0]].shape if walked else ()
        self.strides = dense_strides(self.shape)
        for n in (n for n in walked if inputs[n].shape != self.shape):
            name, first = arrays[n].name, arrays[walked[0]].name
            raise ArgumentError(f"{name} has shape {inputs[n].shape}, but {first} has shape {self.shape}")
        self._walked = walked and [n for n, each in arrays.items() if not each.shape and not each.role]

    def pieces(self, arguments: Arguments) -> Iterable[Piece]:
        piece, views = list(map(placed, arguments)), [arguments[n] for n in self._walked]
        axes = [(size, [view.strides[n] if view.shape else 0 for view in views]) for n, size in enumerate(self.shape)]
        is_empty = 0 in self.shape
        sizes, strides = zip(
            *(merged_axes(axes * (not is_empty)) or [(int(not is_empty), [1] * len(views))]), strict=True
        )
        for n, own in zip(self._walked, zip(*strides, strict=True), strict=True):
            piece[n] = piece[n]._replace(sizes=sizes if piece[n].shape else (1,) * len(sizes), strides=own)
        return [piece]

    def smaller(self, piece: Piece) -> Iterable[Piece]:
        return ()
