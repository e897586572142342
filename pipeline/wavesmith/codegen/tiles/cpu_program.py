"""One CPU task's part of a matrix product: slabs of K are widened into the stack, and summed in vector registers."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from functools import partial

from wavesmith.codegen.emitter import Emitter, Groups, both, divide, divide_up, names, smaller
from wavesmith.codegen.expression.conversions import convert, from_storage
from wavesmith.codegen.tiles.cpu_blocks import BLOCK_ROWS, MOST_LANES, STACK_BYTES, WIDEST_BLOCK, Blocks, Buffer
from wavesmith.codegen.tiles.product import MX_BLOCK, Epilogue, Matrix, Product, decode_fp4, decode_scale
from wavesmith.codegen.tiles.schedule import Schedule
from wavesmith.codegen.tiles.tile_program import ask_for_workgroups
from wavesmith.codegen.values import Value
from wavesmith.errors import SpecError

_FEW_ROWS = 18
Pair = tuple[Value, Value]


def check_cpu_schedule(schedule: Schedule) -> None:
    """The rules are those of the widest vectors, so that a schedule is legal on every CPU or on none."""
    m, n, k = schedule.tile_m, schedule.tile_n, schedule.tile_k
    illegal = f"the {m}x{n}x{k} schedule is illegal on cpu"
    if schedule.has_nontemporal:
        raise SpecError(f"{illegal}: nontemporal accesses are for AMD targets")
    for name, size, unit in (("tile_m", m, BLOCK_ROWS), ("tile_n", n, WIDEST_BLOCK), ("tile_k", k, MOST_LANES)):
        if size < unit or size % unit:
            raise SpecError(f"{illegal}: {name} must be a multiple of {unit}")
    if (needed := 4 * (m * n + (m + n + MOST_LANES) * k)) > STACK_BYTES:
        raise SpecError(f"{illegal}: it needs {needed} bytes of stack, and a task has {STACK_BYTES}")


@dataclass
class CpuProgram:
    """Sizes are i32 values. Each factor is a matrix of (M or N) by K, and so are MX scales."""

    code: Emitter
    schedule: Schedule
    product: Product
    m: Value
    n: Value
    k: Value
    batches: Value

    def __post_init__(self) -> None:
        code, schedule = self.code, self.schedule
        self._blocks = Blocks(code, self.product.sums.mlir)
        self._lanes, self._scalar = self._blocks.lanes, self._blocks.scalar
        rows, columns = divide_up(self.m, schedule.tile_m), divide_up(self.n, schedule.tile_n)
        ask_for_workgroups(code, rows * columns, self.batches)
        column, row = divide(code.index("hal.interface.workgroup.id[0] : index"), rows)
        self._row, self._column = row * schedule.tile_m, column * schedule.tile_n
        self._height = smaller(self.m - self._row, schedule.tile_m)
        self._width = smaller(self.n - self._column, schedule.tile_n)

    def write(self, a: Matrix, b: Matrix, epilogue: Epilogue, scales: Sequence[Matrix] = ()) -> None:
        code, schedule = self.code, self.schedule
        a_along_k = self.product.a.along_k
        sums = self._blocks.zeros(schedule.tile_m, schedule.tile_n)
        left = self._blocks.zeros(*(schedule.tile_m, schedule.tile_k)[:: 1 if a_along_k else -1])
        right = self._blocks.zeros(schedule.tile_k, schedule.tile_n)
        strip = self._blocks.zeros(self._lanes, schedule.tile_k)
        k = self.k * self.product.values_per_element
        a_scales, b_scales = scales or (None, None)

        def slab(number: Value, _: Groups) -> None:
            first = number * schedule.tile_k
            depth = smaller(k - first, schedule.tile_k)
            self._widen(a, a_scales, a_along_k, (self._row, first), (self._height, depth), left)
            if self.product.b.along_k:
                code.loop(divide_up(self._width, self._lanes), lambda i, _: turn(i * self._lanes, first, depth))
            else:
                self._widen(b, b_scales, False, (self._column, first), (self._width, depth), right)
            self._blocks.multiply(left, right, sums, (self._height, self._width, depth), a_along_k)

        def turn(column: Value, first: Value, depth: Value) -> None:
            sizes = smaller(self._width - column, self._lanes), depth
            self._widen(b, b_scales, True, (self._column + column, first), sizes, strip)
            code.loop(
                divide_up(depth, self._lanes),
                lambda i, _: self._blocks.transpose(strip, right, i * self._lanes, column),
            )

        def by_slabs() -> None:
            code.loop(divide_up(k, schedule.tile_k), slab)

        def by_dots() -> None:
            code.when(
                self._height.equals(1), partial(self._dots, a, b, sums, 1, 8), partial(self._dots, a, b, sums, 3, 4)
            )

        has_lines = self.product.is_regular and a_along_k and self.product.b.along_k and not scales
        code.when(has_lines and self._height <= _FEW_ROWS, by_dots, by_slabs)
        self._finish(sums, epilogue)

    def _dots(self, a: Matrix, b: Matrix, sums: Buffer, rows: int, columns: int) -> None:
        """With few rows, turning B round costs more than it saves. Both factors are read in place, along K."""
        code = self.code

        def widened(factor: Matrix, outer: Value, k: Value) -> Value:
            stored = code.load(factor.at(code, outer, k), factor.storage, factor.dtype.size)
            return convert(from_storage(stored, factor.dtype), factor.dtype, self.product.sums)

        def add(x: Value, y: Value, total: Value) -> Value:
            # LLVM vectorizes a sum of these, though not one of math.fma.
            return (
                code.emit(f"llvm.intr.fmuladd({names([x, y, total])}) : (f32, f32, f32) -> f32", "f32")
                if x.is_float
                else total + x * y
            )

        def block(row: Value, column: Value) -> None:
            def step(k: Value, totals: Groups) -> Groups:
                down = [widened(a, self._row + smaller(row + i, self._height - 1), k) for i in range(rows)]
                across = [widened(b, self._column + smaller(column + j, self._width - 1), k) for j in range(columns)]
                return [
                    [add(x, *pair) for pair in zip(across, line, strict=True)]
                    for x, line in zip(down, totals, strict=True)
                ]

            zeros = [[code.constant(0, self._scalar)] * columns] * rows
            for i, line in enumerate(code.loop(self.k, step, zeros, lanes=self._lanes)):
                for j, total in enumerate(line):
                    code.store(total, sums.at(row + i, column + j), 4)

        def blocks(j: Value, _: Groups) -> None:
            code.loop(divide_up(self._height, rows), lambda i, _: block(i * rows, j * columns))

        code.loop(divide_up(self._width, columns), blocks)

    def _each(self, sizes: Pair, matrices: Sequence[Matrix], visit: Callable[..., None]) -> None:
        """`visit(row, column, matrices)`. LLVM vectorizes it where the matrices' columns are consecutive."""
        code = self.code

        def loops(known: Sequence[Matrix], lanes: int) -> None:
            def line(row: Value, _: Groups) -> None:
                code.loop(sizes[1], lambda column, _: visit(row, column, known), lanes=lanes)

            code.loop(sizes[0], line)

        consecutive: Value | bool = True
        for each in matrices:
            if isinstance(each.column_stride, Value):
                consecutive = both(consecutive, each.column_stride.equals(1))
        tight = [replace(each, column_stride=1) if isinstance(each.column_stride, Value) else each for each in matrices]
        code.when(consecutive, lambda: loops(tight, self._lanes), lambda: loops(matrices, 1))

    def _load(self, matrix: Matrix, start: Pair, row: Value, column: Value) -> Value:
        corner = replace(matrix, pointer=matrix.at(self.code, *start))
        return self.code.load(corner.at(self.code, row, column), matrix.storage, matrix.dtype.size)

    def _widen(
        self, factor: Matrix, scales: Matrix | None, along_k: bool, start: Pair, sizes: Pair, to: Buffer
    ) -> None:
        if scales:
            self._widen_scaled(factor, scales, along_k, start, sizes, to)
            return
        if not along_k:
            factor = replace(factor, row_stride=factor.column_stride, column_stride=factor.row_stride)
            start, sizes = start[::-1], sizes[::-1]

        def visit(row: Value, column: Value, known: Sequence[Matrix]) -> None:
            value = from_storage(self._load(known[0], start, row, column), factor.dtype)
            self.code.store(convert(value, factor.dtype, self.product.sums), to.at(row, column), 4)

        self._each(sizes, [factor], visit)

    def _widen_scaled(
        self, factor: Matrix, scales: Matrix, along_k: bool, start: Pair, sizes: Pair, to: Buffer
    ) -> None:
        code, per_element = self.code, self.product.values_per_element

        def visit(i: Value, j: Value) -> None:
            outer, k = start[0] + i, start[1] + j
            element, nibble = divide(k, per_element)
            stored = code.load(factor.at(code, outer, element), "i8", 1)
            value = (
                decode_fp4(stored.to("extui", "i32") >> nibble * 4)
                if per_element > 1
                else from_storage(stored, factor.dtype)
            )
            scale = decode_scale(code.load(scales.at(code, outer, divide(k, MX_BLOCK)[0]), "i8", 1))
            code.store(value * scale, to.at(i, j) if along_k else to.at(j, i), 4)

        def line(i: Value, _: Groups) -> None:
            code.loop(sizes[1], lambda j, _: visit(i, j))

        code.loop(sizes[0], line)

    def _finish(self, sums: Buffer, epilogue: Epilogue) -> None:
        code, start = self.code, (self._row, self._column)

        def visit(row: Value, column: Value, known: Sequence[Matrix]) -> None:
            *operands, out = known
            total = code.load(sums.at(row, column), self._scalar, 4)
            place = [start[0] + row, start[1] + column] if epilogue.needs_place else []
            result = epilogue.apply(total, [self._load(each, start, row, column) for each in operands] + place)
            code.store(result, replace(out, pointer=out.at(code, *start)).at(code, row, column), out.dtype.size)

        self._each((self._height, self._width), [*epilogue.operands, epilogue.out], visit)
