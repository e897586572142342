"""The CPU's kernel, in which a tile of dot products stays in registers.

One row of x meets the weights as they are decoded. More rows share a panel of a few decoded weight rows, in L1.
"""

from collections.abc import Sequence
from dataclasses import dataclass

from wavesmith.codegen.emitter import GLOBAL, Emitter, Groups, divide, divide_up, smaller, widen
from wavesmith.codegen.tiles.product import Epilogue, Matrix
from wavesmith.codegen.values import Value, fma
from wavesmith.ops.quantized_linear.cpu_weights import FLOATS, Lines, in_f32
from wavesmith.ops.quantized_linear.shapes import CpuTask, Site
from wavesmith.ops.weights.octets import Octets
from wavesmith.ops.weights.reader import OCTET


def _store_result(code: Emitter, epilogue: Epilogue, sums: Sequence[Value], row: Value, column: Value) -> None:
    total = epilogue.merge(sums, row, column) if epilogue.merge else sums[0]
    column = divide(column, epilogue.span)[0]
    operands = [code.load(each.at(code, row, column), each.storage, each.dtype.size) for each in epilogue.operands]
    code.store(epilogue.apply(total, operands), epilogue.out.at(code, row, column), epilogue.out.dtype.size)


@dataclass
class CpuProgram:
    code: Emitter
    shape: CpuTask
    site: Site
    lines: Lines
    x: Matrix

    def write(self, epilogue: Epilogue) -> None:
        code, shape, site = self.code, self.shape, self.site
        self._x = Octets(code, self.x, site.k, not shape.is_loose)
        self._rows = smaller(site.end_row - site.first_row, shape.rows)
        columns = smaller(site.n - site.first_column, shape.columns)
        memory = f"memref<{shape.stack_bytes}xi8>"
        self._panel = code.pointer_to(code.fresh(f"memref.alloca() alignment = 64 : {memory}", memory), GLOBAL)
        self._sums = code.advance(self._panel, shape.panel_bytes)
        count = divide_up(self._rows, shape.register_rows) * (shape.register_rows * shape.columns)
        code.loop(count, lambda place, _: code.store(code.zeros("f32"), code.advance(self._sums, place * 4), 4))

        def stretch(number: Value, _: Groups) -> None:
            first, add = number * shape.depth, self._add_directly if shape.is_direct else self._add_through_panel
            length, groups = smaller(site.k - first, shape.depth), divide_up(columns, shape.register_columns)
            code.loop(groups, lambda group, _: add(group * shape.register_columns, first, length))

        def store_row(row: Value, _: Groups) -> None:
            def store(number: Value, _: Groups) -> None:
                column = number * epilogue.span
                sums = [code.load(self._sum_at(row, column + i), "f32", 4) for i in range(epilogue.span)]
                _store_result(code, epilogue, sums, site.first_row + row, site.first_column + column)

            code.loop(divide(columns, epilogue.span)[0], store)

        code.loop(divide_up(site.k, shape.depth), stretch)
        code.loop(self._rows, store_row)

    def _sum_at(self, row: Value, column: Value) -> Value:
        return self.code.advance(self._sums, (row * self.shape.columns + column) * 4)

    def _add_up(self, sums: Groups, row: Value, column: Value) -> None:
        code = self.code
        for place, (vector,) in enumerate(sums):
            down, across = divmod(place, self.shape.register_columns)
            total = code.emit(f"vector.reduction <add>, {vector.name} fastmath<reassoc> : {FLOATS} into f32", "f32")
            at = self._sum_at(row + down, column + across)
            code.store(code.load(at, "f32", 4) + total, at, 4)

    def _add_directly(self, column: Value, first: Value, length: Value) -> None:
        code, shape = self.code, self.shape

        def add(count: Value, sums: Groups) -> Groups:
            k, ((total,),) = first + count * shape.segment, sums
            x = (in_f32(self._x, self.site.first_row, widen(k) + more) for more in range(0, shape.segment, OCTET))
            for scale, (level, *levels) in self.lines.read(column, k, shape.segment):
                partial = level * next(x)
                for each in levels:
                    partial = fma(each, next(x), partial)
                total = fma(partial, scale, total)
            return [[total]]

        self._add_up(code.loop(divide(length, shape.segment)[0], add, [[code.zeros(FLOATS)]]), code.number(0), column)

    def _add_through_panel(self, column: Value, first: Value, length: Value) -> None:
        code, shape, site = self.code, self.shape, self.site

        def panel_at(k: Value, line: Value | int) -> Value:
            """The lines take turns, a vector at a time."""
            return code.advance(code.advance(self._panel, widen(k) * (4 * shape.register_columns)), line * (4 * OCTET))

        def fill_line(line: Value, _: Groups) -> None:
            def fill(count: Value, _: Groups) -> None:
                k = count * shape.segment
                stretches = self.lines.read(column + line, first + k, shape.segment)
                for i, each in enumerate(level * scale for scale, levels in stretches for level in levels):
                    code.store(each, code.advance(panel_at(k, line), 4 * OCTET * shape.register_columns * i), 32)

            code.loop(divide_up(length, shape.segment), fill)

        def multiply(group: Value, _: Groups) -> None:
            row = group * shape.register_rows
            rows = [smaller(site.first_row + row + i, site.end_row - 1) for i in range(shape.register_rows)]

            def add(count: Value, sums: Groups) -> Groups:
                k = widen(count) * OCTET
                x = [
                    in_f32(self._x, each, first + count * OCTET if shape.is_loose else widen(first) + k)
                    for each in rows
                ]
                for line in range(shape.register_columns):
                    values = code.load(panel_at(k, line), FLOATS, 32)
                    for each, total in zip(x, sums[line :: shape.register_columns], strict=True):
                        total[0] = fma(each, values, total[0])
                return sums

            zeros = [[code.zeros(FLOATS)]] * (len(rows) * shape.register_columns)
            self._add_up(code.loop(divide_up(length, OCTET), add, zeros), row, column)

        code.loop(shape.register_columns, fill_line)
        code.loop(divide_up(self._rows, shape.register_rows), multiply)
