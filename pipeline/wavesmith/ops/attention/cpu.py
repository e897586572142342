"""A CPU's task: both products go through the stack in slabs, on the register blocks that products use."""

from collections.abc import Callable
from dataclasses import dataclass, replace
from operator import add

from wavesmith.codegen.emitter import Groups, divide_up, smaller, vector_of, widen
from wavesmith.codegen.expression.conversions import from_storage, storage_type
from wavesmith.codegen.tiles.cpu_blocks import BLOCK_ROWS, MOST_LANES, STACK_BYTES, WIDEST_BLOCK, Blocks, Buffer
from wavesmith.codegen.values import Value, where
from wavesmith.dtypes import DType
from wavesmith.ops.attention.results import Finished, StoreResults, store_in_out
from wavesmith.ops.attention.schedule import rounded_up
from wavesmith.ops.attention.scores import LOWEST, Scores, highest
from wavesmith.ops.attention.spec import Spec
from wavesmith.ops.attention.tasks import Task, element
from wavesmith.ops.thread_programs import ThreadProgram

TASK_KEYS, _DEPTH = WIDEST_BLOCK, 32


def most_rows(spec: Spec) -> int:
    """That the stack has room for."""
    room = STACK_BYTES // 4 - _DEPTH * (WIDEST_BLOCK + MOST_LANES)
    return room // (TASK_KEYS + _DEPTH + rounded_up(spec.v_size, WIDEST_BLOCK) + 2) // BLOCK_ROWS * BLOCK_ROWS


