"""Turn a call's arrays, of any rank and size, into pieces that a variant can take. Formulas cannot loop."""

from collections.abc import Iterable, Sequence
from typing import Any, Protocol

from wavesmith.bundle.formula import Placed
from wavesmith.runtime.views import View

# By position among a kernel's parameters: a View or a Placed for each array, and a number for each scalar.
Arguments = Sequence[Any]
Piece = list[Any]


class Fold(Protocol):
    """Making one, from a kernel and its inputs, raises ArgumentError if their shapes do not go together."""

    shape: tuple[int, ...]  # of a result whose parameter states none
    strides: tuple[int, ...]

    def pieces(self, arguments: Arguments) -> Iterable[Piece]:
        """Together they take every element once. Nearly always there is one."""

    def smaller(self, piece: Piece) -> Iterable[Piece]:
        """For a piece that no variant takes. It gives none if cutting would not help."""


def placed(argument: Any) -> Any:
    """An array as it is, with no dimension merged."""
    if not isinstance(argument, View):
        return argument
    return Placed(argument.shape, argument.strides, argument.dtype.size, argument.address, 0, argument.shape)


def merged_axes(axes: Iterable[tuple[int, list[int]]]) -> list[tuple[int, list[int]]]:
    """Each axis is a size and every array's stride, outermost first. Neighbours merge wherever all arrays allow."""
    kept: list[tuple[int, list[int]]] = []
    for size, strides in axes:
        if size > 1:
            continues = bool(kept) and kept[-1][1] == [size * stride for stride in strides]
            kept.append((size * kept.pop()[0] if continues else size, strides))
    return kept
