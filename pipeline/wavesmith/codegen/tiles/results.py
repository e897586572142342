"""Apply the epilogue to a lane's sums, and store them."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from functools import partial

from wavesmith.codegen.emitter import Emitter, both, divide, smaller, vector_of
from wavesmith.codegen.tiles.instructions import Row
from wavesmith.codegen.tiles.product import CHUNK, Epilogue, Matrix
from wavesmith.codegen.values import Value, where


@dataclass(frozen=True)
class Axis:
    """The result's rows or columns, as a tile sees them."""

    size: Value
    multiple: int  # the size is known to be a multiple of this
    tile: int
    # Loaded this many at a time. If fewer are left at the edge, the load moved back to end there.
    group: int = 1

    def locate(self, place: Value) -> tuple[Value, Value | bool]:
        """Where the sum at `place` belongs, and whether to store it."""
        if self.multiple % self.tile == 0:
            return place, True
        if self.multiple % self.group == 0:
            return place, place < self.size
        edge = self.size & -self.group
        moved = place - (edge + self.group - self.size)
        return where(place < edge, place, moved), (place < edge) | ((moved >= edge) & (moved < self.size))


@dataclass(frozen=True)
class Results:
    """A lane holds `count` pieces of each of its rows: `piece` columns each, `pitch` apart from `first_column`."""

    code: Emitter
    epilogue: Epilogue
    rows: Axis
    columns: Axis
    first_column: Value
    count: int
    piece: int
    pitch: int
    is_nontemporal: bool = False

    def merged(
        self, rows: Sequence[tuple[Value, Callable[[], Row]]]
    ) -> tuple["Results", list[tuple[Value, Callable[[], Row]]]]:
        """What the lane holds once the epilogue has merged its sums."""
        merge, span, columns = self.epilogue.merge, self.epilogue.span, self.columns
        assert merge and columns.multiple % columns.group == 0

        def merge_row(place: Value, sums: Callable[[], Row]) -> Row:
            return [
                [
                    merge(piece[i : i + span], place, self.first_column + (n * self.pitch + i))
                    for i in range(0, len(piece), span)
                ]
                for n, piece in enumerate(sums())
            ]

        fewer = replace(
            self,
            columns=Axis(divide(columns.size, span)[0], max(1, columns.multiple // span), columns.tile // span),
            first_column=divide(self.first_column, span)[0],
            piece=self.piece // span,
            pitch=self.pitch // span,
        )
        return fewer, [(place, partial(merge_row, place, sums)) for place, sums in rows]

    def write(
        self, rows: Sequence[tuple[Value, Callable[[], Row]]], tile_end: Value, room: Callable[[], Value] | None
    ) -> None:
        """`room` gives each thread LDS for one row. With it, columns that vectors cannot reach go one at a time."""
        code, vector_end = self.code, self._vector_end()

        def ragged() -> None:
            if room:
                has_loose_columns = vector_end < smaller(tile_end, self.columns.size)
                code.when(has_loose_columns, lambda: self._write_singly(rows, vector_end, room()))
            self._write_vectors(rows, vector_end)

        is_whole = self.epilogue.is_regular and self.columns.multiple % self.columns.tile == 0
        code.when(is_whole or tile_end <= vector_end, lambda: self._write_vectors(rows, None), ragged)

    def _write_vectors(self, rows: Sequence[tuple[Value, Callable[[], Row]]], end: Value | None) -> None:
        starts = [self.first_column + i * self.pitch for i in range(self.count)]
        pieces: list[tuple[Value, Value | bool]] = [(start, end is None or start < end) for start in starts]
        shared = {
            i: [self._load(operand, 0, *piece) for piece in pieces]
            for i, operand in enumerate(self.epilogue.operands)
            if isinstance(operand.row_stride, int) and not operand.row_stride
        }
        for place, sums in rows:
            (row, is_inside), values = self.rows.locate(place), sums()
            self.code.when(is_inside, partial(self._write_pieces, row, values, pieces, shared))

    def _vector_end(self) -> Value:
        code, end = self.code, self.columns.size & -max(self.piece, self.columns.group)
        if self.epilogue.is_regular:
            return end
        fits: Value | bool = True
        for matrix in (*self.epilogue.operands, self.epilogue.out):
            if isinstance(matrix.column_stride, Value):
                fits = both(fits, matrix.column_stride.equals(1))
            elif matrix.column_stride != 1:
                fits = both(fits, not matrix.column_stride)
                continue
            if code.target.needs_aligned_vectors:
                row_bytes = code.number(matrix.row_stride, "i64") * matrix.dtype.size
                fits = both(
                    fits, ((code.address(matrix.pointer, "i64") | row_bytes) & (self._alignment(matrix) - 1)).equals(0)
                )
        return (end if fits else end.like(0)) if isinstance(fits, bool) else where(fits, end, 0)

    def _alignment(self, matrix: Matrix) -> int:
        return min(CHUNK, matrix.dtype.size * (self.piece if self.code.target.needs_aligned_vectors else 1))

    def _pointer(self, matrix: Matrix, row: Value | int, column: Value) -> Value:
        """For consecutive columns. All of a row's pieces are a constant away from its first."""
        code = self.code
        first = code.advance(matrix.at(code, row, 0), self.first_column.to("extui", "i64") * matrix.dtype.size)
        return code.advance(first, (column - self.first_column) * matrix.dtype.size)

    def _load(self, matrix: Matrix, row: Value | int, column: Value, is_inside: Value | bool) -> list[Value]:
        code = self.code
        if isinstance(matrix.column_stride, int) and not matrix.column_stride:
            return [code.load(matrix.at(code, row, 0), matrix.storage, matrix.dtype.size)] * self.piece
        vector = vector_of(self.piece, matrix.storage)
        (loaded,) = code.when(
            is_inside,
            lambda: [code.load(self._pointer(matrix, row, column), vector, self._alignment(matrix))],
            lambda: [code.emit(f"llvm.mlir.undef : {vector}", vector)],
        )
        return code.elements(loaded)

    def _apply(self, total: Value, elements: list[Value], row: Value, column: Value, more: int = 0) -> Value:
        return self.epilogue.apply(total, [*elements, row, column + more] if self.epilogue.needs_place else elements)

    def _write_pieces(
        self, row: Value, sums: Row, pieces: list[tuple[Value, Value | bool]], shared: dict[int, Row]
    ) -> None:
        code, epilogue = self.code, self.epilogue
        # All of a row's loads come before its stores, which might be to the same array.
        operands = [
            shared.get(i) or [self._load(operand, row, *piece) for piece in pieces]
            for i, operand in enumerate(epilogue.operands)
        ]

        def store(number: int) -> None:
            results = [
                self._apply(total, [operand[number][i] for operand in operands], row, pieces[number][0], i)
                for i, total in enumerate(sums[number])
            ]
            pointer = self._pointer(epilogue.out, row, pieces[number][0])
            code.store(code.vector(results), pointer, self._alignment(epilogue.out), self.is_nontemporal)

        for number, (_, is_inside) in enumerate(pieces):
            code.when(is_inside, partial(store, number))

    def _write_singly(self, rows: Sequence[tuple[Value, Callable[[], Row]]], start: Value, room: Value) -> None:
        """Through LDS, so that a short loop can go over what was in registers."""
        code, epilogue = self.code, self.epilogue

        def write(row_place: Value, sum_type: str, number: Value, _: object) -> None:
            row, is_inside = self.rows.locate(row_place)
            piece, more = divide(number, self.piece)
            place = self.first_column + piece * self.pitch + more
            column, exists = self.columns.locate(place)

            def store() -> None:
                total = code.load(code.advance(room, number * 4), sum_type, 4)
                operands = [
                    code.load(each.at(code, row, column), each.storage, each.dtype.size) for each in epilogue.operands
                ]
                code.store(
                    self._apply(total, operands, row, column),
                    epilogue.out.at(code, row, column),
                    epilogue.out.dtype.size,
                )

            code.when(both(both(is_inside, exists), place >= start), store)

        for place, sums in rows:
            values = [value for piece in sums() for value in piece]
            for number, value in enumerate(values):
                code.store(value, code.advance(room, number * 4), 4)
            code.loop(len(values), partial(write, place, values[0].type))
