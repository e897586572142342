"""The CPU's kernel. A core decodes a word of codes into one vector, and keeps a tile of dot products in registers."""

from collections.abc import Sequence
from dataclasses import dataclass

from wavesmith.dtypes import BF16, F16
from wavesmith.ops.expression.values import Value, fma, where
from wavesmith.ops.gemm.emitter import Emitter, Groups, divide, divide_up, smaller, vector_of, widen
from wavesmith.ops.gemm.product import Epilogue, Matrix
from wavesmith.ops.quantized_linear.few_rows import store_result
from wavesmith.ops.quantized_linear.schedule import CpuTask
from wavesmith.ops.quantized_linear.weights import LEVELS, SHIFTS, WORD, Weights

_FLOATS, _INTEGERS = vector_of(WORD, "f32"), vector_of(WORD, "i32")


@dataclass
class CpuProgram:
    code: Emitter
    shape: CpuTask
    weights: Weights
    x: Matrix
    m: Value

    def write(self, epilogue: Epilogue) -> None:
        code, shape, n = self.code, self.shape, self.weights.n
        task = code.index("stream.dispatch.workgroup.id[0] : index")
        across, down = divide(task, divide_up(self.m, shape.rows))
        first_row, first_column = down * shape.rows, across * shape.columns
        self.weights = self.weights.from_row(first_column)
        levels = [self.weights.levels(code.number(i)) for i in range(LEVELS)]
        self._tables = code.vector(levels[:WORD]), code.vector(levels[WORD:])
        rows, columns = smaller(self.m - first_row, shape.rows), smaller(n - first_column, shape.columns)
        memory = f"memref<{shape.register_rows * shape.register_columns}xf32>"
        room = code.fresh(f"memref.alloca() : {memory}", memory)

        def in_room(place: Value) -> str:
            return f"{room.name}[{place.to('index_castui', 'index').name}] : {memory}"

        def tile(number: Value, _: Groups) -> None:
            down, across = divide(number, divide_up(columns, shape.register_columns))
            row, column = first_row + down * shape.register_rows, across * shape.register_columns
            for place, (sums,) in enumerate(self._dot_products(row, column)):
                total = code.emit(f"vector.reduction <add>, {sums.name} fastmath<reassoc> : {_FLOATS} into f32", "f32")
                code.effect(f"memref.store {total.name}, {in_room(code.number(place))}")

            def store(place: Value, _: Groups) -> None:
                down, across = divide(place, shape.register_columns)
                total = code.fresh(f"memref.load {in_room(place)}", "f32")
                is_inside = (row + down < first_row + rows) & (column + across < columns)
                code.when(
                    is_inside, lambda: store_result(code, epilogue, total, row + down, first_column + column + across)
                )

            code.loop(shape.register_rows * shape.register_columns, store)

        code.loop(divide_up(rows, shape.register_rows) * divide_up(columns, shape.register_columns), tile)

    def _dot_products(self, row: Value, column: Value) -> Groups:
        code, shape, weights = self.code, self.shape, self.weights
        rows = [smaller(row + i, self.m - 1) for i in range(shape.register_rows)]
        starts = [weights.row_start(column + i) for i in range(shape.register_columns)]

        def add(values: Sequence[Value], k: Value, sums: Groups) -> Groups:
            pairs = [(x, weight) for x in [self._load_x(each, k) for each in rows] for weight in values]
            return [[fma(*pair, total)] for pair, (total,) in zip(pairs, sums, strict=True)]

        def loose_word(count: Value, sums: Groups) -> Groups:
            parts = [weights.loose(weights.load_loose(start, count * WORD)) for start in starts]
            return add(
                [self._look_up(word, self._tables) * code.vector(scales) for word, scales in parts], count * WORD, sums
            )

        def segment(count: Value, sums: Groups) -> Groups:
            first = count * shape.segment
            scales = [self._splat(weights.scale(weights.load_scale(start + first))) for start in starts]
            tables = [[table * scale for table in self._tables] for scale in scales]
            lines = [weights.codes_at(start + first) for start in starts]

            def word(count: Value, sums: Groups) -> Groups:
                codes = [code.load(code.advance(line, widen(count) * 4), "i32", 1) for line in lines]
                return add(list(map(self._look_up, codes, tables)), widen(first) + widen(count) * WORD, sums)

            return code.loop(shape.segment // WORD, word, sums)

        zeros = [[code.zeros(_FLOATS)]] * (len(rows) * len(starts))
        return code.loop(divide_up(weights.k, shape.segment), loose_word if shape.is_loose else segment, zeros)

    def _splat(self, value: Value) -> Value:
        return self.code.vector([value] * WORD)

    def _look_up(self, word: Value, tables: Sequence[Value]) -> Value:
        """One permute for each half of the table, and a blend by the code's top bit."""
        code = self.code

        def shifted(op: str, distances: Sequence[int]) -> Value:
            return self._splat(word).apply(op, code.vector([code.number(each) for each in distances]))

        codes = shifted("arith.shrui", SHIFTS)

        def permute(table: Value) -> Value:
            if self.shape.has_avx2:
                permps = f'llvm.call_intrinsic "llvm.x86.avx2.permps"({table.name}, {codes.name})'
                return code.emit(f"{permps} : ({_FLOATS}, {_INTEGERS}) -> {_FLOATS}", _FLOATS)
            picks = (
                f"llvm.extractelement {table.name}[{(i & 7).name} : i32] : {_FLOATS}" for i in code.elements(codes)
            )
            return code.vector([code.emit(pick, "f32") for pick in picks])

        low, high = map(permute, tables)
        tops, mask = shifted("arith.shli", [28 - each for each in SHIFTS]), vector_of(WORD, "i1")
        is_high = code.emit(f"arith.cmpi slt, {tops.name}, {code.zeros(_INTEGERS).name} : {_INTEGERS}", mask)
        return code.emit(f"arith.select {is_high.name}, {high.name}, {low.name} : {mask}, {_FLOATS}", _FLOATS)

    def _load_x(self, row: Value, k: Value) -> Value:
        code, x, end = self.code, self.x, self.weights.k
        if self.shape.is_loose:
            places = [k + more for more in range(WORD)]
            loads = [code.load(x.at(code, row, smaller(at, end - 1)), x.storage, x.dtype.size) for at in places]
            stored = code.vector([where(at < end, value, 0) for at, value in zip(places, loads, strict=True)])
        else:
            stored = code.load(x.at(code, row, k), vector_of(WORD, x.storage), x.dtype.size)
        if x.dtype is BF16:
            return code.cast(stored.to("extui", _INTEGERS) << self._splat(code.number(16)), _FLOATS)
        return stored.to("extf", _FLOATS) if x.dtype is F16 else stored
