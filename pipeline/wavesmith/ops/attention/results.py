"""Finish a row: normalize and store it, or store one split's part for a second dispatch to merge."""

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import partial, reduce
from operator import add

from wavesmith.codegen.emitter import divide, vector_of, widen
from wavesmith.codegen.expression.conversions import to_storage
from wavesmith.codegen.expression.lowering import operation
from wavesmith.codegen.tiles.product import CHUNK
from wavesmith.codegen.values import Value, where
from wavesmith.dtypes import F32
from wavesmith.ops.attention.scores import LOG2_E, LOWEST, highest, power_of_two
from wavesmith.ops.attention.spec import Spec
from wavesmith.ops.attention.tasks import Row, Task, element, read
from wavesmith.ops.thread_programs import ThreadProgram

QUAD = 4
TEAM, _SPLITS_EACH = 8, 8  # lanes that merge one quad of a row, and the parts that each has in flight
MOST_SPLITS = TEAM * _SPLITS_EACH


def part_bytes(spec: Spec) -> int:
    """Of one split of one row: its quads of sums, and one with its maximum and total."""
    return 4 * (spec.v_size + QUAD)


def _part(program: ThreadProgram, spec: Spec, row: Row, column: Value | int, split: Value) -> Value:
    """The splits of a quad lie together, as the merge reads them."""
    heads, queries, splits = program.words("heads queries splits")
    number = widen((row.batch * heads + row.head) * queries + row.query) * (spec.v_size + QUAD)
    first = (number + widen(program.code.number(column))) * widen(splits) + widen(split * QUAD)
    return program.code.advance(program.start("parts"), first * 4)


StoreResults = Callable[[ThreadProgram, Row, Value, Sequence[Value]], None]  # a row's, from a column on


def store_in_out(program: ThreadProgram, row: Row, column: Value, values: Sequence[Value]) -> None:
    code, size = program.code, program.type_of("out").size
    place = code.advance(element(program, "out", *row[1:]), widen(column * size))
    code.store(
        code.vector(values), place, min(CHUNK, len(values) * size) if code.target.needs_aligned_vectors else size
    )


@dataclass
class Finished:
    """`top` is the row's highest true score, and `total` the sum of its weights relative to that."""

    program: ThreadProgram
    spec: Spec
    row: Row
    top: Value
    total: Value
    store_results: StoreResults = store_in_out

    def __post_init__(self) -> None:
        program, self.top, kept = self.program, highest(self.top, LOWEST), self.top.like(1)
        if self.spec.given.sinks:
            top = highest(self.top, sink := read(program, "sinks", self.row.head))
            kept, sunk = (power_of_two(program.code, (each - top) * LOG2_E) for each in (self.top, sink))
            self.top, self.total = top, self.total * kept + sunk
        self._factor = where(self.total.equals(0), 0.0, kept / self.total)
        if self.spec.cache.is_fp8:
            self._factor *= program.word("v_scale").to("truncf", "f32")

    def store_totals(self) -> None:
        program = self.program
        if self.spec.given.lse:
            lse = self.top + operation("log", F32, program.target)(self.total)
            program.code.store(lse, element(program, "lse", *self.row[1:]), 4)

    def store(self, column: Value, sums: Sequence[Value]) -> None:
        """A row that saw no key is zero, even where a value that others saw is not finite."""
        dtype = self.spec.dtype
        values = [to_storage(where(self._factor.equals(0), 0.0, each * self._factor), dtype) for each in sums]
        self.store_results(self.program, self.row, column, values)


@dataclass
class Part:
    task: Task
    row: Row
    top: Value
    total: Value

    def store_totals(self) -> None:
        self.store(self.task.spec.v_size, [highest(self.top, LOWEST), self.total] * 2)

    def store(self, column: Value | int, sums: Sequence[Value]) -> None:
        task, code = self.task, self.task.program.code
        for first in range(0, len(sums), QUAD):
            place = _part(task.program, task.spec, self.row, column + first, task.split)
            code.store(code.vector(sums[first : first + QUAD]), place, CHUNK)


def write_merge(program: ThreadProgram, spec: Spec) -> None:
    code, (rows, heads, queries, splits) = program.code, program.words("rows heads queries splits")

    def across_team(values: Sequence[Value], combine: Callable[[Value, Value], Value]) -> Value:
        value = reduce(combine, values)
        for bit in range(TEAM.bit_length() - 1):
            value = combine(value, code.from_lane(value, "xor", 1 << bit))
        return value

    def merge(item: Value) -> None:
        rest, member = divide(item, TEAM)
        rest, quad = divide(rest, spec.v_size // QUAD)
        rest, query = divide(rest, queries)
        row = Row(member.equals(0), *divide(rest, heads), query)
        numbers = [member + more for more in range(0, MOST_SPLITS, TEAM)]

        def load(column: Value | int) -> list[list[Value]]:
            first, kind = _part(program, spec, row, column, member), vector_of(QUAD, "f32")

            def one(more: int) -> list[Value]:
                place = code.advance(first, more * CHUNK)
                return code.when(
                    member + more < splits, lambda: [code.load(place, kind, CHUNK)], lambda: [code.zeros(kind)]
                )

            return [code.elements(*one(more)) for more in range(0, MOST_SPLITS, TEAM)]

        totals, sums = load(spec.v_size), load(quad * QUAD)
        tops = [where(number < splits, own[0], -math.inf) for number, own in zip(numbers, totals, strict=True)]
        top = across_team(tops, highest)
        shares = [power_of_two(code, (each - top) * LOG2_E) for each in tops]

        def added(parts: list[list[Value]], index: int) -> Value:
            return across_team([share * own[index] for share, own in zip(shares, parts, strict=True)], add)

        finished = Finished(program, spec, row, top, added(totals, 1))
        code.when(row.exists, partial(finished.store, quad * QUAD, [added(sums, index) for index in range(QUAD)]))
        code.when(row.exists & quad.equals(0), finished.store_totals)

    program.for_each(rows * (spec.v_size // QUAD * TEAM), merge)
