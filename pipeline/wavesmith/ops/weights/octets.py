"""Load and store eight neighbouring elements of a plain matrix."""

from collections.abc import Sequence
from dataclasses import dataclass
from functools import partial

from wavesmith.codegen.emitter import Emitter, smaller, vector_of
from wavesmith.codegen.tiles.product import CHUNK, Matrix
from wavesmith.codegen.values import Value, where
from wavesmith.ops.weights.reader import OCTET


@dataclass(frozen=True)
class Octets:
    code: Emitter
    matrix: Matrix
    width: Value
    is_regular: bool  # rows are whole octets of consecutive elements, aligned where the chip needs that

    def _alignment(self, count: int) -> int:
        size = self.matrix.dtype.size
        return min(CHUNK, count * size) if self.code.target.needs_aligned_vectors else size

    def load(self, row: Value, column: Value) -> list[Value]:
        """As they are stored. The first must exist, and those past the row's end are zeros."""
        code, matrix = self.code, self.matrix
        if self.is_regular:
            kind = vector_of(OCTET, matrix.storage)
            return code.elements(code.load_constant(matrix.at(code, row, column), kind, self._alignment(OCTET)))
        places = [column + more for more in range(OCTET)]
        pointers = [matrix.at(code, row, smaller(at, self.width - 1)) for at in places]
        loaded = [code.load_constant(pointer, matrix.storage, matrix.dtype.size) for pointer in pointers]
        return [where(at < self.width, value, 0) for at, value in zip(places, loaded, strict=True)]

    def store(self, values: Sequence[Value], row: Value, column: Value) -> None:
        """There may be fewer than eight."""
        code, matrix = self.code, self.matrix
        if self.is_regular:
            return code.store(code.vector(values), matrix.at(code, row, column), self._alignment(len(values)))
        for more, value in enumerate(values):
            store = partial(code.store, value, matrix.at(code, row, column + more), matrix.dtype.size)
            code.when(column + more < self.width, store)
        return None
