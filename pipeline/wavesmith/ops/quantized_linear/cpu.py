"""The CPU's kernel. Byte shuffles decode 32 codes at a time, and a tile of dot products stays in registers.

One row of x meets the weights as they are decoded. More rows share a panel of a few decoded weight rows, in L1.
"""

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np

from wavesmith.codegen.emitter import GLOBAL, Emitter, Groups, divide, divide_up, smaller, vector_of, widen
from wavesmith.codegen.tiles.product import CHUNK, Epilogue, Matrix
from wavesmith.codegen.values import Value, fma, where
from wavesmith.dtypes import BF16, F16
from wavesmith.ops.quantize import tables
from wavesmith.ops.quantized_linear.few_rows import store_result
from wavesmith.ops.quantized_linear.shapes import CpuTask
from wavesmith.ops.quantized_linear.weights import RUN, WORD, Weights

_FLOATS, _BYTES, _HALF, _SHORTS = vector_of(WORD, "f32"), vector_of(32, "i8"), vector_of(16, "i8"), vector_of(16, "i16")


@dataclass
class CpuProgram:
    code: Emitter
    shape: CpuTask
    weights: Weights
    levels: tables.Table
    x: Matrix
    m: Value

    def write(self, epilogue: Epilogue) -> None:
        code, shape = self.code, self.shape
        across, down = divide(code.index("stream.dispatch.workgroup.id[0] : index"), divide_up(self.m, shape.rows))
        self._first_row, first_column = down * shape.rows, across * shape.columns
        self.weights = self.weights.from_row(first_column)
        self._rows = smaller(self.m - self._first_row, shape.rows)
        columns = smaller(self.weights.n - first_column, shape.columns)
        memory = f"memref<{shape.stack_bytes}xi8>"
        self._panel = code.pointer_to(code.fresh(f"memref.alloca() alignment = 64 : {memory}", memory), GLOBAL)
        self._sums = code.advance(self._panel, shape.panel_bytes)
        count = divide_up(self._rows, shape.register_rows) * (shape.register_rows * shape.columns)
        code.loop(count, lambda place, _: code.store(code.zeros("f32"), code.advance(self._sums, place * 4), 4))

        def stretch(number: Value, _: Groups) -> None:
            first, add = number * shape.depth, self._add_directly if shape.is_direct else self._add_through_panel
            length, groups = smaller(self.weights.k - first, shape.depth), divide_up(columns, shape.register_columns)
            code.loop(groups, lambda group, _: add(group * shape.register_columns, first, length))

        def store_row(row: Value, _: Groups) -> None:
            def store(column: Value, _: Groups) -> None:
                total = code.load(self._sum_at(row, column), "f32", 4)
                store_result(code, epilogue, total, self._first_row + row, first_column + column)

            code.loop(columns, store)

        code.loop(divide_up(self.weights.k, shape.depth), stretch)
        code.loop(self._rows, store_row)

    def _sum_at(self, row: Value, column: Value) -> Value:
        return self.code.advance(self._sums, (row * self.shape.columns + column) * 4)

    def _add_up(self, sums: Groups, row: Value, column: Value) -> None:
        code = self.code
        for place, (vector,) in enumerate(sums):
            down, across = divmod(place, self.shape.register_columns)
            total = code.emit(f"vector.reduction <add>, {vector.name} fastmath<reassoc> : {_FLOATS} into f32", "f32")
            at = self._sum_at(row + down, column + across)
            code.store(code.load(at, "f32", 4) + total, at, 4)

    def _add_directly(self, column: Value, first: Value, length: Value) -> None:
        code, shape, weights = self.code, self.shape, self.weights
        starts = [weights.row_start(column + i) for i in range(shape.register_columns)]

        def add(count: Value, sums: Groups) -> Groups:
            k = first + count * shape.segment
            x = [self._load_x(self._first_row, widen(k) + more) for more in range(0, shape.segment, WORD)]
            for start, total in zip(starts, sums, strict=True):
                scale, (level, *levels) = self._read_segment(start + k)
                partial = level * x[0]
                for pair in zip(levels, x[1:], strict=True):
                    partial = fma(*pair, partial)
                total[0] = fma(partial, scale, total[0])
            return sums

        sums = code.loop(divide(length, shape.segment)[0], add, [[code.zeros(_FLOATS)]] * len(starts))
        self._add_up(sums, code.number(0), column)

    def _add_through_panel(self, column: Value, first: Value, length: Value) -> None:
        code, shape, weights = self.code, self.shape, self.weights

        def panel_at(k: Value, line: Value | int) -> Value:
            """The lines take turns, a vector at a time."""
            return code.advance(code.advance(self._panel, widen(k) * (4 * shape.register_columns)), line * (4 * WORD))

        def fill_line(line: Value, _: Groups) -> None:
            start = weights.row_start(column + line)

            def fill(count: Value, _: Groups) -> None:
                k = count * shape.segment
                scale, levels = (
                    self._read_loose(start, first + k) if shape.is_loose else self._read_segment(start + first + k)
                )
                for i, each in enumerate(levels):
                    code.store(each * scale, code.advance(panel_at(k, line), 4 * WORD * shape.register_columns * i), 32)

            code.loop(divide_up(length, shape.segment), fill)

        def multiply(group: Value, _: Groups) -> None:
            row = group * shape.register_rows
            rows = [smaller(self._first_row + row + i, self.m - 1) for i in range(shape.register_rows)]

            def add(count: Value, sums: Groups) -> Groups:
                k = widen(count) * WORD
                x = [self._load_x(each, widen(first) + k) for each in rows]
                for line in range(shape.register_columns):
                    values = code.load(panel_at(k, line), _FLOATS, 32)
                    for each, total in zip(x, sums[line :: shape.register_columns], strict=True):
                        total[0] = fma(each, values, total[0])
                return sums

            zeros = [[code.zeros(_FLOATS)]] * (len(rows) * shape.register_columns)
            self._add_up(code.loop(divide_up(length, WORD), add, zeros), row, column)

        code.loop(shape.register_columns, fill_line)
        code.loop(divide_up(self._rows, shape.register_rows), multiply)

    def _read_segment(self, place: Value) -> tuple[Value, list[Value]]:
        """Its scale in every lane, and its levels."""
        code, weights = self.code, self.weights
        runs = [code.advance(weights.codes_at(place), CHUNK * i) for i in range(self.shape.segment // RUN)]
        scale = code.vector([weights.scale(weights.load_scale(place))] * WORD)
        return scale, [levels for run in runs for levels in self._decode(code.load(run, _HALF, 1))]

    def _read_loose(self, start: Value, k: Value) -> tuple[Value, list[Value]]:
        word, scales = self.weights.loose(self.weights.load_loose(start, k))
        return self.code.vector(scales), self._decode(self.code.cast(self.code.vector([word] * 4), _HALF))[:1]

    def _decode(self, codes: Value) -> list[Value]:
        """Each of an f32's four bytes has a table of its own. Every shuffle stays within one half of a register."""
        code = self.code
        order = [4 * word + 2 * half + byte for half in (0, 1) for word in range(4) for byte in (0, 1)]
        twice = code.shuffle(codes, codes, [*range(16)] * 2)
        spread = self._look_up(twice, self._constant([each for byte in order for each in (byte, -128)], _BYTES))
        # A byte becomes two, with its first code in the first.
        doubled = code.cast(spread, _SHORTS).apply("arith.muli", self._constant([0x1001] * 16, _SHORTS))
        numbers = code.cast(doubled.apply("arith.shrui", self._constant([4] * 16, _SHORTS)), _BYTES)
        planes = self.levels.view(np.int8).reshape(-1, 4).T.tolist()
        found = [self._look_up(self._constant(plane * 2, _BYTES), numbers) for plane in planes]
        pairs = zip(self._interleave(found[0], found[1], 1), self._interleave(found[2], found[3], 1), strict=True)
        return [code.cast(each, _FLOATS) for pair in pairs for each in self._interleave(*pair, 2)]

    def _constant(self, numbers: Sequence[int], kind: str) -> Value:
        return self.code.emit(f"arith.constant dense<{list(numbers)}> : {kind}", kind)

    def _look_up(self, table: Value, numbers: Value) -> Value:
        """In each half, the bytes of that half of the table. A negative number gives 0."""
        code = self.code

        def call(name: str, first: Value, second: Value) -> Value:
            kind = first.type
            return code.emit(
                f'llvm.call_intrinsic "{name}"({first.name}, {second.name}) : ({kind}, {kind}) -> {kind}', kind
            )

        if code.target.cpu_level != "aarch64":
            return call("llvm.x86.avx2.pshuf.b", table, numbers)
        halves = ([code.shuffle(each, each, range(i, i + 16)) for each in (table, numbers)] for i in (0, 16))
        low, high = (call("llvm.aarch64.neon.tbl1.v16i8", *half) for half in halves)
        return code.shuffle(low, high, range(32))

    def _interleave(self, first: Value, second: Value, width: int) -> list[Value]:
        """In pieces of `width` bytes: the lower pieces of each half, and the upper."""
        places = np.arange(64).reshape(2, 2, 2, 8 // width, width).transpose(2, 1, 3, 0, 4).reshape(2, 32)
        return [self.code.shuffle(first, second, each) for each in places.tolist()]

    def _load_x(self, row: Value, k: Value) -> Value:
        code, x, end = self.code, self.x, widen(self.weights.k)
        if self.shape.is_loose:
            places = [k + more for more in range(WORD)]
            loads = [code.load(x.at(code, row, smaller(at, end - 1)), x.storage, x.dtype.size) for at in places]
            stored = code.vector([where(at < end, value, 0) for at, value in zip(places, loads, strict=True)])
        else:
            stored = code.load(x.at(code, row, k), vector_of(WORD, x.storage), x.dtype.size)
        if x.dtype is BF16:
            wide = stored.to("extui", vector_of(WORD, "i32"))
            return code.cast(wide << self._constant([16] * WORD, wide.type), _FLOATS)
        return stored.to("extf", _FLOATS) if x.dtype is F16 else stored