@dataclass
class CpuTask:
    program: ThreadProgram
    spec: Spec
    rows: int
    store_results: StoreResults = store_in_out

    def write(self) -> None:
        self.program.schedule = {"task_rows": self.rows}
        self._code, self._blocks = self.program.code, Blocks(self.program.code, "f32")
        zeros, v_size = self._blocks.zeros, rounded_up(self.spec.v_size, WIDEST_BLOCK)
        self._weights, self._sums, self._totals = (zeros(self.rows, width) for width in (TASK_KEYS, v_size, 2))
        self._left, self._right = zeros(self.rows, _DEPTH), zeros(_DEPTH, WIDEST_BLOCK)
        self._strip = zeros(self._blocks.lanes, _DEPTH)
        task = self._task = Task(self.program, self.spec, self.rows, TASK_KEYS)
        self._scores = Scores(task)
        self._each(task.height, lambda row: self._put(self._code.constant(LOWEST, "f32"), self._totals, row, 0))
        self._code.when(task.height > 0, lambda: self._slabs(task.end - task.start, TASK_KEYS, self._turn))
        self._each(task.height, self._finish)

    def _each(self, count: Value | int, visit: Callable[[Value], None], in_lanes: bool = False) -> None:
        def turn(number: Value, _: Groups) -> None:
            visit(number)

        self._code.loop(count, turn, lanes=self._blocks.lanes if in_lanes else 1)

    def _slabs(self, total: Value | int, size: int, visit: Callable[[Value, Value], None]) -> None:
        """`visit` takes each one's start and length."""
        whole = self._code.number(total).apply("arith.maxsi", 0)
        self._each(divide_up(whole, size), lambda number: visit(number * size, smaller(whole - number * size, size)))

    def _get(self, buffer: Buffer, row: Value, column: Value | int, count: int = 1) -> Value:
        return self._code.load(buffer.at(row, column), vector_of(count, "f32"), 4)

    def _put(self, value: Value, buffer: Buffer, row: Value, column: Value | int) -> None:
        self._code.store(value, buffer.at(row, column), 4)

    def _widen(
        self, line: Value, dtype: DType, first: Value, count: Value, to: Buffer, row: Value, sign: Value | None = None
    ) -> None:
        code, start = self._code, self._code.advance(line, widen(first * dtype.size))

        def one(column: Value) -> None:
            stored = code.load(code.advance(start, widen(column) * dtype.size), storage_type(dtype), dtype.size)
            self._put(from_storage(stored, dtype) * sign if sign else from_storage(stored, dtype), to, row, column)

        self._each(count, one, in_lanes=True)

    def _turn(self, start: Value, width: Value) -> None:
        task, spec, blocks, first = self._task, self.spec, self._blocks, self._task.start + start
        sign = where(self._scores.negates_queries, self._code.constant(-1, "f32"), 1.0)

        def add_scores(column: Value, depth: Value) -> None:
            def query(row: Value) -> None:
                line = element(self.program, "q", *task.row(row)[1:])
                self._widen(line, spec.dtype, column, depth, self._left, row, sign)

            def turn_keys(more: Value, count: Value) -> None:
                def key(row: Value) -> None:
                    self._widen(task.line("k", first + more + row), spec.cache, column, depth, self._strip, row)

                self._each(count, key)
                self._slabs(depth, blocks.lanes, lambda k, _: blocks.transpose(self._strip, self._right, k, more))

            self._each(task.height, query)
            self._slabs(width, blocks.lanes, turn_keys)
            blocks.multiply(self._left, self._right, self._weights, (task.height, width, depth))

        def add_values(more: Value, depth: Value) -> None:
            def columns(column: Value, count: Value) -> None:
                def value(row: Value) -> None:
                    self._widen(task.line("v", first + more + row), spec.cache, column, count, self._right, row)

                self._each(depth, value)
                left = replace(self._weights, pointer=self._weights.at(0, more))
                sums = replace(self._sums, pointer=self._sums.at(0, column))
                blocks.multiply(left, self._right, sums, (task.height, count, depth))

            self._slabs(spec.v_size, WIDEST_BLOCK, columns)

        nothing = self._code.zeros(vector_of(TASK_KEYS, "f32"))
        self._each(task.height, lambda row: self._put(nothing, self._weights, row, 0))
        self._slabs(spec.size, _DEPTH, add_scores)
        self._each(task.height, lambda row: self._softmax(row, first))
        self._slabs(width, _DEPTH, add_values)

    def _reduced(self, row: Value, combine: Callable[[Value, Value], Value]) -> Value:
        code, vector, count = self._code, self._get(self._weights, row, 0, TASK_KEYS), TASK_KEYS
        while (count := count // 2) > 1:
            vector = combine(*(code.shuffle(vector, vector, range(first, first + count)) for first in (0, count)))
        return combine(*code.elements(vector))

    def _softmax(self, number: Value, first: Value) -> None:
        scores, row = self._scores, self._task.row(number)

        def update(buffer: Buffer, count: int, change: Callable[[Value, Value], Value]) -> None:
            def one(column: Value) -> None:
                self._put(change(self._get(buffer, number, column), column), buffer, number, column)

            self._each(count, one, in_lanes=True)

        def changed(score: Value, more: Value) -> Value:
            key = first + more
            return scores.within_reach(scores.changed(score, row, key, scores.mask_at(row, key)), row, key)

        update(self._weights, TASK_KEYS, changed)
        old, total = (self._get(self._totals, number, column) for column in (0, 1))
        top = highest(old, self._reduced(number, highest))
        factor = scores.weight(old, top)
        update(self._weights, TASK_KEYS, lambda score, _: scores.weight(score, top))
        self._code.when(top > old, lambda: update(self._sums, self.spec.v_size, lambda value, _: value * factor))
        self._put(self._code.vector([top, total * factor + self._reduced(number, add)]), self._totals, number, 0)

    def _finish(self, number: Value) -> None:
        top, total = (self._get(self._totals, number, column) for column in (0, 1))
        result = Finished(
            self.program, self.spec, self._task.row(number), top * self._scores.unit, total, self.store_results
        )
        result.store_totals()
        self._each(self.spec.v_size, lambda at: result.store(at, [self._get(self._sums, number, at)]), in_lanes=True)
